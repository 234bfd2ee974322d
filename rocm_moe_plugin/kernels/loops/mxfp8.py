"""The K loop for MXFP8: FP8 weights with an e8m0 scale for each 32 values of a row.

A step is one of the activations' 128-wide scale blocks. gfx950's matrix unit applies the weight's
four scales itself. Any other GPU multiplies the four groups one by one, and scales each in fp32.
"""

import triton
import triton.language as tl

from ..fp8 import scale_value
from ..mx_layout import row_offsets, scale_group_offsets, scale_row_offsets, stored_rows
from ..operands import Matrix, Rows
from ..tiles import head, load_indices, unshuffled, widen_operands


@triton.jit
def _load_operands(
    x: Rows,
    w_ptr: tl.tensor,
    w_offsets: tl.tensor,
    start: tl.tensor,
    LENGTH: tl.constexpr,
    K: tl.constexpr,
    T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return LENGTH values of each row of x and of the weight, from `start`. Past K they are 0."""
    k = tl.arange(0, LENGTH)[None, :]
    inside = k < (K - start if K % 128 else LENGTH)
    q = tl.load(x.ptr + start + (x.offsets[:, None] + k), x.live[:, None] & inside, 0.0)
    if T.SHUFFLED:  # K is whole blocks. A whole one is loaded by lane, and so bypasses LDS
        w_k = load_indices(T.BLOCK_N, 2 * LENGTH, LENGTH, LENGTH == 128)[1]
        w_ptrs = w_ptr + start * 16 + (w_offsets + (w_k // 16 * 256 + w_k % 16))
        values = tl.load(w_ptrs, cache_modifier=".cg" if T.CDNA and T.BLOCK_M <= 16 else "")
        return q, unshuffled(values) if LENGTH == 128 else values
    else:
        w_ptrs = w_ptr + start + (w_offsets + k)
        return q, tl.load(w_ptrs, inside, 0.0) if K % 128 else tl.load(w_ptrs)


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
    row = tl.minimum(tl.arange(0, T.BLOCK_N), columns - 1)[:, None]  # past the edge, the last again
    if T.SHUFFLED:
        value_row = load_indices(T.BLOCK_N, 256, 128, T.DECODE == "scaled")[0]
        value_row = stored_rows(n0 + tl.minimum(value_row, columns - 1), T)
        w_ptr, w_offsets, scale_ptr = w.ptr, row_offsets(value_row, K, 16), w.scale_ptr
        group = tl.arange(0, 4)[None, :]
        scale_offsets = scale_row_offsets(stored_rows(n0 + row, T), K) + scale_group_offsets(group)
    else:
        w_ptr, w_offsets = w.ptr + n0.to(tl.int64) * w.stride, row * w.stride
        group = tl.arange(0, 4)[None, :]
        scale_ptr = w.scale_ptr + n0 * w.scale_stride_n
        scale_offsets = row * w.scale_stride_n + group * w.scale_stride_k

    acc = tl.zeros((T.BLOCK_N, BLOCK_M) if T.WEIGHT_LEFT else (BLOCK_M, T.BLOCK_N), tl.float32)
    for block in tl.range(first, last, num_stages=T.STAGES):
        to_block = scale_group_offsets(block * 4) if T.SHUFFLED else block * 4 * w.scale_stride_k
        ptrs = scale_ptr + to_block + scale_offsets
        scales = tl.load(ptrs, group < K // 32 - block * 4, 127) if K % 128 else tl.load(ptrs)
        x_scale = head(tl.load(x.scale_ptr + block * x.scale_stride + x.scale_offsets), BLOCK_M)
        if T.DECODE == "scaled":
            q, values = _load_operands(x, w_ptr, w_offsets, block * 128, 128, K, T)
            if T.WEIGHT_LEFT:
                product = tl.dot_scaled(values, scales, "e4m3", q.T, None, "e4m3")
            else:
                product = tl.dot_scaled(q, None, "e4m3", values.T, scales, "e4m3")
        else:
            even, odd = scales.reshape(T.BLOCK_N, 2, 2).split()
            product, by_parity = tl.zeros_like(acc), (even.split(), odd.split())
            for part in tl.static_range(4):
                q, values = _load_operands(x, w_ptr, w_offsets, block * 128 + part * 32, 32, K, T)
                if not T.NATIVE:
                    q, values = widen_operands(q, values, T.FP8, W_SKIPS_LDS=False)
                scale = scale_value(by_parity[part % 2][part // 2])
                if T.WEIGHT_LEFT:
                    product += tl.dot(values, q.T) * scale[:, None]
                else:
                    product += tl.dot(q, values.T) * scale[None, :]
        acc += product * (x_scale[None, :] if T.WEIGHT_LEFT else x_scale[:, None])
    return acc.T if T.WEIGHT_LEFT else acc
