"""FP8 products for one token, with no split-K and no atomics.

One token uses one of the matrix unit's 8 or 16 input rows. A GEMV kernel fills the others with
terms of the same sum, gives each term rows of the weight tile, and keeps the product's diagonal
blocks. So a workgroup has a whole tile of loads in flight, and yet finishes its outputs alone.

A row of the tile is a *segment*: part of one row of a weight. The linear's terms are chunks of K.
"""

import triton
import triton.language as tl

from ..triton_jit import jit_kernel
from .triton_fp8 import narrow, quantize_rows
from .triton_operands_kernel import Rows
from .triton_tile_kernel import _widen_operands, load_indices, unshuffled


@triton.jit
def segment_pointers(
    w_ptr: tl.tensor,  # one, or one for each row of the tile
    n: tl.tensor,  # for each row of the tile, its row of the weight
    k: tl.tensor,  # and where in that row it starts
    stride: tl.tensor,
    panel: tl.tensor,  # rows whose 16-byte pieces alternate in memory: 16 if shuffled, or else 1
    BLOCK_N: tl.constexpr,
    BY_LANE: tl.constexpr,
) -> tl.tensor:
    """Return pointers to the segments' first 128 values, as `load_indices` arranges them."""
    inner, index = n & (panel - 1), load_indices(BLOCK_N, 256, 128, BY_LANE)[1]
    # Rows first: one 64-bit offset for each value would take more than twice the registers.
    rows = w_ptr + ((n - inner).to(tl.int64) * stride + (inner * 16 + k * panel))
    return rows + (index // 16 * 16 * panel + index % 16)


@triton.jit
def fp8_segments(
    x: Rows,  # with the offset of a scale for each row of the weight tile
    w_ptrs: tl.tensor,
    panel: tl.tensor,
    scale_ptrs: tl.tensor,  # [BLOCK_N], of each segment's first scale
    scale_step: tl.tensor,
    LENGTH: tl.constexpr,
    SIDE: tl.constexpr,  # values to a scale, up to 128
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
    BY_LANE: tl.constexpr,
    STAGES: tl.constexpr,
    CDNA: tl.constexpr,
) -> tl.tensor:
    """Return the product of x's rows and FP8 segments, as fp32 [BLOCK_M, BLOCK_N]."""
    BLOCK_N: tl.constexpr = scale_ptrs.shape[0]
    k, w_k = tl.arange(0, 128)[None, :], load_indices(BLOCK_N, 256, 128, BY_LANE)[1]
    acc = tl.zeros((BLOCK_N, x.offsets.shape[0]), tl.float32)
    for step in tl.range((LENGTH + 127) // 128, num_stages=STAGES):
        left, live = LENGTH - step * 128, x.live[:, None]
        if LENGTH % 128:
            live &= k < left
            tile = tl.load(w_ptrs + step * 128 * panel, w_k < left, 0.0)
        else:
            tile = tl.load(w_ptrs + step * 128 * panel, cache_modifier=".cg" if CDNA else "")
        if BY_LANE:
            tile = unshuffled(tile)
        q = tl.load(x.ptr + step * 128 + (x.offsets[:, None] + k), live, 0.0)
        if x.scale_ptr is None:
            q, x_scale = quantize_rows(q, FP8, NATIVE)
        else:
            x_scale = tl.load(x.scale_ptr + step * x.scale_stride + x.scale_offsets)

        for group in tl.static_range(128 // SIDE):
            a, b = q, tile
            if SIDE < 128:
                a = tl.where(k // SIDE == group, q.to(tl.uint8, bitcast=True), 0)
                a = a.to(tl.uint8).to(q.dtype, bitcast=True)
            if not NATIVE:
                a, b = _widen_operands(a, b, FP8, W_SKIPS_LDS=CDNA)
            index = tl.minimum(step * (128 // SIDE) + group, (LENGTH - 1) // SIDE)
            scale = tl.load(scale_ptrs + index * scale_step)
            if x.scale_ptr is None:
                acc += tl.dot(b, a.T) * (scale[:, None] * x_scale[None, :])
            else:
                acc += tl.dot(b, a.T) * (scale * x_scale)[:, None]
    return acc.T


@triton.jit
def sum_terms(
    product: tl.tensor, term: tl.tensor, output: tl.tensor, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """Return the sums [OUTPUTS] to which each column j adds product[term[j], j] at output[j]."""
    own = tl.where(tl.arange(0, product.shape[0])[:, None] == term[None, :], product, 0.0)
    wanted = tl.arange(0, OUTPUTS)[:, None] == output[None, :]
    return tl.sum(tl.where(wanted, tl.sum(own, 0)[None, :], 0.0), 1)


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
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
    SHUFFLED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    CDNA: tl.constexpr,
) -> None:
    LENGTH: tl.constexpr = K // CHUNKS
    COLUMNS: tl.constexpr = BLOCK_N // CHUNKS
    PANEL: tl.constexpr = 16 if SHUFFLED else 1
    first, token = tl.program_id(0) * COLUMNS, tl.program_id(1).to(tl.int64)

    # Tile rows go by chunk, then by column. Spare ones, and those past the edge, repeat others.
    row = load_indices(BLOCK_N, 256, 128, SHUFFLED or CDNA)[0]
    n, k = tl.minimum(first + row % COLUMNS, N - 1), row // COLUMNS % CHUNKS * LENGTH
    w_ptrs = segment_pointers(w_ptr, n, k, w_stride, PANEL, BLOCK_N, SHUFFLED or CDNA)
    row, chunk = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M)
    n, block = tl.minimum(first + row % COLUMNS, N - 1), row // COLUMNS % CHUNKS * (LENGTH // 128)
    x = Rows(
        x_ptr + token * x_stride, chunk * LENGTH, chunk < CHUNKS,
        None if x_scale_ptr is None else x_scale_ptr + token * x_scale_stride_m,
        block * x_scale_stride_k, x_scale_stride_k,
    )  # fmt: skip
    product = fp8_segments(
        x, w_ptrs, PANEL, w_scale_ptr + (n // 128 * (K // 128) + block), 1,
        LENGTH, 128, FP8, NATIVE, SHUFFLED or CDNA, STAGES, CDNA,
    )  # fmt: skip

    term = tl.where(row < COLUMNS * CHUNKS, row // COLUMNS, -1)
    y = sum_terms(product, term, row % COLUMNS, BLOCK_COLUMNS)
    column = first + tl.arange(0, BLOCK_COLUMNS)
    inside = column < tl.minimum(first + COLUMNS, N)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + column, inside).to(tl.float32)
    tl.store(y_ptr + token * N + column, narrow(y, y_ptr.dtype.element_ty), inside)
