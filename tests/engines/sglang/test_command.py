"""What `rocm-moe` uses of SGLang: its own kernels, to time ours beside, and its hook registry."""

import pytest
import torch

from rocm_moe_plugin.engines.sglang.policy import (
    AITER_EXPERTS,
    AITER_LINEAR,
    TRITON_EXPERTS,
    TRITON_LINEAR,
)
from rocm_moe_plugin.experts.case import OWN_ROUNDING, ExpertsCheck
from rocm_moe_plugin.experts.problem import ExpertsProblem
from rocm_moe_plugin.formats.spec import BLOCK_FP8, CHANNEL_FP8, INT4_BY_GROUP
from rocm_moe_plugin.gemm.linear.case import LinearCheck
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from rocm_moe_plugin.topk.case import RouterCheck
from rocm_moe_plugin.topk.problem import RouterProblem, Routing
from testing.machines import MI355X
from testing.sglang.runner import RELEASE

CPU = torch.device("cpu")


@pytest.fixture
def standalone(engine, monkeypatch):
    """The runner that these tests share has set SGLang's options already."""
    from rocm_moe_plugin.engines.sglang import standalone

    monkeypatch.setattr(standalone, "_take_default_options", lambda: None)
    return standalone


@pytest.mark.parametrize(("gpu", "name"), [(MI355X, AITER_LINEAR), (None, TRITON_LINEAR)])
def test_sglangs_own_linear_runs_outside_a_model(gpu, name, start, standalone):
    start(gpu=gpu)
    problem = LinearProblem(n=192, k=256, fp8=MI355X.fp8)
    check = LinearCheck(problem, "plain", CPU)
    built = standalone.linear(problem, check.weight)
    assert built.kernel.name == name and check.judge(built.run, 3, (False,)) is None


@pytest.mark.parametrize(
    ("gpu", "format", "name"),
    [
        (None, BLOCK_FP8, TRITON_EXPERTS),
        (None, CHANNEL_FP8, TRITON_EXPERTS),
        (None, INT4_BY_GROUP[32], TRITON_EXPERTS),
        (MI355X, BLOCK_FP8, AITER_EXPERTS),
    ],
    ids=["block", "channel", "int4", "aiter"],
)
def test_sglangs_own_experts_run_outside_a_model(
    gpu, format, name, start, standalone, sglangs_triton
):
    if RELEASE < (1, 0) and (gpu or format != BLOCK_FP8):
        pytest.skip("the harness runs these on SGLang 1.0 only")
    start(gpu=gpu)
    sizes = {"experts": 2, "hidden": 128, "width": 128, "top_k": 2}
    problem = ExpertsProblem(**sizes, fp8=MI355X.fp8, dtype="float16", format=format)
    check = ExpertsCheck(problem, CPU, like_a_model=True)
    built = standalone.experts(problem, *check.weights)
    assert built.kernel.name == name and check.judge(built.run, 2, OWN_ROUNDING) is None
    x = torch.randn(2, 128).half()
    before = x.clone()
    built.run(x, torch.rand(2, 2), torch.tensor([[0, 1], [1, 0]]).int())
    assert torch.equal(x, before)  # `tune` times the same input again and again


@pytest.mark.skipif(RELEASE < (1, 0), reason="older ones cannot be asked to apply the scale")
@pytest.mark.parametrize(("gpu", "shared"), [(MI355X, 0), (None, 0), (None, 1)])
def test_sglangs_own_router_runs_outside_a_model(gpu, shared, start, standalone):
    start(gpu=gpu)
    routing = Routing(32, 4, num_groups=8, topk_groups=4, scale=2.5, shared_experts=shared)
    problem = RouterProblem(routing=routing, max_tokens=8)
    check = RouterCheck(problem, CPU)
    with torch.compiler.set_stance("force_eager"):
        assert check.judge(standalone.router(problem, check.bias).run, 8, torch.float32) is None


def test_check_tells_which_hook_sglang_could_not_apply(start, monkeypatch):
    from rocm_moe_plugin.engines.sglang import install
    from rocm_moe_plugin.engines.sglang.hooks import Hook, HookRegistry, HookType

    planner = start().planner
    monkeypatch.setattr(install, "install", lambda _: planner)
    assert install.faults(planner.settings) == []
    hook = Hook("sglang.srt.utils.renamed", print)
    monkeypatch.setattr(HookRegistry, "_hooks", HookRegistry._hooks.copy())
    monkeypatch.setitem(install.hooks, "router", [hook])
    HookRegistry.register(hook.target, hook, HookType.AROUND)
    assert install.faults(planner.settings) == [
        "SGLang did not apply the hook on sglang.srt.utils.renamed"
    ]
