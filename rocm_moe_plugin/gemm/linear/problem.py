"""A linear but for its tensors, and which backends can run it. Needs no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ...formats.spec import BLOCK, BLOCK_FP8, LAYOUTS, PLAIN, WeightFormat
from ...planning.selection import Backend, Backends, Host
from ...runtime.device import E4M3FN

MAX_K, MAX_N = 1 << 22, 1 << 23  # so that offsets within a tile fit 32 bits


def shuffle_refusal(n: int, k: int) -> str | None:
    """Return why an [n, k] weight cannot be shuffled, or None if it can."""
    if n % 16:
        return f"N={n} is not a multiple of 16"
    if k % BLOCK:
        return f"K={k} is not a multiple of {BLOCK}"
    return None


@dataclass(frozen=True, kw_only=True)
class LinearProblem:
    format: ClassVar[WeightFormat] = BLOCK_FP8

    n: int
    k: int
    fp8: str
    out_dtype: str = "bfloat16"
    max_tokens: int = 8192
    keep_plain: str | None = None  # why the weight must stay as it is, if it must
    copies_scales: bool = False  # its input's scales come from a kernel that cannot transpose them
    has_bias: bool = False

    @property
    def may_shuffle(self) -> bool:
        return not (self.keep_plain or shuffle_refusal(self.n, self.k))

    def __str__(self) -> str:
        return f"{self.n}x{self.k}"


def _aiter_refusal(problem: LinearProblem, layout: str, host: Host) -> str | None:
    device = host.device
    function = "gemm_a8w8_blockscale" + ("" if layout == PLAIN else "_bpreshuffle")
    if reason := host.aiter_refusal(function):
        return reason
    if device.arch == "gfx950" and (device.rocm or (0, 0)) < (7, 2):
        return "ROCm before 7.2 miscompiles its block-scale GEMMs for gfx950"
    if device.arch == "gfx950" and layout != PLAIN and (old := host.missing("aiter>=0.1.19")):
        return f"{old}: its shuffled CK kernels get a few rows wrong on gfx950"
    if problem.fp8 != device.fp8:
        return f"needs {device.fp8} weights on {device.arch}, not {problem.fp8}"
    return shuffle_refusal(problem.n, problem.k) or _output_refusal(problem)


def _triton_refusal(problem: LinearProblem, layout: str, host: Host) -> str | None:
    if problem.k >= MAX_K:
        return f"takes K below {MAX_K}, not {problem.k}"
    if problem.n >= MAX_N:
        return f"takes N below {MAX_N}, not {problem.n}"
    return host.triton_refusal()


def _sgl_kernel_refusal(problem: LinearProblem, layout: str, host: Host) -> str | None:
    if host.device.is_amd:
        return "its ROCm builds have no GEMM"
    if problem.fp8 != E4M3FN:
        return f"needs {E4M3FN} weights, not {problem.fp8}"
    if problem.n % BLOCK or problem.k % BLOCK:
        return f"needs N and K to be multiples of {BLOCK}"
    if host.device.is_nvidia and int(host.device.arch[3:]) < 90:
        return f"needs sm_90 or later, not {host.device.arch}"
    return _output_refusal(problem) or host.sgl_kernel_refusal("fp8_blockwise_scaled_mm")


def _output_refusal(problem: LinearProblem) -> str | None:
    return "writes bfloat16 or float16, not float32" if problem.out_dtype == "float32" else None


BACKENDS: Backends[LinearProblem] = Backends(
    __package__,
    "blockscale_linear",
    [
        Backend("aiter", _aiter_refusal, LAYOUTS, may_abort=True),
        Backend("triton", _triton_refusal, LAYOUTS),
        Backend("sgl_kernel", _sgl_kernel_refusal),
    ],
)
