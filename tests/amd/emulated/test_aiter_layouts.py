"""MXFP4, MXFP8 and INT4 experts in aiter's layouts as gfx950 code, against float64."""

import pytest
import torch

from testing.emulated import emulated
from testing.formats import GPT_OSS, Layer
from testing.moe import Block

slow, GFX950 = pytest.mark.slow, ["gfx950"]


@emulated("gate_up", "down", archs=GFX950)
@pytest.mark.parametrize(
    ("kind", "hidden", "width", "tokens", "dtype"),
    [
        ("mxfp4_gate-up", 512, 128, 5, torch.bfloat16),
        pytest.param("mxfp4_shuffled", 384, 128, 40, torch.bfloat16, marks=slow),
        pytest.param("mxfp4_shuffled", 2176, 128, 5, torch.float16, marks=slow),  # half a step left
        pytest.param("int4_flydsl", 512, 128, 5, torch.bfloat16, marks=slow),
        pytest.param("mxfp8_gate-up", 384, 256, 5, torch.bfloat16, marks=slow),
    ],
    ids=str,
)
def test_tiles(gpu, kind, hidden, width, tokens, dtype):
    Layer(kind, 2, hidden, width, bias=True, dtype=dtype, device="cpu").check(tokens)


@slow
@emulated("gate_up_gemv", "down_gemv", archs=GFX950)
@pytest.mark.parametrize(
    ("kind", "hidden", "activation"),
    [
        ("mxfp4_gate-up", 384, None),
        ("mxfp4_shuffled", 256, GPT_OSS),
        ("mxfp8_gate-up", 384, None),
        ("int4_flydsl", 384, None),
    ],
    ids=str,
)
def test_one_token_of_a_block_with_a_shared_expert(gpu, kind, hidden, activation):
    Block(kind, kind, experts=2, top_k=1, hidden=hidden, activation=activation, device="cpu").check(
        1
    )
