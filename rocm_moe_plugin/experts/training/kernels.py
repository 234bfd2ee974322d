"""The row-wise kernels around the grouped GEMMs, and their gradients. All tensors are dense.

A pick's position is the index of its row or, if it names no expert, that index's complement.
"""

import triton
import triton.language as tl

from ...kernels.fp8 import narrow
from ...kernels.jit import jit_kernel


@triton.jit
def _row_and_columns(N: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    program, blocks = tl.program_id(0), tl.cdiv(N, BLOCK)
    return (program // blocks).to(tl.int64), program % blocks * BLOCK + tl.arange(0, BLOCK)


@jit_kernel()
def combine_kernel(
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    weights_ptr: tl.tensor,  # or None: all are 1
    out_ptr: tl.tensor,
    N: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store each token's weighted sum of its picks' rows, added in fp32 and in order."""
    token, column = _row_and_columns(N, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        position = tl.load(positions_ptr + token * TOP_K + slot)
        read = column < tl.where(position >= 0, N, 0)
        term = tl.load(rows_ptr + position * N + column, read, 0.0).to(tl.float32)
        if weights_ptr is not None:
            weight = tl.load(weights_ptr + token * TOP_K + slot).to(tl.float32)
            term *= tl.where(position >= 0, weight, 0.0)
        total += term
    tl.store(out_ptr + token * N + column, narrow(total, out_ptr.dtype.element_ty), column < N)


@jit_kernel()
def combine_grad_kernel(
    grad_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    rows_grad_ptr: tl.tensor,
    weights_grad_ptr: tl.tensor,
    N: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store the gradients of one pick's row and weight: zeros, if it names no expert."""
    pick = tl.program_id(0).to(tl.int64)
    position = tl.load(positions_ptr + pick)
    live = position >= 0
    start = tl.where(live, position, -1 - position) * N
    weight = tl.where(live, tl.load(weights_ptr + pick).to(tl.float32), 0.0)
    products = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, N, BLOCK):
        column = first + tl.arange(0, BLOCK)
        read = column < tl.where(live, N, 0)
        grad = tl.load(grad_ptr + pick // TOP_K * N + column, read, 0.0).to(tl.float32)
        products += grad * tl.load(rows_ptr + start + column, read, 0.0).to(tl.float32)
        scaled = narrow(grad * weight, rows_grad_ptr.dtype.element_ty)
        tl.store(rows_grad_ptr + start + column, scaled, column < N)
    tl.store(weights_grad_ptr + pick, narrow(tl.sum(products), weights_grad_ptr.dtype.element_ty))


@jit_kernel()
def silu_gate_kernel(
    gate_up_ptr: tl.tensor, out_ptr: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Store silu(gate) * up, of rows that hold N gates and then N up projections."""
    row, column = _row_and_columns(N, BLOCK)
    gates, inside = gate_up_ptr + row * 2 * N + column, column < N
    gate, up = tl.load(gates, inside).to(tl.float32), tl.load(gates + N, inside).to(tl.float32)
    result = narrow(gate * tl.sigmoid(gate) * up, out_ptr.dtype.element_ty)
    tl.store(out_ptr + row * N + column, result, inside)


@jit_kernel()
def silu_gate_grad_kernel(
    grad_ptr: tl.tensor,
    gate_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Store the gradient of `silu_gate_kernel`'s input."""
    row, column = _row_and_columns(N, BLOCK)
    gates, inside = row * 2 * N + column, column < N
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    gate = tl.load(gate_up_ptr + gates, inside).to(tl.float32)
    up = tl.load(gate_up_ptr + gates + N, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    scaled = tl.load(grad_ptr + row * N + column, inside).to(tl.float32) * sigmoid
    tl.store(out_ptr + gates, narrow(scaled * up * (1 + gate * (1 - sigmoid)), dtype), inside)
    tl.store(out_ptr + gates + N, narrow(scaled * gate, dtype), inside)
