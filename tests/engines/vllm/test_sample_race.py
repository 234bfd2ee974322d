"""The race on a sample layer, where vLLM repacks MXFP4 for its own kernel.

vLLM's layers, padding and repacking are real. Its kernels are doubles, and the test sets the times.
"""

import gc
import json
from dataclasses import replace

import pytest
import torch

from rocm_moe_plugin.cli import main
from rocm_moe_plugin.engines.planner import Planner, StrictModeError
from rocm_moe_plugin.measure.race import sample
from testing import expert_formats as formats
from testing import repacked_mxfp4
from testing.checkpoints import model_config, write_checkpoint
from testing.machines import MI300X
from testing.oracles import random_input, random_picks, worst_row
from testing.racing import set_speeds
from testing.vllm_layers import AITER, NO_AITER, make_experts, said, start_up, warnings

from .test_explain import by_layer
from .test_formats import FEW_TOKENS, SIXTEEN_BIT, Served, skip_before
from .test_formats import SIZE as WHOLE

SIZE = replace(WHOLE, hidden=96, width=64)  # vLLM pads both to 256
STRICT, LENIENT = {"ROCM_MOE_STRICT": "1"}, {"ROCM_MOE_STRICT": "0"}
BEHIND_BY_2 = {"engine": lambda tokens: 100.0, "triton": lambda tokens: [50.0, 102.0][tokens - 1]}
BEHIND_BY_4 = {"engine": lambda tokens: 100.0, "triton": lambda tokens: [50.0, 104.0][tokens - 1]}


@pytest.fixture
def server(rocm, workspace, monkeypatch):
    """`server(env)` is vLLM, set for gpt-oss. Its `kernel` is the double."""

    def start(env=NO_AITER | STRICT, model=None, **options):
        model = model or model_config("gpt-oss", SIZE, formats.GPT_OSS_MXFP4)
        vllm = rocm(MI300X, env, model=model, **FEW_TOKENS | options)
        workspace()
        from vllm.model_executor.layers.fused_moe.oracle import mxfp4

        mxfp4.backend_to_kernel_cls(mxfp4.Mxfp4MoeBackend.AITER_MXFP4_FP8)  # imports aiter's
        if vllm.release >= (0, 36):
            mxfp4.backend_to_kernel_cls(mxfp4.Mxfp4MoeBackend.AITER_TRITON_MXFP4_BF16)
        vllm.kernel = repacked_mxfp4.in_vllm(monkeypatch)
        return vllm

    monkeypatch.setattr(Planner, "run_check", lambda *_: None)  # other tests have the self-check
    return start


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "checkpoint", "gpt-oss", SIZE, formats.GPT_OSS_MXFP4)


def stays(served):
    """Return whether the layer is vLLM's, and padded as without the plugin."""
    routed = served.routed
    is_stock = routed.quant_method.experts_cls.__name__ == "OAITritonMxfp4ExpertsMonolithic"
    return is_stock and served.entry.backend == "engine" and routed.moe_config.hidden_dim == 256


def test_ours_take_the_checkpoints_bytes_if_no_batch_loses_by_3_percent(
    server, folder, monkeypatch
):
    timed = set_speeds(monkeypatch, BEHIND_BY_2)
    vllm = server()
    earlier = [it for it in gc.get_objects() if issubclass(type(it), torch.nn.Module)]
    served = Served(vllm, folder).load()
    assert served.entry.backend == "triton" and "96x64" in served.entry.shape
    assert "ran at 0.98x to 2.00x the speed of OAITritonMxfp4" in said(served.entry)
    assert sorted(timed) == [(side, tokens) for side in ("engine", "triton") for tokens in (1, 2)]
    vllm.kernel.batches.clear()
    call = random_input(2, SIZE.hidden), *random_picks(2, SIZE.experts, SIZE.top_k)
    assert worst_row(served(*call), served.expected(*call)) < SIXTEEN_BIT
    assert not vllm.kernel.batches
    layers = {it for it in gc.get_objects() if type(it) is type(served.routed)}
    assert layers.difference(earlier) == {served.routed}  # the sample's are gone


def test_a_loss_by_4_percent_leaves_the_layer_and_is_remembered(server, folder, monkeypatch):
    timed = set_speeds(monkeypatch, BEHIND_BY_4)
    for is_first in True, False:
        timed.clear()
        served = Served(vllm := server(), folder).load()
        assert stays(served) and "at M=2 (104 vs 100 us)" in said(served.entry)
        assert bool(timed) == bool(vllm.kernel.batches) == is_first


def test_a_compiled_graph_is_not_shared_by_the_two_outcomes(server, folder, monkeypatch):
    keys = set()
    for speeds in BEHIND_BY_2, BEHIND_BY_4:
        set_speeds(monkeypatch, speeds)
        Served(server(), folder)
        from vllm import envs

        keys.add(envs.environment_variables["ROCM_MOE_FINGERPRINT"]())
    assert len(keys) == 2


def test_a_remembered_win_is_compared_again(server, folder, monkeypatch, caplog):
    timed = set_speeds(monkeypatch, BEHIND_BY_2)
    assert Served(server(), folder).entry.backend == "triton"
    timed.clear()
    (vllm := server(NO_AITER | LENIENT)).kernel.fault = lambda y: y * 1.1
    served = Served(vllm, folder)
    assert stays(served) and "triton differs from OAITriton" in said(served.entry)
    assert not timed and len(warnings(caplog)) == 1


def out_of_memory(y):
    raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(lambda y: y.flip(1), "triton differs from OAITriton"), (out_of_memory, "no room")],
    ids=["disagrees", "raises"],
)
def test_a_fault_leaves_the_layer_to_vllm(fault, reason, server, folder, monkeypatch, caplog):
    set_speeds(monkeypatch, BEHIND_BY_2)
    (vllm := server(NO_AITER | LENIENT)).kernel.fault = fault
    served = Served(vllm, folder).load()
    assert stays(served) and reason in said(served.entry) and reason in warnings(caplog)[0]

    (vllm := server()).kernel.fault = fault
    with pytest.raises(StrictModeError, match=reason):
        Served(vllm, folder)


@pytest.mark.parametrize(
    ("env", "options", "backend", "reason"),
    [
        ({"ROCM_MOE_EXPERTS": "triton"}, {}, "triton", ""),
        ({"ROCM_MOE_AUTOTUNE": "0"}, {}, "engine", "no race on a sample layer has shown"),
        ({}, {"weight_transfer_config": {"backend": "nccl"}}, "engine", "--weight-transfer-config"),
    ],
    ids=["named", "no race", "updates"],
)
def test_when_there_is_no_race(env, options, backend, reason, server, folder, monkeypatch):
    timed = set_speeds(monkeypatch, BEHIND_BY_2)
    entry = Served(vllm := server(NO_AITER | STRICT | env, **options), folder).entry
    assert entry.backend == backend and reason in said(entry)
    assert not (timed or vllm.kernel.batches)


def test_under_expert_parallelism_the_sample_has_a_few_of_all_the_experts(server, monkeypatch):
    set_speeds(monkeypatch, BEHIND_BY_2)
    monkeypatch.setattr(sample, "WEIGHT_BYTES", 500_000)
    model = model_config("gpt-oss", replace(SIZE, experts=16), formats.GPT_OSS_MXFP4)
    vllm = server(model=model, tp=2, rank=1, enable_expert_parallel=True)
    entry = by_layer(start_up(vllm, monkeypatch).as_json())["experts", "0"]
    assert entry["backend"] == "triton" and entry["shape"].startswith("8 of 16 experts")
    assert entry["notes"][0].startswith("on a sample of 4 experts")


def _deepseeks_routing():
    bias = torch.nn.Parameter(torch.zeros(16, dtype=torch.float32), requires_grad=False)
    groups = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
    scores = {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5}
    return groups | scores | {"e_score_correction_bias": bias}


@pytest.mark.parametrize(
    ("env", "quantization", "options", "layer", "kernel"),
    [
        (AITER, formats.PACKED_MXFP4, {}, _deepseeks_routing, "AiterW4A16ExpertsMonolithic"),
        (NO_AITER, {"quant_method": "mxfp4"}, {"moe_backend": "triton_unfused"}, dict, "Unfused"),
    ],
    ids=["aiter's Triton", "DeepSeek-V4's"],
)
def test_each_kernel_agrees_on_padded_halves(
    env, quantization, options, layer, kernel, server, monkeypatch
):
    skip_before((0, 36), "has other kernels for these checkpoints")
    set_speeds(monkeypatch, BEHIND_BY_2)
    vllm = server(env | STRICT, model_config("qwen", WHOLE, quantization), **options)
    routed = make_experts(vllm, 16, SIZE.hidden, SIZE.width, **layer()).routed_experts
    entry = routed.moe_config.rocm_moe_entry
    assert entry.backend == "triton" and f"the speed of {kernel}" in said(entry)


@pytest.mark.parametrize(("speeds", "backend"), [(BEHIND_BY_2, "triton"), (BEHIND_BY_4, "engine")])
def test_explain_follows_the_race(speeds, backend, server, monkeypatch, capsys):
    skip_before((0, 35), "is known to `explain` only by the names of its kernels")
    timed = set_speeds(monkeypatch, speeds)
    model = model_config("gpt-oss", replace(SIZE, layers=2), formats.GPT_OSS_MXFP4)
    vllm = server(model=model)
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "0")

    def explain():
        capsys.readouterr()
        flags = "--device=MI300X", "--engine=vllm", "--max-tokens=2", "--json"
        assert main(["explain", vllm.config.model_config.model, *flags]) == 0
        return json.loads(capsys.readouterr().out)

    def contenders():
        return next(e["contenders"] for e in explain()["entries"] if e["operator"] == "experts")

    assert contenders() == ["triton"]
    served = by_layer(start_up(vllm, monkeypatch).as_json())
    assert len(timed) == 4 and served["experts", "1"]["backend"] == backend
    assert by_layer(explain()) == served and contenders() == []
