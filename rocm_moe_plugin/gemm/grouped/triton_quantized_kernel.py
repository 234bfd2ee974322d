"""The grouped GEMM on quantised weights of any format."""

import triton.language as tl

from ...triton_jit import jit_kernel
from ..triton_operands_kernel import Matrix, Rows
from ..triton_product_kernel import product_tile
from ..triton_tile_kernel import release_lds, scale_rows
from .triton_groups_kernel import find_tile, store_tile


@jit_kernel(do_not_specialize=["M"])
def grouped_gemm_quantized_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,  # [K / 128, M], or None if x is not quantised
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,  # or None
    w_stride_group: tl.tensor,
    w_stride: tl.tensor,
    scale_stride_group: tl.tensor,
    scale_stride_n: tl.tensor,
    scale_stride_k: tl.tensor,
    y_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    G: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    tiles_per_program: tl.tensor,
    x_stride: tl.tensor,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_G: tl.constexpr,
    FORMAT: tl.constexpr,  # from here on, `product_tile`'s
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
) -> None:
    row = tl.arange(0, BLOCK_M)
    for turn in range(tiles_per_program):
        group, m0, n0, rows = find_tile(sizes_ptr, G, M, N, turn, BLOCK_M, BLOCK_N, BLOCK_G)
        if rows > 0:
            columns, real = (N - n0).to(tl.int32), group < G
            x = Rows(
                x_ptr + m0 * x_stride, row * x_stride, row < rows,
                None if x_scale_ptr is None else x_scale_ptr + m0,
                tl.minimum(scale_rows(BLOCK_M, WEIGHT_LEFT), rows - 1), M,
            )  # fmt: skip
            w = Matrix(
                w_ptr + group * w_stride_group, w_stride,
                w_scale_ptr + group * scale_stride_group, scale_stride_n, scale_stride_k,
                None if global_scale_ptr is None else tl.load(global_scale_ptr + group, real, 0.0),
            )  # fmt: skip
            acc = product_tile(
                x, w, n0.to(tl.int32), tl.where(real, columns, 0),
                0, tl.where(real, (K + BLOCK_K - 1) // BLOCK_K, 0),
                K, FORMAT, GROUP, SMALL_SCALES, DECODE, LANE, FP8, NATIVE, SHUFFLED,
                BLOCK_N, BLOCK_K, STAGES, WEIGHT_LEFT, CDNA,
            )  # fmt: skip
            store_tile(acc, y_ptr + m0 * N + n0, N, rows, columns)
            release_lds()
