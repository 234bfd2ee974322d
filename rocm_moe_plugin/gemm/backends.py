"""The linear's backends and their guards. Needs no torch."""

from __future__ import annotations

from ..device import E4M3FN
from ..selection import Backend, Backends, Host
from .problem import BLOCK, LAYOUTS, PLAIN, LinearProblem, shuffle_refusal

MAX_K, MAX_N = 1 << 22, 1 << 23  # so that offsets within a tile fit 32 bits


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
