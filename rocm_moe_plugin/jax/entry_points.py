"""The grouped GEMM's kernels, with their arguments as jax-triton passes them.

It puts the result last, and tells the compiler nothing of a number's alignment. JAX compiles for
each shape anyway, so here every number is a constant. Arrays are dense.
"""

import triton.language as tl

from ..gemm.grouped.kernels import grouped_gemm_kernel, weight_grad_kernel


def ragged_dot(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    y_ptr: tl.tensor,
    G: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TILES_PER_PROGRAM: tl.constexpr,
    STRIDE_N: tl.constexpr,
    STRIDE_K: tl.constexpr,
    RAGGED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_G: tl.constexpr,
) -> None:
    grouped_gemm_kernel(
        x_ptr, w_ptr, y_ptr, sizes_ptr, G, M, N, K, TILES_PER_PROGRAM, K, N * K, STRIDE_N, STRIDE_K,
        RAGGED, BLOCK_M, BLOCK_N, BLOCK_K, BLOCK_G,
    )  # fmt: skip


def ragged_dot_weight_grad(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    G: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TILES_PER_PROGRAM: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_G: tl.constexpr,
) -> None:
    weight_grad_kernel(
        a_ptr, b_ptr, grad_ptr, sizes_ptr, G, M, N, K, TILES_PER_PROGRAM, N, K,
        BLOCK_M, BLOCK_N, BLOCK_K, BLOCK_G, RUN,
    )  # fmt: skip
