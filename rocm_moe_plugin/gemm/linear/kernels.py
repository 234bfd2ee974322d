"""The FP8 block-scale GEMM, y = x @ W.T + bias, on plain or shuffled weights."""

import triton
import triton.language as tl

from ...kernels.fp8 import narrow
from ...kernels.gemv import fp8_segments, segment_indices, segment_pointers, sum_terms
from ...kernels.jit import jit_kernel
from ...kernels.loops.blockscale import blockscale_tile
from ...kernels.loops.decode import decode_tile
from ...kernels.operands import Rows
from ...kernels.sync import is_last_split, sum_parts
from ...kernels.tiles import scale_rows


@triton.jit
def _place_tile(
    tiles_m: tl.tensor, tiles_n: tl.tensor, GROUP_M: tl.constexpr, NUM_XCDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's tile, ordered so that programs sharing an L2 share operands."""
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
    RAGGED_K: tl.constexpr,
    SPLITS: tl.constexpr,
    GROUP_M: tl.constexpr,
    NUM_XCDS: tl.constexpr,
    T: tl.constexpr,
) -> None:
    tile_m, tile_n = _place_tile(tl.cdiv(M, T.BLOCK_M), tl.cdiv(N, T.BLOCK_N), GROUP_M, NUM_XCDS)
    rows_left, columns_left = M - tile_m * T.BLOCK_M, N - tile_n * T.BLOCK_N
    steps, split = tl.cdiv(K, T.BLOCK_K), tl.program_id(1)

    # Only the tile's corner needs 64 bits; offsets inside it stay 32-bit.
    m0, n0 = tile_m.to(tl.int64) * T.BLOCK_M, tile_n.to(tl.int64) * T.BLOCK_N
    row, column = tl.arange(0, T.BLOCK_M), tl.arange(0, T.BLOCK_N)
    x = Rows(
        x_ptr + m0 * x_stride, row * x_stride, row < rows_left,
        None if x_scale_ptr is None else x_scale_ptr + m0 * x_scale_stride_m,
        tl.minimum(scale_rows(T.BLOCK_M, T.WEIGHT_LEFT), rows_left - 1) * x_scale_stride_m,
        x_scale_stride_k,
    )  # fmt: skip
    w_ptr, w_scale_ptr = w_ptr + n0 * w_stride, w_scale_ptr + n0 // 128 * tl.cdiv(K, 128)
    first, last = split * steps // SPLITS, (split + 1) * steps // SPLITS
    if SUMS:
        acc = None
    elif T.BLOCK_K > 128:
        acc = decode_tile(
            x, w_ptr, w_scale_ptr, w_stride, columns_left, K, first, last, RAGGED_K, T
        )
    else:
        acc = blockscale_tile(
            x, w_ptr, w_scale_ptr, w_stride, columns_left, K, first, last, RAGGED_K, T
        )

    row, column = row[:, None], column[None, :]
    inside = (row < rows_left) & (column < columns_left)
    y_ptrs = y_ptr + m0 * N + n0 + (row * N + column)
    bias = None if bias_ptr is None else tl.load(bias_ptr + n0 + column, column < columns_left)
    if SPLITS == 1:
        _finish(acc, bias, y_ptrs, inside)
    else:
        TILE: tl.constexpr = T.BLOCK_M * T.BLOCK_N
        parts = partials_ptr + tl.program_id(0) * SPLITS * TILE + (row * T.BLOCK_N + column)
        if not SUMS:
            tl.store(parts + split * TILE, acc, mask=inside)
        if is_last_split(arrivals_ptr, SPLITS, SUMS, T.CDNA):
            _finish(sum_parts(parts, inside, SPLITS), bias, y_ptrs, inside)


@jit_kernel(do_not_specialize=["x_scale_stride_m", "x_scale_stride_k"])
def linear_gemv_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,  # None: x is not yet quantised, and each program does that itself
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # or None
    y_ptr: tl.tensor,
    N: tl.tensor,
    x_stride: tl.tensor,
    x_scale_stride_m: tl.tensor,
    x_scale_stride_k: tl.tensor,
    w_stride: tl.tensor,
    K: tl.constexpr,
    CHUNKS: tl.constexpr,  # of whole scale blocks
    BLOCK_COLUMNS: tl.constexpr,
    T: tl.constexpr,
) -> None:
    LENGTH: tl.constexpr = K // CHUNKS
    COLUMNS: tl.constexpr = T.BLOCK_N // CHUNKS
    PANEL: tl.constexpr = 16 if T.SHUFFLED else 1
    first, token = tl.program_id(0) * COLUMNS, tl.program_id(1).to(tl.int64)

    # Tile rows go by chunk, then by column. Spare ones, and those past the edge, repeat others.
    row = segment_indices(T)[0]
    n, k = tl.minimum(first + row % COLUMNS, N - 1), row // COLUMNS % CHUNKS * LENGTH
    w_ptrs = segment_pointers(w_ptr, n, k, w_stride, PANEL, T)
    row, chunk = tl.arange(0, T.BLOCK_N), tl.arange(0, T.BLOCK_M)
    n, block = tl.minimum(first + row % COLUMNS, N - 1), row // COLUMNS % CHUNKS * (LENGTH // 128)
    x = Rows(
        x_ptr + token * x_stride, chunk * LENGTH, chunk < CHUNKS,
        None if x_scale_ptr is None else x_scale_ptr + token * x_scale_stride_m,
        block * x_scale_stride_k, x_scale_stride_k,
    )  # fmt: skip
    scale_ptrs = w_scale_ptr + (n // 128 * (K // 128) + block)
    product = fp8_segments(x, w_ptrs, PANEL, scale_ptrs, 1, LENGTH, 128, T)

    term = tl.where(row < COLUMNS * CHUNKS, row // COLUMNS, -1)
    y = sum_terms(product, term, row % COLUMNS, BLOCK_COLUMNS)
    column = first + tl.arange(0, BLOCK_COLUMNS)
    inside = column < tl.minimum(first + COLUMNS, N)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + column, inside).to(tl.float32)
    tl.store(y_ptr + token * N + column, narrow(y, y_ptr.dtype.element_ty), inside)
