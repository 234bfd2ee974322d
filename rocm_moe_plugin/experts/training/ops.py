"""The row-wise steps as torch operators with gradients. None uses atomics, so results repeat."""

from __future__ import annotations

from typing import Any

import torch

from ...planning.selection import REFERENCE, Host, backend_module
from ...runtime import device
from ...runtime.gradients import as_last_gradient, with_gradient
from ...runtime.tensors import launching_on

Gradients = tuple[torch.Tensor | None, ...]


def _run(function: str, backend: str | None, first: torch.Tensor, *rest: Any) -> Any:
    """Run a step in Triton, unless the grouped GEMMs' `backend` is the reference."""
    gpu = device.describe(first.device)
    is_reference = backend == REFERENCE or (backend is None and not gpu.is_gpu)
    if is_reference or not first.numel() or Host.local(gpu).triton_refusal():
        module = backend_module(__package__, REFERENCE)
    else:
        module = backend_module(__package__, "triton")
    dense = (None if tensor is None else tensor.contiguous() for tensor in (first, *rest))
    with launching_on(first.device):
        return getattr(module, function)(*dense)


@torch.library.custom_op("rocm_moe::spread", mutates_args=())
def _spread(
    x: torch.Tensor, tokens: torch.Tensor, positions: torch.Tensor, backend: str | None
) -> torch.Tensor:
    """Return x[tokens]: a row for each pick. The gradient gathers by `positions`."""
    return x.contiguous().index_select(0, tokens)


@torch.library.custom_op("rocm_moe::spread_grad", mutates_args=())
def _spread_grad(grad: torch.Tensor, positions: torch.Tensor, backend: str | None) -> torch.Tensor:
    return _run("combine", backend, grad, positions, None)


@torch.library.custom_op("rocm_moe::combine", mutates_args=())
def _combine(
    rows: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor, backend: str | None
) -> torch.Tensor:
    """Return each token's sum of the `rows` at its `positions` [T, k], times its `weights`."""
    return _run("combine", backend, rows, positions, weights)


@torch.library.custom_op("rocm_moe::combine_grad", mutates_args=())
def _combine_grad(
    grad: torch.Tensor,
    rows: torch.Tensor,
    positions: torch.Tensor,
    weights: torch.Tensor,
    backend: str | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    return _run("combine_grad", backend, grad, rows, positions, weights)


@torch.library.custom_op("rocm_moe::silu_gate", mutates_args=())
def _silu_gate(gate_up: torch.Tensor, backend: str | None) -> torch.Tensor:
    """Return silu(gate) * up, of rows [M, 2I] that hold the gates first."""
    return _run("silu_gate", backend, gate_up)


@torch.library.custom_op("rocm_moe::silu_gate_grad", mutates_args=())
def _silu_gate_grad(grad: torch.Tensor, gate_up: torch.Tensor, backend: str | None) -> torch.Tensor:
    return _run("silu_gate_grad", backend, grad, gate_up)


_spread.register_fake(lambda x, tokens, *_: x.new_empty((tokens.shape[0], x.shape[1])))
_spread_grad.register_fake(lambda grad, at, _: grad.new_empty((at.shape[0], grad.shape[1])))
_combine.register_fake(lambda rows, at, *_: rows.new_empty((at.shape[0], rows.shape[1])))
_combine_grad.register_fake(
    lambda grad, rows, at, weights, _: (rows.new_empty(rows.shape), weights.new_empty(at.shape))
)
_silu_gate.register_fake(lambda both, _: both.new_empty((both.shape[0], both.shape[1] // 2)))
_silu_gate_grad.register_fake(lambda grad, both, _: both.new_empty(both.shape))


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.backend = inputs[-1]


def _save_positions(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _save_inputs(ctx, inputs[2:], output)


def _spread_backward(ctx: Any, grad: torch.Tensor) -> Gradients:
    return spread_grad(grad, *ctx.saved_tensors, ctx.backend), None, None, None


def _combine_backward(ctx: Any, grad: torch.Tensor) -> Gradients:
    rows_grad, weights_grad = combine_grad(grad, *ctx.saved_tensors, ctx.backend)
    return rows_grad, None, weights_grad, None


def _silu_gate_backward(ctx: Any, grad: torch.Tensor) -> Gradients:
    return silu_gate_grad(grad, *ctx.saved_tensors, ctx.backend), None


spread = with_gradient(_spread, _save_positions, _spread_backward)
combine = with_gradient(_combine, _save_inputs, _combine_backward)
silu_gate = with_gradient(_silu_gate, _save_inputs, _silu_gate_backward)
spread_grad = as_last_gradient(_spread_grad)
combine_grad = as_last_gradient(_combine_grad)
silu_gate_grad = as_last_gradient(_silu_gate_grad)
