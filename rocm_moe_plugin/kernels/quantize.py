"""The activation quantiser: one scale for each 128 values of a row."""

import triton
import triton.language as tl

from .fp8 import quantize_rows
from .jit import jit_kernel


@triton.jit
def quantize_tile(
    tile: tl.tensor,
    x_ptr: tl.tensor,
    q_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    x_stride: tl.tensor,
    scale_stride_m: tl.tensor,
    scale_stride_k: tl.tensor,
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
    GATED: tl.constexpr,  # x is [M, 2K], and silu(x[:, :K]) * x[:, K:] is what is quantised
    BLOCK_M: tl.constexpr,
) -> None:
    blocks = tl.cdiv(K, 128)
    block = tile % blocks
    row = (tile // blocks).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    k = block * 128 + tl.arange(0, 128)[None, :]
    inside = (row[:, None] < M) & (k < K)

    source = x_ptr + row[:, None] * x_stride + k
    x = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    if GATED:
        x *= tl.sigmoid(x) * tl.load(source + K, mask=inside, other=0.0).to(tl.float32)
    q, scale = quantize_rows(x, FP8, NATIVE)
    tl.store(q_ptr + row[:, None] * K + k, q, mask=inside)
    scale_ptr += block.to(tl.int64) * scale_stride_k
    tl.store(scale_ptr + row * scale_stride_m, scale, mask=row < M)


@jit_kernel(do_not_specialize=["M", "scale_stride_m", "scale_stride_k"])
def quantize_kernel(
    x_ptr: tl.tensor,
    q_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    x_stride: tl.tensor,
    scale_stride_m: tl.tensor,
    scale_stride_k: tl.tensor,
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    quantize_tile(
        tl.program_id(0), x_ptr, q_ptr, scale_ptr, M, K, x_stride, scale_stride_m, scale_stride_k,
        FP8, NATIVE, GATED, BLOCK_M,
    )  # fmt: skip
