"""Which of aiter's kernels may be called by name. The double aborts where aiter would."""

import pytest
import torch

from rocm_moe_plugin.aiter_tables.installed import AiterKernel, AiterTables
from rocm_moe_plugin.gemm.linear import aiter_kernels
from rocm_moe_plugin.gemm.linear.case import LinearCheck
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from testing.machines import MI300X

ASM = "_ZN5aiter42fp8gemm_bf16_blockscale_BpreShuffle_32x128E"


@pytest.mark.parametrize("steps", [1, 2, 5, 7, 12])
def test_every_kernel_that_is_offered_runs_and_is_right(pretend, tables, steps):
    pretend(MI300X)
    problem = LinearProblem(n=128, k=128 * steps, fp8=MI300X.fp8)
    offered = aiter_kernels.named_kernels(problem, 64, MI300X, AiterTables(None))
    assert len({kernel.name for kernel in offered}) == 6
    check = LinearCheck(problem, "bpreshuffle", torch.device("cpu"))
    assert [check.fault("aiter", 3, kernel) for kernel in offered] == [None] * len(offered)


@pytest.mark.parametrize(
    ("kernel", "fields"),
    [
        (AiterKernel("asm", ASM, 1), {"n": 192}),
        (AiterKernel("asm", ASM, 1), {"out_dtype": "float16"}),
        (AiterKernel("asm", ASM, 3), {}),
        (AiterKernel("asm", ASM, 0), {}),
        (AiterKernel("asm", "another", 1), {}),
        (AiterKernel("ck", "a8w8_blockscale_bpreshuffle_1x128x128_256x16x0x128_v1"), {}),
        (AiterKernel("opus", "3"), {}),
    ],
)
def test_a_tuning_file_cannot_name_a_kernel_that_would_abort(kernel, fields):
    sound = {"n": 128, "k": 512, "fp8": MI300X.fp8}
    assert aiter_kernels.fits(AiterKernel("asm", ASM, 2), LinearProblem(**sound))
    assert not aiter_kernels.fits(kernel, LinearProblem(**sound | fields))
