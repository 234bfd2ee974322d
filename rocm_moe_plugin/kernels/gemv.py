"""FP8 products for one token, with no split-K and no atomics.

One token uses one of the matrix unit's 8 or 16 input rows. A GEMV kernel fills the others with
terms of the same sum, gives each term rows of the weight tile, and keeps the product's diagonal
blocks. So a workgroup has a whole tile of loads in flight, and yet finishes its outputs alone.

A row of the tile is a *segment*: part of one row of a weight. The linear's terms are chunks of K.
"""

import triton
import triton.language as tl

from .fp8 import quantize_rows, scale_value
from .mx_layout import scale_group_offsets
from .operands import Rows
from .tiles import deal_to_lanes, lanes_to_rows, load_indices, widen_operands


@triton.jit
def segment_indices(T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the tile's row and the index within it, for each value of a 128-wide block's load."""
    return load_indices(T.BLOCK_N, 256, 128, T.SHUFFLED or T.CDNA or T.MMA_WARPS > 0, T.MMA_WARPS)


@triton.jit
def segment_pointers(
    w_ptr: tl.tensor,  # one, or one for each row of the tile
    n: tl.tensor,  # for each row of the tile, its row of the weight
    k: tl.tensor,  # and where in that row it starts
    stride: tl.tensor,
    panel: tl.tensor,  # rows whose 16-byte pieces alternate in memory: 16 if shuffled, or else 1
    T: tl.constexpr,
) -> tl.tensor:
    """Return pointers to the segments' first 128 values, as `segment_indices` arranges them."""
    inner, index = n & (panel - 1), segment_indices(T)[1]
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
    T: tl.constexpr,
    first_group: tl.tensor = None,  # for shuffled MXFP8, whose `scale_ptrs` are to whole rows
) -> tl.tensor:
    """Return the product of x's rows and FP8 segments, as fp32 [BLOCK_M, BLOCK_N].

    A step issues the loads of all its 128-wide blocks at once.
    """
    BLOCKS: tl.constexpr = (LENGTH + 127) // 128
    DEPTH: tl.constexpr = 1 if BLOCKS * 128 % T.BLOCK_K else T.BLOCK_K // 128
    GROUPS: tl.constexpr = 128 // SIDE
    k, w_k = tl.arange(0, 128)[None, :], segment_indices(T)[1]
    acc = tl.zeros((T.BLOCK_N, x.offsets.shape[0]), tl.float32)
    for step in tl.range(BLOCKS // DEPTH, num_stages=T.STAGES):
        loaded = ()  # type: tuple
        for i in tl.static_range(DEPTH):
            block = step * DEPTH + i
            left, live = LENGTH - block * 128, x.live[:, None]
            if LENGTH % 128:
                live &= k < left
                tile = tl.load(w_ptrs + block * 128 * panel, w_k < left, 0.0)
            else:
                tile = tl.load(w_ptrs + block * 128 * panel, cache_modifier=".cg" if T.CDNA else "")
            q = tl.load(x.ptr + block * 128 + (x.offsets[:, None] + k), live, 0.0)
            x_scale, scales = 1.0, ()  # type: tl.tensor, tuple
            if x.scale_ptr is not None:
                x_scale = tl.load(x.scale_ptr + block * x.scale_stride + x.scale_offsets)
            for group in tl.static_range(GROUPS):
                index = tl.minimum(block * GROUPS + group, (LENGTH - 1) // SIDE)
                if first_group is None:
                    scales += (tl.load(scale_ptrs + index * scale_step),)
                else:
                    scales += (tl.load(scale_ptrs + scale_group_offsets(first_group + index)),)
            loaded += ((tile, q, x_scale, scales),)

        for i in tl.static_range(DEPTH):
            tile, q, x_scale, scales = loaded[i]
            if T.SHUFFLED or T.CDNA or T.MMA_WARPS:
                tile = lanes_to_rows(tile, T.BLOCK_N, 16, T.MMA_WARPS)
            if x.scale_ptr is None:
                q, x_scale = quantize_rows(q, T.FP8, T.NATIVE)
            for group in tl.static_range(GROUPS):
                a, b, scale = q, tile, scale_value(scales[group])
                if GROUPS > 1:
                    a = tl.where(k // SIDE == group, q.to(tl.uint8, bitcast=True), 0)
                    a = a.to(tl.uint8).to(q.dtype, bitcast=True)
                if T.MMA_WARPS:
                    a, b = deal_to_lanes(a, T.LANE, 16), deal_to_lanes(b, T.LANE, 16)
                if not T.NATIVE:
                    a, b = widen_operands(a, b, T.FP8, W_SKIPS_LDS=T.CDNA)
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
