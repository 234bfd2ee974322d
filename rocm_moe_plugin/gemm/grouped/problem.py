"""The grouped GEMM's backends and their guards. Needs no torch."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

from ...formats.spec import BLOCK, BLOCK_FP8, LAYOUTS, UNQUANTIZED, WeightFormat
from ...planning.selection import Backend, Backends, Host
from ..linear.problem import MAX_K

PRIMUS_TURBO_ARCHS = ("gfx942", "gfx950")
PRIMUS_TURBO_BLOCKSCALE = "primus_turbo.triton.grouped_gemm.grouped_gemm_fp8_kernel"
MAX_GROUPS = 1 << 14  # a program holds all their sizes in registers


@dataclass(frozen=True, kw_only=True)
class GroupedProblem:
    groups: int
    n: int
    k: int
    format: WeightFormat
    fp8: str | None = None
    dtype: str = "bfloat16"
    capped: bool = False  # by num_cu

    def __str__(self) -> str:
        return f"{self.groups} groups of {self.n}x{self.k}, {self.format}"


def checked_num_cu(num_cu: object) -> int | None:
    """Return the argument of that name as an int or None, or raise."""
    if num_cu is None:
        return None
    if isinstance(num_cu, bool) or not isinstance(num_cu, Integral):
        raise TypeError(f"num_cu must be None or an int; got {num_cu!r}")
    if int(num_cu) < 1:
        raise ValueError(f"num_cu must be at least 1; got {num_cu}")
    return int(num_cu)


def _primus_turbo_refusal(problem: GroupedProblem, layout: str, host: Host) -> str | None:
    device = host.device
    if device.arch not in PRIMUS_TURBO_ARCHS:
        return f"needs {' or '.join(PRIMUS_TURBO_ARCHS)}, not {device.arch}"
    if problem.format not in (UNQUANTIZED, BLOCK_FP8):
        return f"has no {'W4A16' if problem.format.is_packed else problem.format} kernel"
    if problem.groups == 1:
        return "ignores the size of a lone group"
    if problem.format == BLOCK_FP8:
        if problem.capped:
            return "its block-scale kernel ignores num_cu"
        if problem.fp8 != device.fp8:
            return f"needs {device.fp8} weights on {device.arch}, not {problem.fp8}"
        if problem.n % BLOCK or problem.k % BLOCK or problem.dtype == "float32":
            return f"needs 16-bit input, and N and K to be multiples of {BLOCK}"
        return host.missing(f"{PRIMUS_TURBO_BLOCKSCALE}.grouped_gemm_fp8_blockwise_triton_kernel")
    return host.missing("primus_turbo.pytorch.ops.grouped_gemm")


def _triton_refusal(problem: GroupedProblem, layout: str, host: Host) -> str | None:
    if problem.groups >= MAX_GROUPS:
        return f"takes fewer than {MAX_GROUPS} groups, not {problem.groups}"
    if max(problem.n, problem.k) >= MAX_K:
        return f"takes N and K below {MAX_K}"
    return host.triton_refusal()


BACKENDS: Backends[GroupedProblem] = Backends(
    __package__,
    "grouped_gemm",
    [
        Backend("primus_turbo", _primus_turbo_refusal),
        Backend("triton", _triton_refusal, LAYOUTS),
    ],
)
