"""`norm_quant` as AMD code, against float64."""

import pytest
import torch

from rocm_moe_plugin.norm_quant.dispatch import run_norm_quant
from rocm_moe_plugin.norm_quant.launch import DECODE_TOKENS
from rocm_moe_plugin.runtime import device
from testing.emulated import emulated
from testing.norms import assert_norm_quant, random_norm


@emulated("norm_quant")
@pytest.mark.parametrize(
    ("m", "k", "has_residual", "dtype"),
    [
        (2, 7168, True, torch.bfloat16),
        (3, 1536, False, torch.bfloat16),
        (2, 3072, True, torch.float16),
        (DECODE_TOKENS + 1, 1152, True, torch.bfloat16),
    ],
    ids=["DeepSeek-V3", "its query", "MiniMax-M2 in fp16", "prefill"],
)
def test_norm_quant(gpu, m, k, has_residual, dtype):
    operands = random_norm(m, k, has_residual, dtype, "cpu")
    fp8 = getattr(torch, device.describe(operands[0].device).fp8)
    out = run_norm_quant("triton", *operands, fp8, column_major=True, keep_normed=True)
    assert_norm_quant(out, *operands)
    if m < DECODE_TOKENS:
        lean = run_norm_quant("triton", *operands, fp8)
        assert_norm_quant(lean._replace(normed=out.normed), *operands)
