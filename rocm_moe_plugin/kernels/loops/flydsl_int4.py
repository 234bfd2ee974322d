"""The K loop for INT4 in the layout of `formats.flydsl_layout`, with 16-bit activations.

A 16-byte load holds half a scale group of two neighbouring rows. So a lane feeds both rows to the
matrix unit, in separate instructions: the product has the tile's even rows first, then its odd
ones, and is put in order at the end. With 32 rows or more to a wave, no weight passes through LDS.
"""

import triton
import triton.language as tl

from ..operands import Matrix, Rows
from ..tiles import deal_to_lanes, load_indices
from .four_bit import add_product, as_words, decode_int4


@triton.jit
def paired_rows(T: tl.constexpr) -> tl.tensor:
    """Return the tile's row for each lane of `load_indices`: the even ones, then the odd."""
    row = load_indices(T.BLOCK_N, T.BLOCK_K, T.BLOCK_K, True)[0]
    return row % (T.BLOCK_N // 2) * 2 + row // (T.BLOCK_N // 2)


@triton.jit
def flydsl_int4_product(
    x: Rows,
    w_ptr: tl.tensor,  # a matrix's first word: one, or one for each of `paired_rows`
    scale_ptr: tl.tensor,  # likewise
    n: tl.tensor,  # their rows of the weight. An odd one's follows that of the even one before it
    start: tl.tensor,  # and where in that row their LENGTH values start, at a multiple of 32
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
    k = tl.arange(0, T.BLOCK_K)[None, :]
    in_step = load_indices(T.BLOCK_N, T.BLOCK_K, T.BLOCK_K // 32, True)[1]
    group = start // 32 + in_step
    piece = 2 * group + paired_rows(T) % 2  # a pair's two loads take the halves of the group
    w_offsets = (n >> 4) * (2 * K) + (n >> 1 & 7) * 4 + piece * 32 + tl.arange(0, 4)[None, :]
    scale_offsets = (group >> 1) * (2 * T.ROWS) + n * 2 + (group & 1)

    acc = tl.zeros((T.BLOCK_N, BLOCK_M) if T.WEIGHT_LEFT else (BLOCK_M, T.BLOCK_N), tl.float32)
    for step in tl.range(first, last, num_stages=T.STAGES):
        left = LENGTH - step * T.BLOCK_K if LENGTH % T.BLOCK_K else T.BLOCK_K
        inside, live = in_step < left // 32, x.live[:, None] & (k < left)
        a = tl.load(x.ptr + step * T.BLOCK_K + (x.offsets[:, None] + k), live, 0.0)
        b = tl.load(w_ptr + step * 16 * WORDS + w_offsets, inside, 0, cache_modifier=CACHING)
        scale = tl.load(scale_ptr + step * (T.BLOCK_K // 32 * T.ROWS) + scale_offsets, inside, 0)

        b = b.reshape(T.BLOCK_K // 128, 2, T.BLOCK_N // 32, 4, 16, 2, 2).permute(
            5, 2, 4, 0, 3, 1, 6
        )
        b = b.reshape(T.BLOCK_N, WORDS) ^ -0x77777778  # 0x88888888: the codes are signed
        scale = as_words(scale, WORDS, True, T)
        b = decode_int4(b, scale, None, x.ptr.dtype.element_ty, "fp32").permute(0, 1, 3, 4, 2)
        acc = add_product(deal_to_lanes(a, T.LANE), deal_to_lanes(b, T.LANE), None, acc, T)
    acc = acc.T if T.WEIGHT_LEFT else acc
    return acc.reshape(BLOCK_M, 2, T.BLOCK_N // 2).permute(0, 2, 1).reshape(BLOCK_M, T.BLOCK_N)


@triton.jit
def flydsl_int4_tile(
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
    n = n0 + tl.minimum(paired_rows(T), columns - 1)  # past the edge, the last row again: no mask
    return flydsl_int4_product(x, w.ptr, w.scale_ptr, n, 0, first, last, K, K, T)
