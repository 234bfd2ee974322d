"""The linear kernel inside real vLLM layers on the ROCm platform, with aiter's double."""

import gc

import pytest
import torch

from testing import oracles
from testing.checkpoints import COMPRESSED_TENSORS, FP8, model_config
from testing.launches import launches
from testing.machines import MI250X, MI300X, MI308X, MI355X, R9700, RX7900
from testing.oracles import FN, FNUZ, random_input, random_weight, worst_row
from testing.vllm_layers import AITER, NO_AITER, SHAPE, assert_answers, decision, is_ours, tune


@pytest.mark.parametrize(
    ("gpu", "env", "tuned", "expected"),
    [
        (MI355X, AITER, True, ("aiter", "bpreshuffle")),
        (MI355X, AITER, False, ("engine", "plain")),
        (MI308X, AITER, True, ("aiter", "bpreshuffle")),
        (MI300X, AITER, False, ("engine", "plain")),
        (MI355X, NO_AITER, True, ("triton", "bpreshuffle")),
        (MI250X, AITER, False, ("triton", "bpreshuffle")),
        (RX7900, AITER, False, ("triton", "plain")),
        (R9700, AITER, False, ("triton", "plain")),
    ],
    ids=lambda value: getattr(value, "name", None),
)
@pytest.mark.parametrize(
    "quantization", [FP8, COMPRESSED_TENSORS], ids=["fp8", "compressed-tensors"]
)
def test_what_runs_on_each_gpu(gpu, env, tuned, expected, quantization, rocm, tables):
    if tuned:
        tune(tables, gpu)
    vllm = rocm(gpu, env, quantization=quantization)
    layer = vllm.linear()
    assert decision(vllm, layer) == expected
    assert layer.weight.dtype == (FNUZ if gpu.arch == "gfx942" else FN)
    if gpu is not MI300X:  # vLLM's own quantiser kept the FP8 type that it was imported with
        assert_answers(layer)


def test_a_shape_that_vllm_has_tuned_for_this_gpu_stays_with_it(rocm):
    vllm = rocm(MI300X, NO_AITER)
    layer = vllm.linear(n=7168, k=256)
    assert "tuned for this GPU" in dict(vllm.entry(layer).passed_over)["triton"]
    assert decision(vllm, layer) == ("engine", "plain")


def test_what_is_left_to_the_engine_equals_stock(rocm):
    vllm, weights, x = rocm(plug_in=False), random_weight(256, 512), random_input(5, 512)
    layers = [vllm.linear(k=512, weights=weights), vllm.plug_in().linear(k=512, weights=weights)]
    assert "AiterFp8Block" in vllm.entry(layers[1]).notes[0]
    assert layers[0].weight.stride() == layers[1].weight.stride() == (768, 1)
    assert torch.equal(layers[0](x)[0], layers[1](x)[0])


def test_the_aiter_path_makes_no_more_launches_than_stock(rocm, tables):
    tune(tables)
    vllm, x = rocm(plug_in=False), random_input(5, 384)
    stock, ours = vllm.linear(), vllm.plug_in().linear()
    with launches() as before:
        stock(x)
    with launches() as after:
        ours(x)
    layout = "_bpreshuffle" if vllm.release == (0, 30) else ""  # it shuffles tuned shapes itself
    assert before == ["per_group_quant_hip", f"gemm_a8w8_blockscale{layout}"]
    assert after == ["per_group_quant_hip", "gemm_a8w8_blockscale_bpreshuffle"]


@pytest.mark.parametrize("env", [AITER, NO_AITER, AITER | {"ROCM_MOE_LINEAR": "aiter"}])
def test_mla_reads_kv_b_proj_as_it_was_loaded(env, rocm, tables):
    from_16_rows = torch.arange(16.0)[:, None].repeat(1, 128).to(FN), torch.ones(1, 1)
    tune(tables, shape=(16, 128), library="cktile")
    vllm = rocm(env=env)
    layer = vllm.linear("self_attn.kv_b_proj", 16, 128, from_16_rows)
    from vllm.model_executor.layers.quantization.utils.quant_utils import (
        get_and_maybe_dequant_weights,
    )

    assert torch.equal(layer.weight.float(), from_16_rows[0].float())
    assert layer(torch.ones(1, 128))[0].tolist() == [[128 * n for n in range(16)]]
    wide = vllm.linear("self_attn.kv_b_proj")
    assert (
        worst_row(get_and_maybe_dequant_weights(wide), oracles.dequantized(*wide.checkpoint, 128))
        < 1e-6
    )


@pytest.mark.parametrize("gpu", [MI355X, MI308X], ids=lambda gpu: gpu.arch)
def test_padded_rows_and_a_half_block_of_scales(gpu, rocm, tables):
    """vLLM pads rows when K is a multiple of 512, and N=2112 has 17 rows of scales."""
    tune(tables, gpu, (2112, 512))
    vllm = rocm(gpu)
    layer = vllm.linear("self_attn.fused_qkv_a_proj", 2112, 512)
    assert decision(vllm, layer) == ("aiter", "bpreshuffle")
    assert layer.weight.is_contiguous() and layer.aiter_bpreshuffled
    assert_answers(layer)


@pytest.mark.parametrize("gpu", [MI355X, MI308X], ids=lambda gpu: gpu.arch)
def test_e8m0_scales_become_fp32(gpu, rocm, tables):
    tune(tables, gpu)
    vllm = rocm(gpu)
    vllm.config.quant_config.is_scale_e8m0 = True
    layer = vllm.linear(
        weights=(random_weight(*SHAPE)[0], torch.randint(-9, -3, (2, 3)).float().exp2())
    )
    assert layer.weight_scale_inv.dtype == torch.float32
    assert_answers(layer)


def test_bias_leading_shapes_and_an_idle_rank(rocm, tables):
    tune(tables)
    vllm = rocm()
    layer = vllm.linear(bias=True)
    layer.bias.data.normal_()
    assert_answers(layer)
    assert layer(random_input(2, 3, 384))[0].shape == (2, 3, 256)
    vllm.aiter.calls.clear()
    assert layer(torch.empty(0, 384))[0].shape == (0, 256)
    assert vllm.aiter.calls == []


def test_token_counts_without_a_row_go_to_triton_and_the_report_says_so(rocm, tables):
    tune(tables, ms=[16], library="asm", split_k=8)
    vllm = rocm()
    layer = vllm.linear()
    gaps, atomics = vllm.entry(layer).notes
    assert "triton takes M=17-32" in gaps and "not bitwise repeatable at M=1-16" in atomics
    vllm.aiter.calls.clear()
    assert_answers(layer, m=17)
    assert vllm.aiter.calls == []


def test_no_second_copy_of_a_weight_stays(rocm, tables):
    tune(tables, shape=(1088, 512))
    vllm = rocm()
    layer = vllm.linear(n=1088, k=512)
    del layer.checkpoint
    gc.collect()
    large = [
        t.untyped_storage()
        for t in gc.get_objects()
        if type(t) in (torch.Tensor, type(layer.weight))
    ]
    sized = {
        s.data_ptr()
        for s in large
        if s.device.type == "cpu" and s.nbytes() in (1088 * 512, 1088 * 768)
    }
    assert sized == {layer.weight.data_ptr()}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"load_format": "sharded_state"}, "sharded_state"),
        (
            {"model": model_config("deepseek") | {"architectures": ["DeepseekV2ForCausalLM"]}},
            "not on the allow-list",
        ),
    ],
)
def test_weights_that_stay_plain(options, reason, rocm):
    vllm = rocm(env=NO_AITER, **options)
    layer = vllm.linear()
    assert decision(vllm, layer) == ("triton", "plain")
    assert reason in vllm.entry(layer).notes[0]
    assert_answers(layer)


@pytest.mark.parametrize(
    ("env", "options", "ours"),
    [
        ({}, {"linear_backend": "aiter"}, True),
        ({}, {"linear_backend": "triton"}, True),
        ({"VLLM_DISABLED_KERNELS": "RocmMoeLinearKernel"}, {}, False),
        ({"VLLM_BATCH_INVARIANT": "1"}, {}, False),
        ({"ROCM_MOE_LINEAR": "off"}, {}, False),
        ({"VLLM_ROCM_USE_AITER_LINEAR": "0"}, {}, True),
        ({"VLLM_ROCM_USE_AITER_MOE": "0"}, {}, True),
    ],
)
def test_switches(env, options, ours, rocm):
    assert is_ours(rocm(env=AITER | env, **options).linear()) == ours


def test_models_that_lay_out_their_own_weights_are_left_alone(rocm, monkeypatch):
    vllm = rocm()
    monkeypatch.setattr(type(vllm.config.model_config), "architecture", "DeepseekV4ForCausalLM")
    assert not is_ours(vllm.linear())


def test_other_block_sizes_are_left_alone(rocm):
    vllm = rocm(quantization=FP8 | {"weight_block_size": [64, 64]})
    from vllm.model_executor.layers.linear import ReplicatedLinear

    assert not is_ours(ReplicatedLinear(256, 256, quant_config=vllm.config.quant_config))
