"""The race's 1 GiB, counted on CPU tensors of a real layer's size."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.amd.compiler import HIPBackend

from rocm_moe_plugin.block.case import TimedMoe
from rocm_moe_plugin.block.operator import MOE
from rocm_moe_plugin.block.problem import MoeProblem
from rocm_moe_plugin.engines.planner import Planner
from rocm_moe_plugin.engines.plans import PLANS
from rocm_moe_plugin.experts import torch_backend, triton_backend
from rocm_moe_plugin.experts.case import sample_weights
from rocm_moe_plugin.experts.operator import EXPERTS
from rocm_moe_plugin.experts.problem import ExpertsProblem
from rocm_moe_plugin.formats.spec import BLOCK_FP8, FORMATS, INT4_BY_GROUP
from rocm_moe_plugin.gemm.linear.operator import LINEAR
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from rocm_moe_plugin.gemm.operands import weight_arguments
from rocm_moe_plugin.measure import timer
from rocm_moe_plugin.planning.selection import EngineKernel, Ownership
from rocm_moe_plugin.settings import Settings
from rocm_moe_plugin.topk.problem import Routing
from testing.machines import MI300X
from testing.oracles import DEVICE
from testing.racing import set_speeds

CPU = torch.device("cpu")
FP8 = "float8_e4m3fn"
DEEPSEEK = ExpertsProblem(experts=256, hidden=7168, width=256, top_k=8, fp8=MI300X.fp8)  # 1.3 GiB


class Memory(TorchDispatchMode):
    """Counts the bytes of the tensors that are made under it, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def block_of(experts):
    routing = Routing(experts.experts, experts.top_k)
    return MoeProblem(routing=routing, experts=experts, shared_layouts=("plain", "plain"))


@pytest.fixture
def race(pretend, tables, monkeypatch, tmp_path):
    """`race(problem)` races the reference, as our experts, against aiter's. Returns the entry."""
    pretend(MI300X)
    set_speeds(monkeypatch, {"engine": lambda m: 10.0, "triton": lambda m: 5.0})
    monkeypatch.setattr(triton_backend, "fused_experts", torch_backend.fused_experts)

    def run(problem):
        planner = Planner(Settings(cache=tmp_path, strict=True), "Toy 1.0", None)
        engine = EngineKernel("Stock", is_aiter=True, weights=Ownership("shared", "plain"))
        decision = planner.plan(EXPERTS, problem, engine, CPU)
        planner.report.layers["experts"] = decision.entry
        planner.enter(decision, "experts", lambda x, *routed: x.clone)
        planner.race()
        assert PLANS[decision.key].backend == planner.report.layers["experts"].backend
        return planner.report.layers["experts"], planner.report.checked_kernels

    return run


def test_a_layer_of_over_1_gib_is_checked_and_raced_within_it(race):
    for _ in "the first start", "one that remembers the race":
        with Memory() as memory:
            entry, checked = race(replace(DEEPSEEK, max_tokens=1))
        assert (entry.backend, checked) == ("triton", 1)
        assert memory.peak <= 1 << 30 and not memory.live


def test_a_layer_whose_check_cannot_fit_is_not_raced_and_the_report_says_so(race):
    with Memory() as memory:  # its scales alone take 1 GiB
        entry, checked = race(replace(DEEPSEEK, experts=384, width=2048, format=INT4_BY_GROUP[32]))
    assert (entry.backend, checked, memory.peak) == ("engine", 0, 0)
    assert entry.notes[-1] == "not raced: that would take over 1 GiB"


@pytest.mark.parametrize("spec", FORMATS.values(), ids=str)
@pytest.mark.parametrize("operator", [EXPERTS, MOE], ids=lambda operator: operator.name)
def test_building_a_check_takes_no_more_than_is_set_aside(operator, spec):
    experts = ExpertsProblem(experts=96, hidden=1024, width=512, top_k=2, fp8=FP8, format=spec)
    problem = experts if operator is EXPERTS else block_of(experts)
    with Memory() as memory:
        operator.checks.compact_check(problem, spec.layouts[-1], CPU)
    assert memory.peak <= operator.checks.compact_check_bytes(problem, 1) <= 3 * memory.peak


def test_building_a_linears_check_takes_no_more_than_is_set_aside():
    problem = LinearProblem(n=4096, k=2048, fp8=FP8)
    with Memory() as memory:
        LINEAR.checks.compact_check(problem, "bpreshuffle", CPU)
    assert memory.peak <= LINEAR.checks.compact_check_bytes(problem, 1) <= 3 * memory.peak


@pytest.mark.parametrize("spec", FORMATS.values(), ids=str)
def test_our_kernels_pass_on_overlapping_experts_and_a_wrong_expert_fails(spec):
    experts = ExpertsProblem(experts=6, hidden=256, width=128, top_k=2, fp8=FP8, format=spec)
    where, layout = torch.device(DEVICE), spec.layouts[-1]
    assert MOE.checks.compact_check(block_of(experts), layout, where).fault("triton", 2) is None
    check = EXPERTS.checks.compact_check(experts, layout, where)
    assert check.fault("triton", 2) is None
    w13, w2 = check.weights
    check.weights = replace(w13, data=w13.data[:1].expand_as(w13.data)), w2
    assert "the worst row is off" in check.fault("torch", 13)


@pytest.mark.parametrize("spec", [BLOCK_FP8, INT4_BY_GROUP[128]], ids=str)
@pytest.mark.parametrize("width", [256, 2048], ids=["under 2 GiB", "past it"])
def test_overlapping_experts_compile_the_kernel_that_a_real_layer_runs(spec, width):
    problem = replace(DEEPSEEK, width=width, format=spec)
    sample, _ = sample_weights(problem, "plain", None, torch.Generator())
    whole = torch.empty(sample.data.shape, dtype=sample.data.dtype, device="meta")

    def specialisation(weight):
        constants = SimpleNamespace(FORMAT="row", DECODE="fp32", NATIVE=False)
        data, _, _, _, between_experts, *strides = weight_arguments(weight, constants)
        return HIPBackend.is_within_2gb(data), data.dtype, between_experts % 16, strides

    assert specialisation(sample) == specialisation(replace(sample, data=whole))
    assert specialisation(sample)[0] == (width == 256)


def test_the_inputs_of_many_blocks_take_the_memory_of_two():
    inputs = TimedMoe.inputs(block_of(DEEPSEEK), 256, 0, torch.Generator())
    with Memory() as memory:
        held = [next(inputs) for _ in range(64)]
    assert memory.peak == 2 * held[0][0].nbytes


def test_the_timer_holds_its_buffer_only_while_it_times(monkeypatch):
    monkeypatch.setattr(timer, "cache_bytes", lambda where: 1024)
    monkeypatch.setattr(timer, "GraphTimer", lambda evict: lambda *_: evict() is None or [[1.0]])
    with Memory() as memory:
        cold = timer.cold_timer(CPU)
        cold([])
    assert memory.peak >= 1536 and not memory.live
