"""MX experts beside vLLM's own kernels, on the bytes that its loaders and post-load steps leave.

aiter is its double. The right answers come from the checkpoint, by other people's decoders.
"""

from dataclasses import replace

import pytest
import torch

from rocm_moe_plugin.cli.bench.dummy_weights import randomize
from testing import expert_formats as formats
from testing.checkpoints import model_config
from testing.launches import triton_launches
from testing.machines import MI300X, MI355X
from testing.oracles import aligned, random_input, random_picks, worst_row
from testing.racing import set_speeds
from testing.vllm_layers import AITER, NO_AITER, make_experts, said, survey

from . import test_block, test_formats
from .test_formats import FP8_INPUTS, SIXTEEN_BIT, SIZE, inputs, skip_before

STRICT = {"ROCM_MOE_STRICT": "1"}
GUEST = {"ROCM_MOE_ENGINE_VERSION": "0.99"}
FP4_INPUTS = 0.4  # of the worst row, where both GEMMs' inputs are rounded to FP4
OURS_AT_ONE_TOKEN = {"engine": lambda tokens: 10, "triton": lambda tokens: 6 * tokens}
slow, build = pytest.mark.slow, test_formats.build


@pytest.fixture(autouse=True)
def _timed_on_paper(monkeypatch):
    skip_before((0, 36), "has layouts for aiter that we have not read")
    set_speeds(monkeypatch, OURS_AT_ONE_TOKEN)


def race(routed):
    """Return the layer's report entry after the race."""
    from rocm_moe_plugin.engines.vllm import install
    from rocm_moe_plugin.engines.vllm.experts_choice import report_entry
    from rocm_moe_plugin.engines.vllm.loaded_experts import enter

    install.planner.report.layers["experts"] = report_entry(routed)
    enter(install.planner, "experts", routed)
    install.planner.race()
    return install.planner.report.layers["experts"]


def error(served, tokens, hidden=SIZE.hidden):
    """Of the worst row, with the input padded and the output cut as vLLM's runner does it."""
    x, picks = random_input(tokens, hidden), random_picks(tokens, SIZE.experts, SIZE.top_k)
    padded = torch.nn.functional.pad(x, (0, served.routed.moe_config.hidden_dim - hidden))
    return worst_row(served(padded, *picks)[:, :hidden], served.expected(x, *picks))


@pytest.mark.parametrize(
    ("name", "sizes", "shape", "layout", "engines"),
    [
        ("GPT_OSS_MXFP4", (96, 160), "256x256", "gate_up_panels", SIXTEEN_BIT),
        pytest.param("QUARK_MXFP4", (256, 96), "256x128", "bpreshuffle", FP4_INPUTS, marks=slow),
        pytest.param(
            "FP4_EXPERTS", (256, 128), "256x128", "gate_up_panels", FP8_INPUTS, marks=slow
        ),
        pytest.param(
            "PACKED_MXFP4", (384, 96), "384x128", "gate_up_panels", FP8_INPUTS, marks=slow
        ),
        pytest.param("MXFP8", (256, 128), "256x128", "gate_up_panels", FP8_INPUTS, marks=slow),
    ],
)
def test_each_batch_goes_to_its_winner_on_aiters_one_copy(
    name, sizes, shape, layout, engines, build
):
    size = replace(SIZE, hidden=sizes[0], width=sizes[1])
    served = build(getattr(formats, name), MI355X, AITER | STRICT, size).load()
    import aiter

    def tensors():
        return {n: p.data.view(torch.uint8).clone() for n, p in served.routed.named_parameters()}

    before, entry = tensors(), race(served.routed)
    assert entry.layout == layout and shape in entry.shape, said(entry)
    assert ("they stay in 16 bits" in said(entry)) == (name == "QUARK_MXFP4")
    for tokens, bound in (1, FP8_INPUTS if name == "MXFP8" else SIXTEEN_BIT), (2, engines):
        aiter.calls.clear()
        assert error(served, tokens, size.hidden) < bound
        assert bool(aiter.calls) == (tokens == 2)

    torch.testing.assert_close(tensors(), before, rtol=0, atol=0)
    off = AITER | {"ROCM_MOE_EXPERTS": "off"}
    served = build(getattr(formats, name), MI355X, off, size).load()
    torch.testing.assert_close(tensors(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "layout"), [("GPT_OSS_MXFP4", "gate_up_panels"), ("QUARK_MXFP4", "bpreshuffle")]
)
def test_a_guest_finds_aiters_layout_by_trial(name, layout, build, monkeypatch):
    served = build(getattr(formats, name), MI355X, AITER | GUEST | STRICT).load()
    from vllm.config import get_current_vllm_config

    from rocm_moe_plugin.engines.vllm import guest_experts, install

    monkeypatch.setattr(install.planner, "run_check", lambda *_: None)  # the test above has that
    entry = guest_experts.plan(install.planner, "experts", served.routed, get_current_vllm_config())
    assert not isinstance(entry, str) and entry.layout == layout, entry
    install.planner.race()
    assert error(served, 1) < SIXTEEN_BIT


@pytest.mark.parametrize("misread", ["rows", "scales"])
def test_fp4_rounding_does_not_hide_a_layout_that_aiter_reads_otherwise(misread, build):
    served = build(formats.QUARK_MXFP4, MI355X, AITER, double={"mx_misreads": misread}).load()
    entry = race(served.routed)
    assert entry.backend == "engine" and "so does our reference" in said(entry)


def test_fp4_rounding_does_not_hide_a_fault_of_ours(build, monkeypatch):
    from rocm_moe_plugin.engines.vllm import install
    from rocm_moe_plugin.experts import triton_backend

    def five_percent_off(*arguments, right=triton_backend.fused_experts, **options):
        right(*arguments, **options)
        arguments[7].mul_(1.05)

    served = build(formats.QUARK_MXFP4, MI355X, AITER).load()
    monkeypatch.setattr(install.planner, "run_check", lambda *_: None)  # as if only on these bytes
    monkeypatch.setattr(triton_backend, "fused_experts", five_percent_off)
    entry = race(served.routed)
    assert entry.backend == "engine" and "triton differs from AiterMxfp4Experts" in said(entry)


@slow
@pytest.mark.parametrize("ep", [False, True], ids=["TP", "EP"])
def test_two_ranks_add_up_to_the_whole(ep, build):
    (x, weights, ids), total = inputs(), 0
    for rank in 0, 1:
        options = {"tp": 2, "rank": rank, "enable_expert_parallel": ep}
        served = build(formats.GPT_OSS_MXFP4, MI355X, AITER | STRICT, **options).load()
        assert race(served.routed).backend == "triton"
        total += served(x[:1], weights[:1], ids[:1])
    assert worst_row(total, served.expected(x[:1], weights[:1], ids[:1])) < SIXTEEN_BIT


@slow
@pytest.mark.parametrize(
    ("mode", "layout"), [("auto", "bpreshuffle"), ("a8w4", "gate_up_panels"), ("0", "bpreshuffle")]
)
def test_each_of_kimi_k3s_modes_agrees_with_aiter(mode, layout, rocm, workspace, monkeypatch):
    for name in "AITER_SITUV2_A8W4", "AITER_SITUV2_A4W4":  # vLLM sets them
        monkeypatch.setenv(name, "")
    env = AITER | STRICT | {"VLLM_ROCM_USE_AITER_MOE_SITUV2": mode}
    model = model_config("qwen", SIZE, {"quant_method": "mxfp4"})
    vllm = rocm(MI355X, env, model=model, max_num_batched_tokens=2, max_model_len=2)
    workspace()
    betas = {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    routed = make_experts(vllm, activation="situ", **betas).routed_experts
    for name in "w13_weight", "w2_weight":
        values = getattr(routed, name).data
        blocks, scale = formats.mxfp4(torch.randn(*values.shape[:2], 2 * values.shape[2]) / 16)
        values.copy_(blocks.flatten(2))
        getattr(routed, f"{name}_scale").data.copy_(scale)
    routed.quant_method.process_weights_after_loading(routed)
    entry = race(routed)
    assert (entry.backend, entry.layout) == ("triton", layout), said(entry)


@slow
def test_the_fused_block_takes_them(rocm, workspace, monkeypatch):
    """Its comparison with the model's own module, on aiter's FP4 activations, must pass."""
    model = test_block.MODELS["granite"] | {"quantization_config": formats.QUARK_MXFP4}
    env = AITER | STRICT | {"ROCM_MOE_ROUTER": "triton"}
    vllm = rocm(MI355X, env, model=model, max_num_batched_tokens=2, max_model_len=2)
    from vllm.forward_context import set_forward_context

    workspace()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr("vllm.envs.VLLM_ROCM_USE_SKINNY_GEMM", False)  # compiled for a GPU
    module = test_block.build(vllm, "granite")
    [block] = survey(vllm, torch.nn.ModuleDict({"mlp": module}))
    for key in [key for key in vllm.planner._entrants if not key.startswith("block")]:
        del vllm.planner._entrants[key]  # so that the baseline is aiter's experts
    vllm.planner.race()
    block.attach()
    assert vllm.planner.report.layers["mlp"].layout == "bpreshuffle"
    x = random_input(2, SIZE.hidden)
    with set_forward_context(None, vllm.config):
        assert worst_row(module(x[:1]), module(x)[:1]) < FP4_INPUTS
        with triton_launches() as launched:
            module(x[:1])
    assert launched[-2:] == ["gate_up_gemv", "down_gemv"] and "gate_logits" in launched


def test_a_named_backend_gets_the_checkpoints_bytes_with_no_padding(build):
    env, size = AITER | {"ROCM_MOE_EXPERTS": "triton"}, replace(SIZE, width=96)
    entry = build(formats.GPT_OSS_MXFP4, MI355X, env, size).entry
    assert (entry.backend, entry.layout) == ("triton", None) and "256x96" in entry.shape


def test_triton_kernels_is_not_replaced_without_a_race(build):
    served = build(formats.GPT_OSS_MXFP4, MI300X, NO_AITER | {"ROCM_MOE_AUTOTUNE": "0"})
    assert served.entry.backend == "engine" and "no race on a sample" in said(served.entry)
    assert served.routed.quant_method.experts_cls.__name__.startswith("OAITriton")


@slow
def test_the_emulation_is_raced_on_the_checkpoints_bytes(build, monkeypatch):
    """vLLM's own Triton GEMM runs, in the interpreter, which has no bf16."""
    build(formats.PACKED_MXFP4)  # the platform comes before vLLM's layers
    from vllm.model_executor.layers.fused_moe import fused_moe
    from vllm.model_executor.layers.fused_moe.experts import ocp_mx_emulation_moe as emulation
    from vllm.model_executor.layers.fused_moe.experts import triton_moe

    from rocm_moe_plugin.engines.mxfp4_scales import SCALES

    def expand(values, scale, dtype):  # in place of amd-quark
        assert scale.is_contiguous()
        calls.append(1)
        return formats.decode_mxfp4(values, scale).to(dtype).contiguous()

    def silu_and_mul(_, kind, out, both, **__):
        gate, up = both.float().chunk(2, 1)
        out.copy_(gate * gate.sigmoid() * up)

    calls, stock = [], triton_moe.TritonExperts
    monkeypatch.setattr(emulation, "has_quark", lambda: True)
    monkeypatch.setattr(emulation, "dequant_mxfp4", expand)
    for module in triton_moe, fused_moe:
        monkeypatch.setattr(module, "moe_align_block_size", aligned)
    monkeypatch.setattr(stock, "activation", silu_and_mul)
    monkeypatch.setattr(stock, "moe_sum", lambda _, picks, out, *ids: out.copy_(picks.sum(1)))
    served = build(formats.PACKED_MXFP4, env=NO_AITER | STRICT, dtype="float16").load()
    race(served.routed)
    x, weights, ids = inputs()
    for tokens in 1, 2:
        calls.clear()
        call = x[:tokens].half(), weights[:tokens], ids[:tokens]
        assert worst_row(served(*call), served.expected(*call)) < SIXTEEN_BIT
        assert bool(calls) == (tokens == 2)

    assert SCALES.small
    served.routed.w2_weight_scale.data[1, 2, 0] = 127 + 40
    served.routed.quant_method.process_weights_after_loading(served.routed)
    assert not SCALES.small


def test_dummy_weights_leave_the_padding_zero(build):
    routed = build(formats.GPT_OSS_MXFP4, MI355X, AITER, replace(SIZE, hidden=96, width=160)).routed
    randomize(routed)
    assert routed.w2_weight.shape[1:] == (256, 128) and routed.w2_weight[:, 95, 79].any()
    assert not (routed.w2_weight[:, 96:].any() or routed.w2_weight[:, :, 80:].any())
    assert routed.w2_bias[:, :96].all() and not routed.w2_bias[:, 96:].any()
