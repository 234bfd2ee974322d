"""A small engine: aiter's plain GEMM behind a hook that follows the plan."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch

from rocm_moe_plugin.engines import planner as planning
from rocm_moe_plugin.engines.plans import PLANS, step_now
from rocm_moe_plugin.formats.block_fp8 import BlockScaleWeight
from rocm_moe_plugin.gemm.linear import torch_backend, triton_backend
from rocm_moe_plugin.gemm.linear.dispatch import run_linear
from rocm_moe_plugin.gemm.linear.operator import LINEAR
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from rocm_moe_plugin.planning.selection import ENGINE, EngineKernel, Ownership
from rocm_moe_plugin.settings import Settings
from testing.machines import MI300X

CPU = torch.device("cpu")
AITER = EngineKernel("Stock", is_aiter=True, weights=Ownership("shared", "plain"))
UNTUNED = EngineKernel(
    "Stock", weights=Ownership("shared", "plain")
)  # the rules prefer Triton to this one


@dataclass
class Server:
    environ: dict
    shapes: tuple = ((128, 256),)
    kernel: EngineKernel = AITER
    max_tokens: int = 64
    stored_as: str = "plain"  # how the engine really leaves its weights
    engine_result: Callable = lambda y: y  # what the engine does to the right answer
    weight_size: float = 1.0
    has_bias: bool = False
    forms: int = 2
    decisions: dict = field(default_factory=dict)

    def load(self):
        self.planner = planning.Planner(Settings.read(self.environ), "Toy 1.0", None)
        for index, (n, k) in enumerate(self.shapes):
            options = {"max_tokens": self.max_tokens, "has_bias": self.has_bias}
            problem = LinearProblem(n=n, k=k, fp8=MI300X.fp8, **options)
            decision = self.decisions[n, k] = self.planner.plan(LINEAR, problem, self.kernel, CPU)
            self.planner.report.layers[f"layers.{index}"] = decision.entry
            data = (torch.randn(n, k) * self.weight_size).to(torch.float8_e4m3fnuz)
            bind = functools.partial(functools.partial, self._serve, decision.key, data)
            self.planner.enter(decision, f"layers.{index}", bind, forms=self.forms)
        return self

    def start(self, gather=planning.alone):
        self.load().planner.race(gather)
        return self

    def _serve(self, key, data, x, x_scale):
        plan, backend = PLANS[key], step_now(key, len(x), x_scale is not None).backend
        layout = self.stored_as if backend == ENGINE else plan.layout
        weight = BlockScaleWeight(data, torch.ones(len(data) // 128, x.shape[1] // 128), layout)
        if backend == ENGINE:
            return self.engine_result(run_linear("torch", x, x_scale, weight, None, torch.bfloat16))
        return run_linear(backend, x, x_scale, weight, None, torch.bfloat16)

    def runs(self, quantized=False, eager=False):
        """The first shape's backends, as [(largest batch, backend), ...]."""
        plan = PLANS[self.decisions[self.shapes[0]].key].in_mode(eager=eager)
        return [(m[-1], step.backend) for m, step in plan.spans(self.max_tokens, quantized)]

    @property
    def entry(self):
        return self.planner.report.layers["layers.0"]


@pytest.fixture
def server(pretend, tables, tmp_path, monkeypatch):
    """`server(**options)` is a `Server` on an MI300X. The reference stands in for our kernel."""
    pretend(MI300X)
    monkeypatch.setattr(triton_backend, "blockscale_linear", torch_backend.blockscale_linear)

    def make(cache=tmp_path / "cache", environ=(), **options):
        return Server({"ROCM_MOE_CACHE": str(cache), **dict(environ)}, **options)

    return make
