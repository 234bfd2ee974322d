"""ROCM_MOE_TUNING in real vLLM layers, and what `rocm-moe` knows of vLLM, against vLLM itself."""

from dataclasses import replace

import pytest
import torch

from rocm_moe_plugin.cli.check import hooks
from rocm_moe_plugin.engines.vllm.policy import POLICY
from rocm_moe_plugin.experts.case import OWN_ROUNDING, ExpertsCheck
from rocm_moe_plugin.experts.problem import ExpertsProblem
from rocm_moe_plugin.forecast.policy import ServerFacts
from rocm_moe_plugin.gemm.linear.case import LinearCheck
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from rocm_moe_plugin.planning.selection import EITHER, Host
from rocm_moe_plugin.settings import Settings
from rocm_moe_plugin.topk.case import RouterCheck
from rocm_moe_plugin.topk.problem import RouterProblem, Routing
from testing.launches import launches
from testing.machines import MI250X, MI300X, MI355X
from testing.oracles import random_input
from testing.vllm_layers import AITER, FUSED_SHARED, NO_AITER, assert_answers
from tests.measure.examples import measured, write

CPU = torch.device("cpu")
LINEAR = LinearProblem(n=256, k=384, fp8=MI355X.fp8)
AGAINST_AITER = {"default": "engine", "engine_kernel": "AiterFp8BlockScaledMMKernel"}


@pytest.fixture
def tuned(rocm, tmp_path):
    def start(winners, layout, name="tuning.json"):
        path = write(tmp_path / name, measured(LINEAR, winners, MI355X, layout, **AGAINST_AITER))
        return rocm(env=AITER | {"ROCM_MOE_TUNING": str(path)})

    return start


@pytest.mark.parametrize(
    ("large", "layout", "kernel"),
    [
        ("aiter", "bpreshuffle", "gemm_a8w8_blockscale_bpreshuffle"),
        ("engine", "plain", "gemm_a8w8_blockscale"),
    ],
)
def test_a_layer_changes_kernels_with_the_batch_size(large, layout, kernel, tuned):
    vllm = tuned({8: "triton", 32: large}, layout)
    layer, x = vllm.linear(), random_input(9, 384)
    assert f"triton at M=1-8, {large} at M=9-32" in vllm.planner.report.text()
    vllm.aiter.calls.clear()
    assert_answers(layer, 8)
    assert not vllm.aiter.calls
    assert_answers(layer, 9)
    with launches() as seen:
        layer(x)
    assert seen == ["per_group_quant_hip", kernel]


def test_the_files_content_is_in_the_compile_cache_key_and_its_path_is_not(tuned):
    def key(backend, name):
        tuned({32: backend}, "bpreshuffle", name)
        from vllm.envs import compile_factors

        return compile_factors()

    assert key("aiter", "a.json") == key("aiter", "b.json") != key("triton", "b.json")


@pytest.mark.parametrize(
    ("gpu", "env", "shape"),
    [(MI355X, AITER, (256, 384)), (MI250X, AITER, (256, 384)), (MI300X, NO_AITER, (7168, 256))],
)
def test_explain_expects_the_kernels_that_vllm_builds(gpu, env, shape, rocm, monkeypatch):
    vllm = rocm(gpu, env, plug_in=False)
    from rocm_moe_plugin.engines.vllm import standalone
    from rocm_moe_plugin.runtime.device import KNOWN_DEVICES

    monkeypatch.setattr(standalone, "_start_one_rank", lambda where: None)
    monkeypatch.setattr("vllm._aiter_ops.rocm_aiter_ops.shuffle_weights", lambda *w, **_: w)
    host = Host.local(KNOWN_DEVICES[gpu.name.lower()], None if env is AITER else "off")
    problem = LinearProblem(n=shape[0], k=shape[1], fp8=gpu.fp8)
    built = standalone.linear(problem, LinearCheck(problem, "plain", CPU).weight).kernel
    server = ServerFacts(
        host=host, settings=Settings(), environ=env, architecture="", release=POLICY.release(env)
    )
    assert replace(built, weights=EITHER) == POLICY.kernel("linear", problem, server)
    if env is AITER and gpu is MI250X and vllm.is_older:
        pytest.skip("this vLLM refuses an MI250 its aiter experts")
    problem = ExpertsProblem(experts=4, hidden=256, width=128, top_k=2, fp8=gpu.fp8)
    built = standalone.experts(problem, *ExpertsCheck(problem, CPU).weights).kernel
    assert built == POLICY.kernel("experts", problem, server)


def test_vllms_own_linear_and_router_run_outside_a_model(rocm, monkeypatch):
    rocm(plug_in=False)
    monkeypatch.setattr("torch.cuda.is_current_stream_capturing", lambda: False)
    from rocm_moe_plugin.engines.vllm import standalone

    linear = LinearCheck(LINEAR, "plain", CPU)
    assert linear.judge(standalone.linear(LINEAR, linear.weight).run, 9) is None
    problem = RouterProblem(routing=Routing(256, 8, 8, 4, scale=2.5))
    router = RouterCheck(problem, CPU)
    run = standalone.router(problem, router.bias).run
    assert router.judge(run, 9, torch.float32) is None


@pytest.mark.parametrize(
    "routing",
    [
        Routing(256, 8, 8, 4, scale=2.5, shared_experts=1),
        Routing(64, 8, scale=2.5, shared_experts=2),
    ],
    ids=str,
)
def test_vllms_own_router_writes_the_shared_columns_outside_a_model(
    routing, rocm, shared_buffer, monkeypatch
):
    rocm(MI355X, FUSED_SHARED, plug_in=False)
    shared_buffer()
    monkeypatch.setattr("torch.cuda.is_current_stream_capturing", lambda: False)
    from rocm_moe_plugin.engines.vllm import standalone

    problem = RouterProblem(routing=routing)
    check = RouterCheck(problem, CPU)
    assert check.judge(standalone.router(problem, check.bias).run, 9, torch.float32) is None


@pytest.mark.parametrize(
    "routing", [Routing(256, 8, 8, 4), Routing(128, 8, scoring="softmax", has_bias=False)], ids=str
)
def test_tune_takes_vllms_router_for_what_serving_does(routing, rocm):
    """Or else it would time against another default, and serving would not use its entry."""
    rocm(MI355X, plug_in=False)
    from rocm_moe_plugin.engines.vllm import standalone

    problem = RouterProblem(routing=routing)
    host = Host.local(MI355X, None)
    server = ServerFacts(host=host, settings=Settings(), environ=AITER, architecture="")
    built = standalone.router(problem, RouterCheck(problem, CPU).bias).kernel
    assert built == POLICY.router(problem, server)


@pytest.mark.parametrize("global_experts", [None, 8])
def test_vllms_own_experts_run_outside_a_model(global_experts, rocm, workspace, monkeypatch):
    rocm(MI355X, NO_AITER, plug_in=False)
    from vllm.model_executor.layers.quantization import fp8

    from rocm_moe_plugin.engines.vllm import standalone
    from testing.cpu_kernels import TorchExperts

    select = fp8.select_fp8_moe_backend
    monkeypatch.setattr(
        fp8, "select_fp8_moe_backend", lambda *a, **k: (select(*a, **k)[0], TorchExperts)
    )
    monkeypatch.setattr(standalone, "_start_one_rank", lambda where: workspace())
    problem = ExpertsProblem(
        experts=4, hidden=256, width=128, top_k=2, fp8=MI355X.fp8, global_experts=global_experts
    )
    check = ExpertsCheck(problem, CPU, like_a_model=True)
    assert check.judge(standalone.experts(problem, *check.weights).run, 13, OWN_ROUNDING) is None


def test_check_tells_which_hook_does_not_take(rocm, monkeypatch):
    rocm(plug_in=False)
    assert hooks.faults("vllm", Settings()) == []
    rocm(plug_in=False)
    monkeypatch.delattr("vllm.model_executor.kernels.linear._POSSIBLE_FP8_BLOCK_KERNELS")
    [fault] = hooks.faults("vllm", Settings(strict=True))
    assert "linear hook stands aside" in fault and "_POSSIBLE_FP8_BLOCK_KERNELS" in fault
