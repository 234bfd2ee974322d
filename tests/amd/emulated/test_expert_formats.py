"""The experts of every other format as AMD code, against float64."""

import pytest
import torch

from rocm_moe_plugin import Activation
from testing.emulated import emulated
from testing.formats import GELU, GELU_TANH, GPT_OSS, RELU2, Layer

slow = pytest.mark.slow


@emulated("gate_up", "down", "sum_picks")
@pytest.mark.parametrize(
    ("kind", "hidden", "width", "tokens", "activation", "dtype"),
    [
        ("int4_g32", 768, 64, 5, None, torch.bfloat16),
        ("mxfp4", 352, 96, 5, GPT_OSS, torch.bfloat16),
        ("fp8_channel_shuffled", 384, 192, 5, None, torch.bfloat16),
        ("fp8_channel_shuffled", 128, 160, 5, GPT_OSS, torch.bfloat16),  # a tile past the last row
        pytest.param("int4_g64_zero", 768, 64, 5, GELU_TANH, torch.float16, marks=slow),
        ("mxfp8", 384, 96, 5, RELU2, torch.bfloat16),
        ("16-bit_shuffled", 384, 96, 5, GELU, torch.bfloat16),
        pytest.param("int4_g32_zero", 384, 96, 40, RELU2, torch.bfloat16, marks=slow),
        pytest.param("mxfp8", 256, 128, 40, None, torch.bfloat16, marks=slow),
        pytest.param("16-bit_padded", 320, 72, 100, None, torch.float16, marks=slow),
        pytest.param("int4_g128", 384, 128, 40, Activation(limit=1), torch.bfloat16, marks=slow),
        pytest.param("int4_g64", 256, 64, 5, None, torch.float16, marks=slow),
        pytest.param("mxfp4", 384, 160, 40, GPT_OSS, torch.bfloat16, marks=slow),
        pytest.param("mxfp4", 512, 64, 5, Activation("situ", beta=2), torch.float16, marks=slow),
        pytest.param("nvfp4", 272, 48, 5, None, torch.bfloat16, marks=slow),
        pytest.param("fp8_channel", 384, 128, 40, GPT_OSS, torch.bfloat16, marks=slow),
        pytest.param("fp8_block64", 256, 192, 5, None, torch.bfloat16, marks=slow),
        pytest.param("fp8_block32", 256, 96, 5, None, torch.bfloat16, marks=slow),
        pytest.param("plain", 384, 192, 16, None, torch.bfloat16, marks=slow),
    ],
    ids=str,
)
def test_formats(gpu, kind, hidden, width, tokens, activation, dtype):
    Layer(kind, 2, hidden, width, activation, activation == GPT_OSS, dtype, "cpu").check(tokens)


@emulated("gate_up_gemv", "down_gemv")
@pytest.mark.parametrize(
    ("kind", "hidden", "width"),
    [
        ("int4_g32_zero", 384, 96),
        pytest.param("mxfp4", 352, 352, marks=slow),
        pytest.param("nvfp4", 1024, 32, marks=slow),
    ],
)
def test_a_few_tokens_in_one_deep_step(gpu, kind, hidden, width):
    Layer(kind, 2, hidden, width, device="cpu").check(2, top_k=1)
    assert all(build.metadata.num_stages == 1 for build in gpu.builds)


@emulated("gate_up", "down", archs=["gfx942"])
@pytest.mark.parametrize("hidden", [384, 224])
def test_mxfp8_with_its_groups_folded(gpu, hidden):
    Layer("mxfp8", 2, hidden, 96, device="cpu").check(3)
