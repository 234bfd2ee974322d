"""Addressing INT4 weights in the layout of `formats.flydsl_layout`.

A 16-byte load holds half a scale group of two neighbouring rows. So a lane feeds both rows to the
matrix unit, as rows `_distance` apart in its tile, and the product is put in order at the end.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _distance(BLOCK_N: int, MMA_WARPS: int) -> int:
    """Return how far apart a lane's rows are. On CDNA, a wave must have 32 rows or more."""
    return 8 if MMA_WARPS else BLOCK_N // 2


@triton.jit
def paired_rows(row: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Return the weight's row for each of the tile's."""
    APART: tl.constexpr = _distance(T.BLOCK_N, T.MMA_WARPS)
    return row // (2 * APART) * (2 * APART) + row % APART * 2 + row // APART % 2


@triton.jit
def word_offsets(n: tl.tensor, group: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Return where the load for row n starts: an even row's has the group's first half."""
    return (n >> 4) * (2 * K) + (n >> 1 & 7) * 4 + (2 * group + (n & 1)) * 32


@triton.jit
def scale_offsets(n: tl.tensor, group: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return (group >> 1) * (2 * T.ROWS) + n * 2 + (group & 1)


@triton.jit
def own_words(loaded: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Return [BLOCK_N, words] with each row's own codes, which have a zero of 8."""
    APART: tl.constexpr = _distance(T.BLOCK_N, T.MMA_WARPS)
    pairs = loaded.reshape(T.BLOCK_N // (2 * APART), 2, APART, loaded.shape[1] // 4, 2, 2)
    return pairs.permute(0, 4, 2, 3, 1, 5).reshape(loaded.shape) ^ -0x77777778  # 0x88888888


@triton.jit
def columns_in_order(product: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Undo `paired_rows` in a product [BLOCK_M, BLOCK_N]."""
    APART: tl.constexpr = _distance(T.BLOCK_N, T.MMA_WARPS)
    pairs = product.reshape(product.shape[0], T.BLOCK_N // (2 * APART), 2, APART)
    return pairs.permute(0, 1, 3, 2).reshape(product.shape)
