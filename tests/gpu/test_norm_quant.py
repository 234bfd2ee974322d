"""`norm_quant` on a GPU: models' widths in both builds, and tensors past 2 GiB."""

import pytest
import torch

from rocm_moe_plugin.norm_quant.dispatch import Outputs, run_norm_quant
from rocm_moe_plugin.norm_quant.operator import NORM_QUANT
from rocm_moe_plugin.norm_quant.problem import NormQuantProblem
from rocm_moe_plugin.planning.selection import Plan
from rocm_moe_plugin.runtime import device
from testing.norms import assert_norm_quant, random_norm

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return device.describe(torch.device("cuda", 0))


@pytest.mark.parametrize(("k", "has_residual"), [(7168, True), (3072, True), (1536, False)])
def test_model_widths(gpu, k, has_residual):
    for m in (1, 13, 256, 257, 4099):
        operands = random_norm(m, k, has_residual)
        options = {"column_major": m % 2 == 1, "keep_normed": True}
        out = run_norm_quant("triton", *operands, getattr(torch, gpu.fp8), **options)
        assert_norm_quant(out, *operands)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_self_check_passes(gpu, dtype):
    problem = NormQuantProblem(hidden=7168, n=2112, fp8=gpu.fp8, dtype=dtype)
    check = NORM_QUANT.checks.self_check(problem, "plain", torch.device("cuda", 0))
    trials = NORM_QUANT.checks.trials(problem, Plan("triton"), gpu)
    assert [check.fault("triton", trial.tokens) for trial in trials] == [None, None]


def test_offsets_past_32_bits(gpu):
    x, residual, *rest = random_norm(8, 7168)
    repeats = (1 << 31) // x.numel() + 2
    operands = x.repeat(repeats, 1), residual.repeat(repeats, 1), *rest, getattr(torch, gpu.fp8)
    out = run_norm_quant("triton", *operands, column_major=True, keep_normed=True)
    assert_norm_quant(Outputs(*(each[-8:] for each in out)), x, residual, *rest)
