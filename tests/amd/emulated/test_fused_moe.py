"""The MoE block as AMD code, against float64."""

from dataclasses import replace

import pytest
import torch

from testing.emulated import emulated
from testing.formats import GELU, GPT_OSS, RELU2
from testing.moe import Block, EngineBlock

DECODE = "gate_logits", "gate_up_gemv", "down_gemv"


@emulated(*DECODE)
@pytest.mark.parametrize(
    ("kind", "shared", "hidden", "width"),
    [("plain", "plain", 384, 128), ("bpreshuffle", "plain", 256, 256)],
)
def test_one_token_in_block_fp8(gpu, kind, shared, hidden, width):
    Block(kind, shared, experts=3, hidden=hidden, width=width, device="cpu").check(1)


@emulated(*DECODE)
@pytest.mark.parametrize("kind", ["mxfp4", "int4_g32", "fp8_channel"])
def test_one_token_in_other_formats_with_ragged_edges(gpu, kind):
    options = {"activation": GPT_OSS, "bias": True, "device": "cpu"}
    Block(kind, kind, experts=2, top_k=1, hidden=160, width=32, **options).check(1)


@emulated(*DECODE)
@pytest.mark.parametrize(
    ("kind", "shared", "activation"),
    [
        ("int4_g32_zero", "int4_g32_zero", RELU2),
        pytest.param("mxfp8", "mxfp8", GELU, marks=pytest.mark.slow),
        pytest.param("fp8_tensor", "fp8_tensor", RELU2, marks=pytest.mark.slow),
        pytest.param("16-bit_shuffled", "16-bit", GELU, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_one_token_with_other_activations(gpu, kind, shared, activation):
    options = {"activation": activation, "device": "cpu"}
    Block(kind, shared, experts=2, top_k=1, hidden=160, width=32, **options).check(1)


@pytest.mark.slow
@emulated(*DECODE, "select_experts", "gate_up", "down")
def test_gate_and_up_with_a_global_scale_each(gpu):
    block = Block("nvfp4", "nvfp4", experts=2, top_k=1, hidden=160, width=48, device="cpu")
    for layer in block.routed, block.shared:
        both = layer.w13.global_scale[:, None] * torch.tensor([1, 3])
        layer.w13 = replace(layer.w13, global_scale=both)
        layer._w13[:, 48:] *= 3
    block.check(1)
    block.check(17)


@emulated("gate_logits", "select_experts", "prepare", "gate_up", "down", "sum_picks")
def test_a_batch_with_a_shuffled_shared_expert_and_an_fp32_gate(gpu):
    options = {"expert_map": torch.tensor([1, -1, 0]), "gate_dtype": torch.float32, "device": "cpu"}
    Block("plain", "bpreshuffle", experts=2, hidden=384, **options).check(17)


@emulated(*DECODE)
@pytest.mark.parametrize("tokens", [1, pytest.param(5, marks=pytest.mark.slow)])
def test_a_biased_gate_on_its_own_input_with_scaled_and_gated_experts(gpu, tokens):
    EngineBlock("plain", "plain", experts=3, top_k=1, hidden=640, device="cpu").check(tokens)


@emulated(*DECODE[1:])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_two_tokens_on_an_engines_logits(gpu, dtype):
    block = Block("mxfp4", experts=3, top_k=1, hidden=160, width=32, device="cpu")
    block.check_on_logits(2, dtype=dtype)


@emulated("norm_gate", *DECODE)
@pytest.mark.parametrize("kind", ["plain", pytest.param("int4_g32", marks=pytest.mark.slow)])
def test_the_norm_in_the_gates_launch(gpu, kind):
    block = Block(kind, kind, experts=3, top_k=1, hidden=384, device="cpu")
    block.check_behind_a_norm(1, gate_bias=block.gate[:, 0] * 16, shared_gate=block.gate[:1])
