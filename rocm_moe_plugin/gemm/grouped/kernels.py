"""The grouped GEMM on 16-bit and on quantised weights, and the 16-bit weight's gradient."""

import triton.language as tl

from ...kernels.fp8 import dot_16_bit
from ...kernels.jit import jit_kernel
from ...kernels.operands import Matrix, Rows
from ...kernels.product import product_tile, zeros_of
from ...kernels.sync import release_lds
from ...kernels.tiles import scale_rows
from .group_tiles import find_tile, group_rows, store_tile, work_at


@jit_kernel(do_not_specialize=["M"])
def grouped_gemm_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    y_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    G: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    tiles_per_program: tl.tensor,
    x_stride: tl.tensor,
    w_stride_group: tl.tensor,
    w_stride_n: tl.tensor,
    w_stride_k: tl.tensor,  # either is 1: the input's gradient is this on the transposed weight
    RAGGED: tl.constexpr,  # N or K is not a multiple of its block
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_G: tl.constexpr,
) -> None:
    row, column, k = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    for turn in range(tiles_per_program):
        group, m0, n0, rows = find_tile(sizes_ptr, G, M, N, turn, BLOCK_M, BLOCK_N, BLOCK_G)
        if rows > 0:
            columns = (N - n0).to(tl.int32)
            x_ptrs = x_ptr + m0 * x_stride + (row[:, None] * x_stride + k[None, :])
            w_ptrs = w_ptr + group * w_stride_group + n0 * w_stride_n
            w_ptrs += column[None, :] * w_stride_n + k[:, None] * w_stride_k
            acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for k0 in range(0, tl.where(group < G, K, 0), BLOCK_K):
                if RAGGED:
                    x = tl.load(x_ptrs, (row[:, None] < rows) & (k[None, :] < K - k0), 0.0)
                    w = tl.load(w_ptrs, (column[None, :] < columns) & (k[:, None] < K - k0), 0.0)
                else:
                    x, w = tl.load(x_ptrs, row[:, None] < rows, 0.0), tl.load(w_ptrs)
                acc = dot_16_bit(x, w, acc)
                x_ptrs += BLOCK_K
                w_ptrs += BLOCK_K * w_stride_k
            store_tile(acc, y_ptr + m0 * N + n0, N, rows, columns)
            release_lds()


@jit_kernel(do_not_specialize=["M"])
def weight_grad_kernel(
    dy_ptr: tl.tensor,
    x_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    G: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    tiles_per_program: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    BLOCK_M: tl.constexpr,  # rows a step
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_G: tl.constexpr,
    RUN: tl.constexpr,  # tiles along K that share one pipeline: a small group is only a few steps
) -> None:
    """Store grad[g] = dy[rows of g].T @ x[rows of g], which for an empty group is zero."""
    row, n, k = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    dy_offsets, x_offsets = (
        row[None, :] * dy_stride + n[:, None],
        row[:, None] * x_stride + k[None, :],
    )
    tiles_n, runs = tl.cdiv(N, BLOCK_N), tl.cdiv(K, RUN * BLOCK_K)
    for turn in range(tiles_per_program):
        work = work_at(turn)
        group, n0 = work // (tiles_n * runs), work // runs % tiles_n * BLOCK_N
        if group < G:
            m0, size = group_rows(sizes_ptr, G, M, group, BLOCK_G)
            steps = tl.maximum(tl.cdiv(size, BLOCK_M), 1)
            tl.assume(steps > 0)
            for tile in tl.range(RUN, flatten=True):
                k0 = (work % runs * RUN + tile) * BLOCK_K
                acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
                for step in range(steps):
                    m, live = m0 + step * BLOCK_M, row < size - step * BLOCK_M
                    dy = tl.load(
                        dy_ptr + m * dy_stride + n0 + dy_offsets,
                        live[None, :] & (n[:, None] < N - n0),
                        0.0,
                    )
                    x = tl.load(
                        x_ptr + m * x_stride + k0 + x_offsets,
                        live[:, None] & (k[None, :] < K - k0),
                        0.0,
                    )
                    acc = dot_16_bit(dy, x, acc)
                store_tile(
                    acc, grad_ptr + (group.to(tl.int64) * N + n0) * K + k0, K, N - n0, K - k0
                )
                release_lds()


@jit_kernel(do_not_specialize=["M"])
def grouped_gemm_quantized_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,  # [K / 128, M], or None if x is not quantised
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,  # or None
    zero_ptr: tl.tensor,  # or None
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
    BLOCK_G: tl.constexpr,
    T: tl.constexpr,
) -> None:
    row = tl.arange(0, T.BLOCK_M)
    for turn in range(tiles_per_program):
        group, m0, n0, rows = find_tile(sizes_ptr, G, M, N, turn, T.BLOCK_M, T.BLOCK_N, BLOCK_G)
        if rows > 0:
            columns, real = (N - n0).to(tl.int32), group < G
            x = Rows(
                x_ptr + m0 * x_stride, row * x_stride, row < rows,
                None if x_scale_ptr is None else x_scale_ptr + m0,
                tl.minimum(scale_rows(T.BLOCK_M, T.WEIGHT_LEFT), rows - 1), M,
            )  # fmt: skip
            w = Matrix(
                w_ptr + group * w_stride_group, w_stride,
                w_scale_ptr + group * scale_stride_group, scale_stride_n, scale_stride_k,
                None if global_scale_ptr is None else tl.load(global_scale_ptr + group, real, 0.0),
                None if zero_ptr is None else zeros_of(zero_ptr, group, N, K, T),
            )  # fmt: skip
            steps = tl.where(real, (K + T.BLOCK_K - 1) // T.BLOCK_K, 0)
            acc = product_tile(x, w, n0.to(tl.int32), tl.where(real, columns, 0), 0, steps, K, T)
            store_tile(acc, y_ptr + m0 * N + n0, N, rows, columns)
            release_lds()
