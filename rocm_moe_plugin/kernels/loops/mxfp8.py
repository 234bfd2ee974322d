"""The K loop for MXFP8: FP8 weights with an e8m0 scale for each 32 values of a row.

A step is one of the activations' 128-wide scale blocks. gfx950's matrix unit applies the weight's
four scales itself. Any other GPU multiplies the four groups one by one, and scales each in fp32.

In a tile of 8 tokens, the groups are *folded* instead: each token gets four rows of the matrix
unit, which are zero outside one group each. One product then keeps the groups apart.
"""

import triton
import triton.language as tl

from ..fp8 import scale_value
from ..mx_layout import row_offsets, scale_group_offsets, scale_row_offsets, stored_rows
from ..operands import Matrix, Rows
from ..tiles import head, load_indices, unshuffled, widen_operands


@triton.jit
def _load_inputs(
    x: Rows, start: tl.tensor, LENGTH: tl.constexpr, FOLD: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """Return LENGTH values of each row of x from `start`, FOLD times. Past K they are 0."""
    ROWS: tl.constexpr = FOLD * x.offsets.shape[0]
    k, offsets, live = tl.arange(0, LENGTH)[None, :], x.offsets, x.live
    inside = k < (K - start if K % 128 else LENGTH)
    if FOLD > 1:  # before 3.8, Triton forgets alignment through a reshape
        offsets = tl.broadcast_to(offsets[None, :], FOLD, ROWS // FOLD).reshape(ROWS)
        offsets = tl.multiple_of(offsets, 32)
        live = tl.broadcast_to(live[None, :], FOLD, ROWS // FOLD).reshape(ROWS)
        inside &= k // 32 == tl.arange(0, ROWS)[:, None] // (ROWS // FOLD)
    return tl.load(x.ptr + start + (offsets[:, None] + k), live[:, None] & inside, 0.0)


@triton.jit
def _load_values(
    w_ptr: tl.tensor,
    w_offsets: tl.tensor,
    start: tl.tensor,
    LENGTH: tl.constexpr,
    BY_LANE: tl.constexpr,
    K: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Return LENGTH values of each row of the weight from `start`. Past K they are 0."""
    CACHING: tl.constexpr = ".cg" if T.CDNA and T.BLOCK_M <= 16 and BY_LANE else ""
    k = load_indices(T.BLOCK_N, 2 * LENGTH, LENGTH, BY_LANE)[1]
    if T.SHUFFLED:  # K is whole blocks
        ptrs = w_ptr + start * 16 + (w_offsets + (k // 16 * 256 + k % 16))
    else:
        ptrs = w_ptr + start + (w_offsets + k)
    if K % 128:
        values = tl.load(ptrs, k < K - start, 0.0, cache_modifier=CACHING)
    else:
        values = tl.load(ptrs, cache_modifier=CACHING)
    return unshuffled(values) if BY_LANE else values


@triton.jit
def mxfp8_tile(
    x: Rows,  # quantised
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
    SCALED: tl.constexpr = T.DECODE == "scaled"
    FOLD: tl.constexpr = 4 if BLOCK_M == 8 and T.WEIGHT_LEFT and T.NATIVE and not SCALED else 1
    BY_LANE: tl.constexpr = (SCALED and T.SHUFFLED) or (FOLD > 1 and (T.CDNA or T.SHUFFLED))
    row = tl.minimum(tl.arange(0, T.BLOCK_N), columns - 1)[:, None]  # past the edge, the last again
    value_row = tl.minimum(load_indices(T.BLOCK_N, 256, 128, BY_LANE)[0], columns - 1)
    group = tl.arange(0, 4)[None, :]
    if T.SHUFFLED:
        w_ptr, w_offsets = w.ptr, row_offsets(stored_rows(n0 + value_row, T), K, 16)
        scale_ptr = w.scale_ptr
        scale_offsets = scale_row_offsets(stored_rows(n0 + row, T), K) + scale_group_offsets(group)
    else:
        w_ptr, w_offsets = w.ptr + n0.to(tl.int64) * w.stride, value_row * w.stride
        scale_ptr = w.scale_ptr + n0 * w.scale_stride_n
        scale_offsets = row * w.scale_stride_n + group * w.scale_stride_k

    ROWS: tl.constexpr = FOLD * BLOCK_M
    acc = tl.zeros((T.BLOCK_N, ROWS) if T.WEIGHT_LEFT else (ROWS, T.BLOCK_N), tl.float32)
    for block in tl.range(first, last, num_stages=T.STAGES):
        to_block = scale_group_offsets(block * 4) if T.SHUFFLED else block * 4 * w.scale_stride_k
        ptrs = scale_ptr + to_block + scale_offsets
        scales = tl.load(ptrs, group < K // 32 - block * 4, 127) if K % 128 else tl.load(ptrs)
        x_scale = head(tl.load(x.scale_ptr + block * x.scale_stride + x.scale_offsets), BLOCK_M)
        factor = x_scale[None, :] if T.WEIGHT_LEFT else x_scale[:, None]
        if SCALED or FOLD > 1:
            q = _load_inputs(x, block * 128, 128, FOLD, K)
            values = _load_values(w_ptr, w_offsets, block * 128, 128, BY_LANE, K, T)
            if FOLD > 1:
                product = tl.dot(values, q.T)
                factor = scale_value(scales)[:, :, None] * x_scale[None, None, :]
                factor = factor.reshape(T.BLOCK_N, ROWS)
            elif T.WEIGHT_LEFT:
                product = tl.dot_scaled(values, scales, "e4m3", q.T, None, "e4m3")
            else:
                product = tl.dot_scaled(q, None, "e4m3", values.T, scales, "e4m3")
        else:
            even, odd = scales.reshape(T.BLOCK_N, 2, 2).split()
            product, by_parity = tl.zeros_like(acc), (even.split(), odd.split())
            for part in tl.static_range(4):
                q = _load_inputs(x, block * 128 + part * 32, 32, 1, K)
                values = _load_values(w_ptr, w_offsets, block * 128 + part * 32, 32, False, K, T)
                if not T.NATIVE:
                    q, values = widen_operands(q, values, T.FP8, W_SKIPS_LDS=False)
                scale = scale_value(by_parity[part % 2][part // 2])
                if T.WEIGHT_LEFT:
                    product += tl.dot(values, q.T) * scale[:, None]
                else:
                    product += tl.dot(q, values.T) * scale[None, :]
        acc += product * factor
    if FOLD > 1:
        acc = tl.sum(acc.reshape(T.BLOCK_N, FOLD, BLOCK_M), 1)
    return acc.T if T.WEIGHT_LEFT else acc
