"""The K loop for MXFP4 in aiter's layouts, with 16-bit activations.

A lane's 16-byte load is one scale group of one row, and a wave's is 1 KiB of consecutive memory.
The lane decodes it in the registers that feed the matrix unit, so no weight passes through LDS.
"""

import triton
import triton.language as tl

from ..fp4_convert import convert_word
from ..mx_layout import row_offsets, scale_group_offsets, scale_row_offsets, stored_rows
from ..operands import Matrix, Rows
from ..tiles import deal_to_lanes, load_indices
from .four_bit import add_product, as_words, decode_fp4


@triton.jit
def shuffled_mxfp4_product(
    x: Rows,
    w_ptr: tl.tensor,  # a matrix's first word: one, or one for each lane of `load_indices`
    scale_ptr: tl.tensor,  # likewise
    n: tl.tensor,  # for each lane, its row of the weight
    start: tl.tensor,  # and where in that row its LENGTH values start, at a multiple of 32
    first: tl.tensor,
    last: tl.tensor,
    LENGTH: tl.constexpr,
    K: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Return the product of x's rows and a weight's, over steps `first` to `last`, in fp32."""
    BLOCK_M: tl.constexpr = x.offsets.shape[0]
    WORDS: tl.constexpr = T.BLOCK_K // 8
    CACHING: tl.constexpr = ".cg" if T.CDNA and BLOCK_M <= 16 else ""  # non-temporal, for decode
    k, row = tl.arange(0, T.BLOCK_K)[None, :], stored_rows(n, T)
    in_step = load_indices(T.BLOCK_N, T.BLOCK_K, T.BLOCK_K // 32, True)[1]
    group = start // 32 + in_step
    w_offsets = row_offsets(row, K // 8, 4) + group * 64 + tl.arange(0, 4)[None, :]
    to_row = scale_row_offsets(row, K)
    to_scale = to_row + scale_group_offsets(group)

    acc = tl.zeros((T.BLOCK_N, BLOCK_M) if T.WEIGHT_LEFT else (BLOCK_M, T.BLOCK_N), tl.float32)
    for step in tl.range(first, last, num_stages=T.STAGES):
        left = LENGTH - step * T.BLOCK_K if LENGTH % T.BLOCK_K else T.BLOCK_K
        a = tl.load(
            x.ptr + step * T.BLOCK_K + (x.offsets[:, None] + k), x.live[:, None] & (k < left), 0.0
        )
        inside = in_step < left // 32
        b = tl.load(w_ptr + step * 16 * WORDS + w_offsets, inside, 0, cache_modifier=CACHING)
        if LENGTH == K or T.BLOCK_K > 128:  # every lane's scale moves by the same amount
            scale_ptrs = scale_ptr + scale_group_offsets(step * (T.BLOCK_K // 32)) + to_scale
        else:
            scale_ptrs = scale_ptr + (to_row + scale_group_offsets(group + step * 4))
        scale = as_words(tl.load(scale_ptrs, inside, 0), WORDS, True, T)

        b = as_words(b, WORDS, True, T)
        if T.DECODE == "convert":
            b = convert_word(b, scale)
        else:
            b = decode_fp4(b, scale, T.FORMAT, False, "fp32").permute(0, 1, 4, 2, 3)
        acc = add_product(deal_to_lanes(a, T.LANE), deal_to_lanes(b, T.LANE), None, acc, T)
    return acc.T if T.WEIGHT_LEFT else acc


@triton.jit
def shuffled_mxfp4_tile(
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
    row = load_indices(T.BLOCK_N, T.BLOCK_K, T.BLOCK_K, True)[0]
    n = n0 + tl.minimum(row, columns - 1)  # past the edge, the last row again: no mask
    tile = shuffled_mxfp4_product(x, w.ptr, w.scale_ptr, n, 0, first, last, K, K, T)
    return tile if w.global_scale is None else tile * w.global_scale
