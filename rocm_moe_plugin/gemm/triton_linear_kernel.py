"""The FP8 block-scale GEMM, y = x @ W.T + bias, on plain or shuffled weights."""

import triton
import triton.language as tl

from ..triton_jit import jit_kernel
from .triton_decode_kernel import decode_tile
from .triton_fp8 import narrow
from .triton_operands_kernel import Rows
from .triton_tile_kernel import adds_up, blockscale_tile, scale_rows, sum_parts


@triton.jit
def _place_tile(
    tiles_m: tl.tensor, tiles_n: tl.tensor, GROUP_M: tl.constexpr, NUM_XCDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's (m, n) tile, ordered so that programs sharing an L2 share operands."""
    tile = tl.program_id(0)
    if GROUP_M == 1:
        return tile // tiles_n, tile % tiles_n
    else:
        if NUM_XCDS > 1:  # workgroups go to the XCDs round-robin; give each XCD consecutive tiles
            tiles, xcd = tiles_m * tiles_n, tile % NUM_XCDS
            tile = xcd * (tiles // NUM_XCDS) + tl.minimum(xcd, tiles % NUM_XCDS) + tile // NUM_XCDS
        first_m = tile // (GROUP_M * tiles_n) * GROUP_M
        height = tl.minimum(tiles_m - first_m, GROUP_M)
        tile %= GROUP_M * tiles_n
        return first_m + tile % height, tile // height


@triton.jit
def _finish(acc: tl.tensor, bias: tl.tensor, y_ptrs: tl.tensor, inside: tl.tensor) -> None:
    if bias is not None:
        acc += bias.to(tl.float32)
    tl.store(y_ptrs, narrow(acc, y_ptrs.dtype.element_ty), mask=inside)


@jit_kernel(do_not_specialize=["M", "x_scale_stride_m", "x_scale_stride_k"])
def blockscale_linear_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,  # None: x is not yet quantised, and each program does that itself
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # or None
    y_ptr: tl.tensor,
    partials_ptr: tl.tensor,  # fp32 [tiles, SPLITS, BLOCK_M, BLOCK_N], if SPLITS > 1
    arrivals_ptr: tl.tensor,  # int32 [tiles], zero before and after the launch; or None
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    x_stride: tl.tensor,
    x_scale_stride_m: tl.tensor,
    x_scale_stride_k: tl.tensor,
    w_stride: tl.tensor,
    SUMS: tl.constexpr,  # with no `arrivals_ptr`, a second launch only adds up the parts
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
    SHUFFLED: tl.constexpr,
    RAGGED_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    WEIGHT_LEFT: tl.constexpr,
    GROUP_M: tl.constexpr,
    NUM_XCDS: tl.constexpr,
    CDNA: tl.constexpr,
) -> None:
    tile_m, tile_n = _place_tile(tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N), GROUP_M, NUM_XCDS)
    rows_left, columns_left = M - tile_m * BLOCK_M, N - tile_n * BLOCK_N
    steps, split = tl.cdiv(K, BLOCK_K), tl.program_id(1)

    # Only the tile's corner needs 64 bits; offsets inside it stay 32-bit.
    m0, n0 = tile_m.to(tl.int64) * BLOCK_M, tile_n.to(tl.int64) * BLOCK_N
    row, column = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    x = Rows(
        x_ptr + m0 * x_stride, row * x_stride, row < rows_left,
        None if x_scale_ptr is None else x_scale_ptr + m0 * x_scale_stride_m,
        tl.minimum(scale_rows(BLOCK_M, WEIGHT_LEFT), rows_left - 1) * x_scale_stride_m,
        x_scale_stride_k,
    )  # fmt: skip
    w_ptr, w_scale_ptr = w_ptr + n0 * w_stride, w_scale_ptr + n0 // 128 * tl.cdiv(K, 128)
    first, last = split * steps // SPLITS, (split + 1) * steps // SPLITS
    if SUMS:
        acc = None
    elif BLOCK_K > 128:
        acc = decode_tile(
            x, w_ptr, w_scale_ptr, w_stride, columns_left, K, first, last,
            FP8, NATIVE, SHUFFLED, RAGGED_K, BLOCK_N, BLOCK_K, STAGES, WEIGHT_LEFT, CDNA,
        )  # fmt: skip
    else:
        acc = blockscale_tile(
            x, w_ptr, w_scale_ptr, w_stride, columns_left, K, first, last,
            FP8, NATIVE, SHUFFLED, RAGGED_K, BLOCK_N, STAGES, WEIGHT_LEFT, CDNA,
        )  # fmt: skip

    row, column = row[:, None], column[None, :]
    inside = (row < rows_left) & (column < columns_left)
    y_ptrs = y_ptr + m0 * N + n0 + (row * N + column)
    bias = None if bias_ptr is None else tl.load(bias_ptr + n0 + column, column < columns_left)
    if SPLITS == 1:
        _finish(acc, bias, y_ptrs, inside)
    else:
        TILE: tl.constexpr = BLOCK_M * BLOCK_N
        parts = partials_ptr + tl.program_id(0) * SPLITS * TILE + (row * BLOCK_N + column)
        if not SUMS:
            tl.store(parts + split * TILE, acc, mask=inside)
        if adds_up(arrivals_ptr, SPLITS, SUMS, CDNA):
            _finish(sum_parts(parts, inside, SPLITS), bias, y_ptrs, inside)
