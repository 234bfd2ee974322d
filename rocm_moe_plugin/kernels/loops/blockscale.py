"""The K loop for block FP8, as the linear, the grouped GEMM and the experts run it.

A step is one 128-wide scale block: an FP8 product, scaled and added in fp32. A tile of W never
spans two scale rows, so its scale is a scalar.
"""

import triton
import triton.language as tl

from ..fp8 import quantize_rows
from ..operands import Rows
from ..tiles import head, unshuffled, weight_offsets, widen_operands


@triton.jit
def blockscale_tile(
    x: Rows,  # if it is not yet quantised, that is done here
    w_ptr: tl.tensor,  # the tile's first row, and that row's first scale
    w_scale_ptr: tl.tensor,
    w_stride: tl.tensor,
    columns_left: tl.tensor,
    K: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    RAGGED_K: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Return x @ W.T over scale blocks `first` to `last`, as fp32 [BLOCK_M, BLOCK_N]."""
    BLOCK_M: tl.constexpr = x.offsets.shape[0]
    k = tl.arange(0, 128)[None, :]
    x_offsets = x.offsets[:, None] + k
    w_offsets = weight_offsets(w_stride, columns_left, T.SHUFFLED, T.BLOCK_N)

    acc = tl.zeros((T.BLOCK_N, BLOCK_M) if T.WEIGHT_LEFT else (BLOCK_M, T.BLOCK_N), tl.float32)
    for block in tl.range(first, last, num_stages=T.STAGES):  # this prefetches the scales as well
        x_mask = x.live[:, None]
        if T.SHUFFLED:
            w = unshuffled(tl.load(w_ptr + block * 2048 + w_offsets))
        elif RAGGED_K:
            x_mask &= k < K - block * 128
            w = tl.load(w_ptr + block * 128 + w_offsets, mask=k < K - block * 128, other=0.0)
        else:
            w = tl.load(w_ptr + block * 128 + w_offsets)
        q = tl.load(x.ptr + block * 128 + x_offsets, mask=x_mask, other=0.0)

        if x.scale_ptr is None:
            q, scale = quantize_rows(q, T.FP8, T.NATIVE)
        else:
            scale = tl.load(x.scale_ptr + block * x.scale_stride + x.scale_offsets)
            scale = head(scale, BLOCK_M)
        scale *= tl.load(w_scale_ptr + block)
        if not T.NATIVE:
            q, w = widen_operands(q, w, T.FP8, W_SKIPS_LDS=T.CDNA and T.SHUFFLED and BLOCK_M <= 32)
        if T.WEIGHT_LEFT:
            acc += tl.dot(w, q.T) * scale[None, :]
        else:
            acc += tl.dot(q, w.T) * scale[:, None]
    return acc.T if T.WEIGHT_LEFT else acc
