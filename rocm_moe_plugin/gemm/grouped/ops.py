"""The grouped GEMM as torch operators, for autograd and torch.compile."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ...formats.weight import UnquantizedWeight, Weight, unflatten
from ...planning.selection import backend_module
from ...runtime import device
from ...runtime.gradients import with_gradient
from ...runtime.tensors import dtype_name, launching_on
from .problem import BACKENDS, GroupedProblem


def chosen(x: torch.Tensor, weight: Weight, num_cu: int | None, backend: str | None) -> str:
    groups, n, k = weight.shape
    problem = GroupedProblem(
        groups=groups,
        n=n,
        k=k,
        format=weight.spec,
        fp8=dtype_name(weight.data.dtype) if weight.spec.quantizes_inputs else None,
        dtype=dtype_name(x.dtype),
        capped=bool(num_cu),
    )
    choice = _choose(x.device, problem, weight.layout, backend)
    return choice if len(x) else "torch"  # HIP rejects an empty grid


@functools.lru_cache(maxsize=256)
def _choose(where: torch.device, problem: GroupedProblem, layout: str, backend: str | None) -> str:
    return BACKENDS.choose_for_call(problem, layout, device.describe(where), backend).backend


def run(
    x: torch.Tensor,
    weight: Weight,
    group_sizes: torch.Tensor,
    num_cu: int | None,
    backend: str | None,
) -> torch.Tensor:
    module = backend_module(__package__, chosen(x, weight, num_cu, backend))
    with launching_on(x.device):
        return module.grouped_gemm(x, weight, group_sizes, num_cu)


@torch.library.custom_op("rocm_moe::grouped_gemm", mutates_args=())
def grouped_gemm_op(
    x: torch.Tensor,
    weight: torch.Tensor,
    group_sizes: torch.Tensor,
    num_cu: int | None,
    backend: str | None,
) -> torch.Tensor:
    return run(x, UnquantizedWeight(weight), group_sizes, num_cu, backend)


@torch.library.custom_op("rocm_moe::grouped_gemm_weight_grad", mutates_args=())
def weight_grad_op(
    dy: torch.Tensor,
    x: torch.Tensor,
    group_sizes: torch.Tensor,
    num_cu: int | None,
    backend: str | None,
) -> torch.Tensor:
    """Return dy[rows].T @ x[rows] for the rows of each group: [G, N, K]."""
    like_weight = x.new_empty(()).expand(len(group_sizes), dy.shape[1], x.shape[1])
    # Primus-Turbo computes this only inside its own autograd, which compiled graphs do not use.
    ours = (
        "torch"
        if chosen(x, UnquantizedWeight(like_weight), num_cu, backend) == "torch"
        else "triton"
    )
    with launching_on(x.device):
        return backend_module(__package__, ours).weight_grad(dy, x, group_sizes, num_cu)


@torch.library.custom_op(
    "rocm_moe::grouped_gemm_quantized", mutates_args=(), tags=(torch.Tag.needs_exact_strides,)
)
def quantized_op(
    x: torch.Tensor,
    format: str,
    tensors: list[torch.Tensor],
    options: list[int],
    group_sizes: torch.Tensor,
    num_cu: int | None,
    backend: str | None,
) -> torch.Tensor:
    return run(x, unflatten(format, tensors, options), group_sizes, num_cu, backend)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    x, weight, group_sizes = ctx.saved_tensors
    dx = dw = None
    if ctx.needs_input_grad[0]:
        dx = product(dy, weight.mT, group_sizes, *ctx.options)
    if ctx.needs_input_grad[1]:
        # In the weight's own memory order, or autograd would hold a second copy to reorder it.
        if weight.mT.is_contiguous():
            dw = weight_grad(x, dy, group_sizes, *ctx.options).mT
        else:
            dw = weight_grad(dy, x, group_sizes, *ctx.options)
    return dx, dw, None, None, None


def _weight_grad_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    dy, x, group_sizes = ctx.saved_tensors
    of_dy = product(x, grad, group_sizes, *ctx.options) if ctx.needs_input_grad[0] else None
    of_x = product(dy, grad.mT, group_sizes, *ctx.options) if ctx.needs_input_grad[1] else None
    return of_dy, of_x, None, None, None


grouped_gemm_op.register_fake(lambda x, w, *_: x.new_empty((x.shape[0], w.shape[1])))
quantized_op.register_fake(lambda x, _, w, *rest: x.new_empty((x.shape[0], w[0].shape[1])))
weight_grad_op.register_fake(
    lambda dy, x, sizes, *_: x.new_empty((sizes.shape[0], dy.shape[1], x.shape[1]))
)
product = with_gradient(grouped_gemm_op, _remember, _backward)
weight_grad = with_gradient(weight_grad_op, _remember, _weight_grad_backward)
