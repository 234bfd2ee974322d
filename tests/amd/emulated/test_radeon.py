"""Every kernel as a Radeon's code, by the launch rules, against float64."""

import pytest
import torch

from rocm_moe_plugin import grouped_gemm, prepare_fp4_weight
from rocm_moe_plugin.gemm.linear.launch import gemv_launch
from rocm_moe_plugin.norm_quant.dispatch import run_norm_quant
from testing.emulated import RADEONS, emulated
from testing.formats import GELU_TANH, Layer, fp4_values
from testing.moe import Block
from testing.norms import assert_norm_quant, random_norm
from testing.training import assert_experts_train, leaves

from .test_blockscale_linear import assert_right

BF16, FP16 = torch.bfloat16, torch.float16


def on_radeons(*kernels):
    return lambda body: pytest.mark.slow(emulated(*kernels, archs=RADEONS)(body))


@emulated("gate_up", "down", "sum_picks", archs=["gfx1151"])
def test_awq_on_a_strix_halo(gpu):
    Layer("int4_g128_zero", 2, 384, 128, dtype=FP16, device="cpu").check(2)


@on_radeons("gate_up", "down", "sum_picks")
@pytest.mark.parametrize(
    ("kind", "hidden", "width", "tokens", "activation", "dtype"),
    [
        ("int4_g128_zero", 384, 128, 2, None, FP16),
        ("int4_g32", 256, 32, 70, GELU_TANH, BF16),
        ("16-bit", 128, 64, 100, None, BF16),
        ("plain", 384, 128, 2, None, BF16),
    ],
    ids=["AWQ decode", "INT4 prefill", "bf16 prefill", "FP8 decode"],
)
def test_experts(gpu, kind, hidden, width, tokens, activation, dtype):
    Layer(kind, 2, hidden, width, activation, dtype=dtype, device="cpu").check(tokens)


@on_radeons("gate_logits", "select_experts", "gate_up_gemv", "down_gemv", "prepare")
def test_the_block(gpu):
    block = Block("int4_g32_zero", experts=2, top_k=1, hidden=160, width=32, device="cpu")
    block.check(1)
    block.check(65)


@on_radeons("norm_gate")
def test_the_norm_before_the_block(gpu):
    Block("int4_g32", experts=3, top_k=1, hidden=128, width=32, device="cpu").check_behind_a_norm(1)


@on_radeons("quantize", "blockscale_linear", "linear_gemv")
def test_the_linear(gpu):
    assert_right(8, 80, 13 * 128, "plain", has_bias=True)
    assert_right(1, 16, 512, "plain", launch=gemv_launch(gpu.device, 16, 512, quantized=False))


@on_radeons("norm_quant")
def test_the_norm(gpu):
    operands = random_norm(2, 1536, True, BF16, "cpu")
    out = run_norm_quant("triton", *operands, torch.float8_e4m3fn, keep_normed=True)
    assert_norm_quant(out, *operands)


@on_radeons("grouped_gemm", "weight_grad", "combine", "combine_grad", "silu_gate", "silu_gate_grad")
def test_training(gpu):
    ids = torch.tensor([[0, 1], [1, -1], [2, 0]])
    assert_experts_train(leaves(3, 2, 48, 16, 2, BF16, "cpu"), ids, backend="triton")


@on_radeons("grouped_gemm_quantized")
@pytest.mark.parametrize(("kind", "group"), [("mxfp4", 32), ("nvfp4", 16)])
def test_fp4_is_decoded_exactly(gpu, kind, group):
    packed = torch.randint(256, (1, 64, 16), dtype=torch.uint8)
    scale = torch.randint(4, 127, (1, 64, 32 // group), dtype=torch.uint8)
    weight = prepare_fp4_weight(packed, scale, format=kind)
    y = grouped_gemm(torch.eye(32, dtype=BF16), weight, torch.tensor([32]), backend="triton")
    assert torch.equal(y.double().T, fp4_values(packed, scale, kind)[0])
