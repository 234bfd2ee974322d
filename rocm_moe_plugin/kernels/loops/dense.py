"""The K loop for bf16 and fp16 weights, plain or in aiter's shuffle.

A *panel* is the rows whose 16-byte pieces alternate in memory: 16 if shuffled, or else 1. So one
formula addresses both layouts.
"""

import triton
import triton.language as tl

from ..fp8 import dot_16_bit
from ..operands import Matrix, Rows
from ..tiles import lanes_to_rows, load_indices


@triton.jit
def dense_indices(T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the rows and columns at which a step loads the weight.

    By lane, each loads the 16 bytes that it feeds the MFMA, which is the shuffled layout's order.
    """
    BY_LANE: tl.constexpr = T.SHUFFLED or (T.CDNA and T.BLOCK_M <= 16)
    return load_indices(T.BLOCK_N, 4 * T.BLOCK_K, T.BLOCK_K, BY_LANE)


@triton.jit
def dense_product(
    x: Rows,
    w_ptr: tl.tensor,  # one, or one for each row of `dense_indices`
    row_offsets: tl.tensor,  # from there to each row's first value
    panel: tl.tensor,  # None: every row is plain
    first: tl.tensor,
    last: tl.tensor,
    K: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Return the product of x's rows and a weight's, over steps `first` to `last`, in fp32."""
    BLOCK_M: tl.constexpr = x.offsets.shape[0]
    CACHING: tl.constexpr = ".cg" if T.CDNA and BLOCK_M <= 16 else ""  # non-temporal, for decode
    k, w_k = tl.arange(0, T.BLOCK_K)[None, :], dense_indices(T)[1]
    w_offsets = row_offsets + (w_k if panel is None else w_k // 8 * 8 * panel + w_k % 8)
    w_step = T.BLOCK_K if panel is None else T.BLOCK_K * panel

    acc = tl.zeros((T.BLOCK_N, BLOCK_M) if T.WEIGHT_LEFT else (BLOCK_M, T.BLOCK_N), tl.float32)
    for step in tl.range(first, last, num_stages=T.STAGES):
        left, live = K - step * T.BLOCK_K, x.live[:, None]
        w_ptrs = w_ptr + step * w_step + w_offsets
        if K % T.BLOCK_K:
            live &= k < left
            b = tl.load(w_ptrs, w_k < left, 0.0, cache_modifier=CACHING)
        else:
            b = tl.load(w_ptrs, cache_modifier=CACHING)
        a = tl.load(x.ptr + step * T.BLOCK_K + (x.offsets[:, None] + k), live, 0.0)
        if b.shape[0] != T.BLOCK_N:  # by lane
            b = lanes_to_rows(b, T.BLOCK_N, 8, 0)
        acc = dot_16_bit(b, a.T, acc) if T.WEIGHT_LEFT else dot_16_bit(a, b.T, acc)
    return acc.T if T.WEIGHT_LEFT else acc


@triton.jit
def dense_tile(
    x: Rows,
    w: Matrix,
    n0: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    K: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Return x @ W[n0 : n0 + columns].T over steps `first` to `last` of BLOCK_K, in fp32."""
    PANEL: tl.constexpr = 16 if T.SHUFFLED else 1
    # Past the edge, the last row again: no mask. It is negative in a tile wholly past the edge.
    n = n0 % PANEL + tl.minimum(dense_indices(T)[0], columns - 1)
    w_ptr = w.ptr + (n0 & -PANEL).to(tl.int64) * w.stride
    offsets = (n & -PANEL) * w.stride + (n & PANEL - 1) * 8
    return dense_product(x, w_ptr, offsets, PANEL if T.SHUFFLED else None, first, last, K, T)
