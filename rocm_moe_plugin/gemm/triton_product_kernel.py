"""One tile of a product with a quantised weight of any format, for experts and the grouped GEMM.

`FORMAT` picks the K loop at compile time, and `triton_product.product_constants` sets it.
"""

import triton
import triton.language as tl

from .triton_decode_kernel import decode_tile
from .triton_four_bit_kernel import four_bit_tile
from .triton_operands_kernel import Matrix, Rows
from .triton_rowscale_kernel import rowscale_tile
from .triton_tile_kernel import blockscale_tile


@triton.jit
def product_tile(
    x: Rows,
    w: Matrix,
    n0: tl.tensor,  # the tile's first row of the weight
    columns: tl.tensor,  # rows of the weight from there on; the tile's others are not defined
    first: tl.tensor,
    last: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    SMALL_SCALES: tl.constexpr,
    DECODE: tl.constexpr,
    LANE: tl.constexpr,
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
    SHUFFLED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    WEIGHT_LEFT: tl.constexpr,
    CDNA: tl.constexpr,
) -> tl.tensor:
    """Return x @ W.T over steps `first` to `last` of BLOCK_K, as fp32 [BLOCK_M, BLOCK_N]."""
    if (FORMAT == "block" or FORMAT == "row") and BLOCK_K > 128:
        tl.static_assert(K % 128 == 0 and (FORMAT == "block" or GROUP is None))
        tile = decode_tile(
            x, w.ptr + n0.to(tl.int64) * w.stride,
            None if GROUP is None else w.scale_ptr + n0 // 128 * w.scale_stride_n,
            w.stride, columns, K, first, last,
            FP8, NATIVE, SHUFFLED, K % BLOCK_K != 0, BLOCK_N, BLOCK_K, STAGES, WEIGHT_LEFT, CDNA,
        )  # fmt: skip
        if GROUP is None:
            row = tl.arange(0, BLOCK_N)
            tile *= tl.load(w.scale_ptr + (n0 + row) * w.scale_stride_n, row < columns, 0.0)[
                None, :
            ]
        return tile
    elif FORMAT == "block":
        return blockscale_tile(
            x, w.ptr + n0.to(tl.int64) * w.stride, w.scale_ptr + n0 // 128 * w.scale_stride_n,
            w.stride, columns, K, first, last,
            FP8, NATIVE, SHUFFLED, K % 128 != 0, BLOCK_N, STAGES, WEIGHT_LEFT, CDNA,
        )  # fmt: skip
    elif FORMAT == "row":
        return rowscale_tile(
            x, w, n0, columns, first, last,
            K, GROUP, FP8, NATIVE, SHUFFLED, BLOCK_N, STAGES, WEIGHT_LEFT,
        )  # fmt: skip
    else:
        return four_bit_tile(
            x, w, n0, columns, first, last,
            K, FORMAT, GROUP, SMALL_SCALES, DECODE, LANE,
            BLOCK_N, BLOCK_K, STAGES, WEIGHT_LEFT, CDNA,
        )  # fmt: skip
