"""The grouped GEMM on FP8 block-scale weights, plain or shuffled."""

import triton.language as tl

from ...triton_jit import jit_kernel
from ..triton_tile_kernel import blockscale_tile, release_lds, scale_rows
from .triton_groups_kernel import find_tile, store_tile


@jit_kernel(do_not_specialize=["M"])
def grouped_gemm_blockscale_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,  # [K / 128, M]; or None, and each program quantises x itself
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    y_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    G: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    turns: tl.tensor,
    x_stride: tl.tensor,
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
    SHUFFLED: tl.constexpr,
    RAGGED_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_G: tl.constexpr,
    STAGES: tl.constexpr,
    WEIGHT_LEFT: tl.constexpr,
    CDNA: tl.constexpr,
) -> None:
    row, blocks = tl.arange(0, BLOCK_M), tl.cdiv(K, 128)
    for turn in range(turns):
        group, m0, n0, rows = find_tile(sizes_ptr, G, M, N, turn, BLOCK_M, BLOCK_N, BLOCK_G)
        if rows > 0:
            columns = (N - n0).to(tl.int32)
            acc = blockscale_tile(
                x_ptr + m0 * x_stride, row * x_stride, row < rows,
                None if x_scale_ptr is None else x_scale_ptr + m0,
                tl.minimum(scale_rows(BLOCK_M, WEIGHT_LEFT), rows - 1), M,
                w_ptr + (group * N + n0) * K,
                w_scale_ptr + (group * tl.cdiv(N, 128) + n0 // 128) * blocks, K, columns,
                K, 0, tl.where(group < G, blocks, 0),
                FP8, NATIVE, SHUFFLED, RAGGED_K, BLOCK_N, STAGES, WEIGHT_LEFT, CDNA,
            )  # fmt: skip
            store_tile(acc, y_ptr + m0 * N + n0, N, rows, columns)
            release_lds()
