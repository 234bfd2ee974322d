"""The race with its real timer. Which side wins is the benchmark's business."""

import functools
import subprocess
import sys

import pytest
import torch

from rocm_moe_plugin import prepare_weight
from rocm_moe_plugin.engines.planner import Planner
from rocm_moe_plugin.engines.plans import PLANS
from rocm_moe_plugin.experts.case import sample_weights
from rocm_moe_plugin.experts.dispatch import run_experts
from rocm_moe_plugin.experts.operator import EXPERTS
from rocm_moe_plugin.experts.problem import ExpertsProblem
from rocm_moe_plugin.gemm.linear.dispatch import run_linear
from rocm_moe_plugin.gemm.linear.operator import LINEAR
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from rocm_moe_plugin.measure.timer import GraphTimer, cold_timer
from rocm_moe_plugin.measure.tuning_file import read_tuning
from rocm_moe_plugin.measure.verdict import BUSY_SLOWDOWN
from rocm_moe_plugin.planning.selection import ENGINE, EngineKernel, Ownership
from rocm_moe_plugin.runtime import device
from rocm_moe_plugin.settings import Settings

pytestmark = pytest.mark.gpu
N, K = 1024, 2048
NEIGHBOUR = """
import torch
from rocm_moe_plugin.planning.selection import EITHER, FALLBACK, PRIVATE, Ownership
a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
(a @ a).sum().item()
input("idle\\n")
print("busy", flush=True)
while True:
    a @ a
"""


def serve(key, weight, x, x_scale):
    for _ in range(2 if PLANS[key].at(len(x), x_scale is not None).backend == ENGINE else 1):
        y = run_linear("triton", x, x_scale, weight, None, torch.bfloat16)
    return y


def test_the_race_keeps_within_its_memory_and_gives_it_back(tmp_path):
    where = torch.device("cuda", 0)
    planner = Planner(Settings(cache=tmp_path, strict=True), "Toy 1.0", None)
    problem = LinearProblem(n=N, k=K, fp8=device.describe(where).fp8, max_tokens=32)
    decision = planner.plan(
        LINEAR, problem, EngineKernel("Twice", weights=Ownership("shared", "plain")), where
    )
    values = torch.randn(16, N, K, device=where).to(torch.float8_e4m3fn)
    scale = torch.ones(N // 128, K // 128, device=where)
    weights = [prepare_weight(each, scale, layout="plain") for each in values]
    for name, weight in enumerate(weights):
        planner.enter(
            decision,
            str(name),
            functools.partial(functools.partial, serve, decision.key, weight),
            2,
        )
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    planner.race()
    planner.publish(log=False)
    assert 0 < torch.cuda.max_memory_reserved() - before <= 1 << 30
    assert torch.cuda.memory_reserved() - before <= 4 << 20  # split-K counters
    assert planner.report.race.timing_seconds > 0
    for path in tmp_path.glob("*.json"):  # none, if the GPU was busy
        assert {result.default for result in read_tuning(path).measurements} == {ENGINE}


def test_experts_of_over_1_gib_are_checked_and_raced_within_it(tmp_path):
    where = torch.device("cuda", 0)
    planner = Planner(Settings(cache=tmp_path, strict=True), "Toy 1.0", None)
    fp8 = device.describe(where).fp8
    problem = ExpertsProblem(experts=256, hidden=7168, width=256, top_k=8, fp8=fp8, max_tokens=2)
    stays = EngineKernel(
        "Stock", is_aiter=True, weights=Ownership("shared", "plain")
    )  # so only the race checks ours
    decision = planner.plan(EXPERTS, problem, stays, where)
    weights = sample_weights(problem, "plain", range(256), torch.Generator(where))

    def bind(x, *routed):
        return functools.partial(run_experts, "triton", x, None, *weights, *routed, None)

    planner.enter(decision, "experts", bind)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    planner.race()
    assert planner.report.checked_kernels, "the GPU is busy"
    assert torch.cuda.max_memory_reserved() - before <= 1 << 30


def test_a_neighbour_makes_the_gpu_busy_only_while_it_works():
    """It needs the GPU to itself. With -s, it shows how far each side is from the threshold."""
    timer = cold_timer(torch.device("cuda", 0))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], text=True, **pipes) as neighbour:
        try:
            assert neighbour.stdout.readline() == "idle\n"
            idle = [timer.slowdown() for _ in range(10)]
            print(file=neighbour.stdin, flush=True)
            assert neighbour.stdout.readline() == "busy\n"
            busy = [timer.slowdown() for _ in range(10)]
        finally:
            neighbour.kill()
    print(f"idle: {min(idle):.2f} to {max(idle):.2f}; busy: {min(busy):.2f} to {max(busy):.2f}")
    assert max(idle) <= BUSY_SLOWDOWN < min(busy)


def test_a_call_that_cannot_be_captured_leaves_torch_usable():
    """An engine that is started eagerly may have such a kernel, and goes on to sample tokens."""
    x, timer = torch.ones(1, device="cuda"), GraphTimer()
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        timer([[lambda: (x + 1).item()]])
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    assert torch.rand(1 << 26, device="cuda").mean().item() == pytest.approx(0.5, abs=0.01)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < 1 << 26
    assert min(timer([[lambda: x + 1]])[0]) > 0
