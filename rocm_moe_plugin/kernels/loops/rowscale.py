"""The K loop for FP8 weights in which a tile's rows do not share a scale.

That is per-channel FP8, block FP8 on a finer grid than 128, and a tile that starts inside a scale
block. Activations have a scale for each 128 values, as in `blockscale_tile`.
"""

import triton
import triton.language as tl

from ..fp8 import quantize_rows
from ..operands import Matrix, Rows
from ..tiles import head, widen_operands


@triton.jit
def rowscale_tile(
    x: Rows,
    w: Matrix,
    n0: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    K: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Return x @ W[n0 : n0 + columns].T over 128-wide blocks `first` to `last`, in fp32."""
    BLOCK_M: tl.constexpr = x.offsets.shape[0]
    STEP: tl.constexpr = 128 if T.GROUP is None else T.GROUP
    STEPS: tl.constexpr = 128 // STEP  # to a block of x
    # Decode that widens nothing is bound by memory, so a turn reads whole 128-byte cache lines.
    UNROLL: tl.constexpr = STEPS if T.NATIVE and BLOCK_M <= 16 and K % 128 == 0 else 1
    tl.static_assert(x.scale_ptr is not None or STEP == 128)
    k, column = tl.arange(0, STEP)[None, :], tl.arange(0, T.BLOCK_N)
    live = column < columns
    row = tl.minimum(column, columns - 1)[:, None]  # past the edge, the last row again: no mask
    if T.SHUFFLED:
        n = n0 % 16 + row  # negative in a tile that lies wholly past the edge
        w_ptr = w.ptr + (n0 // 16).to(tl.int64) * 16 * w.stride
        w_offsets = (n & -16) * w.stride + (n & 15) * 16 + k // 16 * 256 + k % 16
    else:
        w_ptr, w_offsets = w.ptr + n0.to(tl.int64) * w.stride, row * w.stride + k
    scale_row = n0 + column if T.GROUP is None else (n0 + column) // T.GROUP
    w_scale_ptrs = w.scale_ptr + scale_row * w.scale_stride_n

    acc = tl.zeros((T.BLOCK_N, BLOCK_M) if T.WEIGHT_LEFT else (BLOCK_M, T.BLOCK_N), tl.float32)
    last = tl.minimum(last * STEPS, (K + STEP - 1) // STEP)
    for turn in tl.range(first * STEPS // UNROLL, last // UNROLL, num_stages=T.STAGES):
        for part in tl.static_range(UNROLL):
            step = turn * UNROLL + part
            inside = k < (K - step * STEP if K % STEP else STEP)
            w_ptrs = w_ptr + step * (16 * STEP if T.SHUFFLED else STEP) + w_offsets
            values = tl.load(w_ptrs, inside, 0.0) if K % STEP else tl.load(w_ptrs)
            q = tl.load(
                x.ptr + step * STEP + (x.offsets[:, None] + k), x.live[:, None] & inside, 0.0
            )
            if x.scale_ptr is None:
                q, scale = quantize_rows(q, T.FP8, T.NATIVE)
            else:
                scale = tl.load(x.scale_ptr + step // STEPS * x.scale_stride + x.scale_offsets)
                scale = head(scale, BLOCK_M)
            if not T.NATIVE:
                q, values = widen_operands(q, values, T.FP8, W_SKIPS_LDS=False)
            product = tl.dot(values, q.T) if T.WEIGHT_LEFT else tl.dot(q, values.T)
            if T.GROUP is not None:
                w_scale = tl.load(w_scale_ptrs + step * w.scale_stride_k, live, 0.0)
                product *= w_scale[:, None] if T.WEIGHT_LEFT else w_scale[None, :]
            acc += product * (scale[None, :] if T.WEIGHT_LEFT else scale[:, None])
    acc = acc.T if T.WEIGHT_LEFT else acc
    return acc * tl.load(w_scale_ptrs, live, 0.0)[None, :] if T.GROUP is None else acc
