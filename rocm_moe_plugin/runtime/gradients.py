"""What operators share in training: autocast, giving a gradient, and refusing one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch.autograd import forward_ad

from .tensors import FLOATS

T = TypeVar("T")


def autocast(value: T) -> T:
    """Return a float tensor in autocast's type, as `torch.mm` casts it, and anything else as is."""
    if isinstance(value, torch.Tensor) and value.dtype in FLOATS:
        kind = value.device.type
        if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind):
            return value.to(torch.get_autocast_dtype(kind))  # type: ignore[return-value]
    return value


def is_transformed() -> bool:
    """Return whether this runs under `torch.func` or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_differentiated(*tensors: torch.Tensor | None) -> bool:
    """Return whether a derivative may be asked of a result that is computed from `tensors`."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return is_transformed()


def with_gradient(
    op: Any, save: Callable[..., None], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """Register a custom op's gradient, and return the function to call the op by.

    An op's own autograd raises under `torch.func.grad`, drops forward-mode tangents, and costs the
    host more than a launch does. So `autograd.Function`s serve the calls that are not being traced.
    """
    op.register_autograd(backward, setup_context=save)
    run = op._init_fn

    def run_and_save(ctx: Any, *inputs: Any) -> Any:
        save(ctx, inputs, output := run(*inputs))
        return output

    def function(**methods: Callable[..., Any]) -> Any:
        static = {name: staticmethod(method) for name, method in methods.items()}
        return type(op._name, (torch.autograd.Function,), static)

    transformed = function(forward=lambda *given: op(*given), setup_context=save, backward=backward)
    direct = function(forward=run_and_save, backward=backward)

    def call(*inputs: Any) -> Any:
        if is_transformed():
            return transformed.apply(*inputs)
        if torch.compiler.is_compiling():
            return op(*inputs)
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        if torch._C._len_torch_dispatch_stack() or not all(map(_holds_values, tensors)):
            return op(*inputs)
        return direct.apply(*inputs) if is_differentiated(*tensors) else run(*inputs)

    return call


def _holds_values(tensor: torch.Tensor) -> bool:
    """Return whether a kernel can read the tensor: it is no subclass, wrapper or meta tensor."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and torch._C._has_storage(tensor) and not tensor.is_meta


def as_last_gradient(op: Any) -> Callable[..., Any]:
    """Return the function to call a backward op by. Differentiating it again raises."""

    def backward(ctx: Any, *grads: torch.Tensor) -> NoReturn:
        raise RuntimeError(f"{op._name} has no gradient, so there is no second derivative")

    return with_gradient(op, lambda ctx, inputs, output: None, backward)


def without_gradient(result: torch.Tensor, name: str, *inputs: torch.Tensor | None) -> torch.Tensor:
    """Return the result of the quantised call `name`, such that a backward pass through it raises.

    Detached instead, it would let the rest of a model train as if the call were a constant.
    """
    if is_differentiated(*inputs):
        for tensor in inputs:
            if tensor is not None and tensor.is_floating_point() and is_differentiated(tensor):
                result = result - _link(tensor, name)
    return result


@torch.library.custom_op("rocm_moe::link", mutates_args=())
def _link_op(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """Return a zero that autograd takes to depend on `tensor`."""
    return tensor.new_zeros((), dtype=torch.float32)


@torch.library.custom_op("rocm_moe::refuse_gradient", mutates_args=())
def _refuse_op(grad: torch.Tensor, name: str) -> torch.Tensor:
    """Raise. As an op it does so when a backward pass runs, not when one is compiled."""
    raise RuntimeError(
        f"{name} has no gradient, since it computes on quantised values. Train on bfloat16 or "
        "float16 weights, or detach its inputs."
    )


def _save_link(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.shape, ctx.dtype, ctx.call = inputs[0].shape, inputs[0].dtype, inputs[1]


def _link_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
    return _refuse_op(grad.detach(), ctx.call).to(ctx.dtype).expand(ctx.shape), None


_link_op.register_fake(lambda tensor, name: tensor.new_empty((), dtype=torch.float32))
_refuse_op.register_fake(lambda grad, name: torch.empty_like(grad))
_link = with_gradient(_link_op, _save_link, _link_backward)
