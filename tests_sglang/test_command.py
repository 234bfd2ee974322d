"""What `rocm-moe` uses of SGLang: its own kernels, to time ours beside, and its hook registry."""

import functools

import pytest
import torch

from harness.machines import MI355X
from rocm_moe_plugin.engines.sglang.policy import AITER_LINEAR, TRITON_LINEAR
from rocm_moe_plugin.experts.problem import ExpertsProblem
from rocm_moe_plugin.experts.self_check import OWN_ROUNDING, ExpertsCheck
from rocm_moe_plugin.gemm.problem import LinearProblem
from rocm_moe_plugin.gemm.self_check import LinearCheck

CPU = torch.device("cpu")


@pytest.fixture
def standalone(engine, monkeypatch):
    """The runner that these tests share has set SGLang's options already."""
    from rocm_moe_plugin.engines.standalone import sglang

    monkeypatch.setattr(sglang, "_take_default_options", lambda: None)
    return sglang


@pytest.mark.parametrize(("gpu", "name"), [(MI355X, AITER_LINEAR), (None, TRITON_LINEAR)])
def test_sglangs_own_linear_runs_outside_a_model(gpu, name, start, standalone):
    start(gpu=gpu)
    problem = LinearProblem(n=192, k=256, fp8=MI355X.fp8)
    check = LinearCheck(problem, "plain", CPU)
    built = standalone.linear(problem, check.weight)
    assert built.kernel.name == name and check.judge(built.run, 3, (False,)) is None


def aligned(ids, block, experts, *_, **__):
    """In place of SGLang's compiled sort: each expert's picks, padded to whole blocks."""
    picks = [(ids.flatten() == expert).nonzero()[:, 0] for expert in range(experts)]
    padded = [torch.nn.functional.pad(p, (0, -len(p) % block), value=ids.numel()) for p in picks]
    owners = torch.cat([torch.full((len(p) // block,), e) for e, p in enumerate(padded)])
    return torch.cat(padded).int(), owners.int(), torch.tensor([len(owners) * block]).int()


def test_sglangs_own_experts_run_outside_a_model(start, standalone, monkeypatch):
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

    start()
    monkeypatch.setattr(fused_moe, "moe_align_block_size", aligned)
    # The op is registered for GPUs alone, but its body is Python and Triton.
    op, as_if_on_a_gpu = torch.ops.sglang.outplace_fused_experts.default, torch._C.DispatchKey.CUDA
    on_the_cpu = functools.partial(op.redispatch, torch._C.DispatchKeySet(as_if_on_a_gpu))
    monkeypatch.setattr(fused_moe, "outplace_fused_experts", on_the_cpu)
    problem = ExpertsProblem(experts=2, hidden=128, width=128, top_k=2, fp8=MI355X.fp8)
    check = ExpertsCheck(problem, CPU, like_a_model=True)
    built = standalone.experts(problem, *check.weights)
    assert check.judge(built.run, 2, OWN_ROUNDING) is None
    x = torch.randn(2, 128).bfloat16()
    before = x.clone()
    built.run(x, torch.rand(2, 2), torch.tensor([[0, 1], [1, 0]]).int())
    assert torch.equal(x, before)  # `tune` times the same input again and again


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
