"""aiter's shuffled GEMMs that can be called by name, with no table row. Needs no torch."""

from __future__ import annotations

import re

from ...aiter_tables.installed import AiterKernel, AiterTables
from ...formats.spec import BLOCK, BPRESHUFFLE, blocks
from ...runtime.device import Device
from .problem import LinearProblem

_CK_NAME = re.compile(r"a8w8_blockscale_bpreshuffle_1x128x128_\d+x(\d+)x(\d+)x(\d+)_\w+")
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)


def _asm_name(rows: int) -> str:
    name = f"fp8gemm_bf16_blockscale_BpreShuffle_{rows}x{BLOCK}"
    return f"_ZN5aiter{len(name)}{name}E"


_ASM_ROWS = {_asm_name(rows): rows for rows in (32, 48, 64, 80, 96, 128)}  # gfx942 and gfx950


def tile(kernel: AiterKernel) -> tuple[int, ...] | None:
    """Return the M, N and K of a kernel's tile, or None if it cannot be called by name."""
    if kernel.library == "asm" and kernel.name in _ASM_ROWS:
        return _ASM_ROWS[kernel.name], BLOCK, BLOCK
    if kernel.library == "ck" and (named := _CK_NAME.fullmatch(kernel.name)):
        return tuple(map(int, named.groups()))
    return None


def fits(kernel: AiterKernel, problem: LinearProblem) -> bool:
    """Return whether aiter takes the kernel for this shape.

    Its asm launcher aborts if it does not.
    """
    if (
        (sizes := tile(kernel)) is None
        or 0 in sizes
        or problem.n % sizes[1]
        or problem.k % sizes[2]
    ):
        return False
    if kernel.library == "ck":
        return kernel.split_k == 0
    if problem.out_dtype != "bfloat16" or kernel.split_k not in _SPLITS:
        return False
    steps = blocks(problem.k)
    return -(-steps // -(-steps // kernel.split_k)) == kernel.split_k  # so that no split is empty


def named_kernels(
    problem: LinearProblem, m: int, device: Device, tables: AiterTables
) -> list[AiterKernel]:
    """Return the kernels that are worth timing at M rows.

    aiter is built with the CK kernels that its tables name, for whichever GPU and shape.
    """
    ck = sorted({k.name for k in tables.kernels(BPRESHUFFLE) if k.library == "ck"})
    kernels = [AiterKernel("ck", name) for name in ck]
    kernels += [AiterKernel("asm", name, splits) for name in _ASM_ROWS for splits in _SPLITS]

    def is_promising(kernel: AiterKernel) -> bool:
        rows, columns, _ = tile(kernel) or ()
        workgroups = -(-m // rows) * (problem.n // columns) * kernel.split_k
        fills_the_gpu_twice = kernel.split_k > 1 and workgroups > 2 * device.compute_units
        return min(m // 16, 64) <= rows <= max(2 * m, 32) and not fills_the_gpu_twice

    return [kernel for kernel in kernels if fits(kernel, problem) and is_promising(kernel)]
