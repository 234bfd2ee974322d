"""The FP8 K loop for a few tokens, whose speed is set by the bytes that it has in flight.

A step takes BLOCK_K / 128 scale blocks, and issues all of their loads before it multiplies any.

Where x is quantised here, tokens that do not fill the matrix unit's rows are *folded*: each gets
FOLD rows, which hold consecutive blocks of K. So one tile of x is quantised for FOLD tiles of the
weight. Each product keeps the rows of its own block, and a token's rows are added up last.
"""

import triton
import triton.language as tl

from ..fp8 import quantize_rows
from ..operands import Rows
from ..tiles import head, load_indices, unshuffled, weight_offsets, widen_operands


@triton.jit
def decode_tile(
    x: Rows,
    w_ptr: tl.tensor,  # the tile's first row
    w_scale_ptr: tl.tensor,  # that row's first scale; None: the caller applies one for each row
    w_stride: tl.tensor,
    columns: tl.tensor,
    K: tl.tensor,  # a multiple of 128
    first: tl.tensor,
    last: tl.tensor,
    RAGGED_K: tl.constexpr,  # BLOCK_K does not divide K
    T: tl.constexpr,
) -> tl.tensor:
    """Return x @ W.T over steps `first` to `last` of BLOCK_K, as fp32 [BLOCK_M, BLOCK_N]."""
    BLOCK_M: tl.constexpr = x.offsets.shape[0]
    DEPTH: tl.constexpr = T.BLOCK_K // 128
    FOLD: tl.constexpr = min(max(16 // BLOCK_M, 1), DEPTH) if x.scale_ptr is None else 1
    ROWS: tl.constexpr = FOLD * BLOCK_M
    fold, blocks = tl.arange(0, ROWS) // BLOCK_M, K // 128
    # x is loaded as [FOLD, BLOCK_M, 128]: before 3.8, Triton forgets alignment through a reshape.
    # x_fold is never a scalar: Triton 3.9's interpreter refuses a mask made by comparing scalars.
    x_fold = tl.arange(0, FOLD)[:, None, None] if FOLD > 1 else tl.zeros((1, 1), tl.int32)
    x_offsets = x_fold * 128 + (x.offsets[:, None] + tl.arange(0, 128)[None, :])
    if T.CDNA and not T.SHUFFLED:  # each lane loads what it would of a shuffled tile: no LDS
        n, k = load_indices(T.BLOCK_N, 256, 128, BY_LANE=True)
        w_offsets = tl.minimum(n, columns - 1) * w_stride + k
    else:
        w_offsets = weight_offsets(w_stride, columns, T.SHUFFLED, T.BLOCK_N)
    # The mask forces a vector load of the weight's scale; a scalar load would stall.
    scale_live = tl.broadcast_to(x.live[None, :], FOLD, BLOCK_M).reshape(ROWS)

    acc = tl.zeros((T.BLOCK_N, ROWS) if T.WEIGHT_LEFT else (ROWS, T.BLOCK_N), tl.float32)
    for step in tl.range(first, last, num_stages=T.STAGES):
        inputs, weights = (), ()  # type: tuple, tuple
        for i in tl.static_range(0, DEPTH, FOLD):  # x comes first, since it takes longer to use
            block = step * DEPTH + i
            live = x.live[:, None] & (block + x_fold < blocks) if RAGGED_K else x.live[:, None]
            tile = tl.load(x.ptr + block * 128 + x_offsets, live, 0.0)
            own = tl.minimum(block + fold, blocks - 1) if RAGGED_K else block + fold
            x_scale, w_scale = 1.0, 1.0
            if x.scale_ptr is not None:
                x_scale = tl.load(
                    x.scale_ptr + own * x.scale_stride + head(x.scale_offsets, BLOCK_M)
                )
            if w_scale_ptr is not None:
                w_scale = tl.load(w_scale_ptr + own, scale_live, 0.0)
            inputs += ((tile, x_scale, w_scale),)
        for i in tl.static_range(DEPTH):  # past the end of K, x is zero and any block will do
            block = tl.minimum(step * DEPTH + i, blocks - 1) if RAGGED_K else step * DEPTH + i
            w_ptrs = w_ptr + block * (2048 if T.SHUFFLED else 128) + w_offsets
            weights += (tl.load(w_ptrs, cache_modifier=".cg" if T.CDNA else ""),)

        for i in tl.static_range(DEPTH // FOLD):
            q, scale, w_scale = inputs[i]
            if x.scale_ptr is None:
                q, scale = quantize_rows(q.reshape(ROWS, 128), T.FP8, T.NATIVE)
            scale *= w_scale
            for j in tl.static_range(FOLD):
                a, w = q, weights[i * FOLD + j]
                w = unshuffled(w) if T.SHUFFLED or T.CDNA else w
                if not T.NATIVE:
                    a, w = widen_operands(a, w, T.FP8, W_SKIPS_LDS=T.CDNA)
                factor = tl.where(fold == j, scale, 0.0)
                if T.WEIGHT_LEFT:
                    acc += tl.dot(w, a.T) * factor[None, :]
                else:
                    acc += tl.dot(a, w.T) * factor[:, None]
    acc = acc.T if T.WEIGHT_LEFT else acc
    return tl.sum(acc.reshape(FOLD, BLOCK_M, T.BLOCK_N), 0) if FOLD > 1 else acc
