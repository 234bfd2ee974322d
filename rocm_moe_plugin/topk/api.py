"""The public router."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..formats.spec import PLAIN
from ..runtime import device
from ..runtime.gradients import is_differentiated, with_gradient
from ..runtime.tensors import FLOATS, check_tensor
from .dispatch import empty_outputs, run_router
from .gradient import logits_gradient
from .problem import BACKENDS, Routing, contract_refusal


def select_experts(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    top_k: int,
    *,
    num_groups: int = 1,
    topk_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    scoring: str = "sigmoid",
    backend: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Route each row of `logits` [T, E] to `top_k` experts: fp32 weights and int32 ids, [T, k].

    Experts are chosen on score + `bias` [E], from the best `topk_groups` of `num_groups` groups,
    with ties going to the lower id. Weights are the unbiased scores, divided by their sum if
    `renormalize`, times `scale`, and have a gradient for `logits`. `backend=None` chooses; a named
    backend runs or raises.
    """
    check_tensor("logits", logits, FLOATS)
    if logits.dim() != 2:
        raise ValueError(f"logits must have shape (tokens, experts); got {tuple(logits.shape)}")
    if bias is not None:
        check_tensor("bias", bias, FLOATS, shape=(logits.shape[1],), device=logits.device)
    BACKENDS.check_name(backend)
    options = top_k, num_groups, topk_groups, renormalize, scale, scoring
    if not torch.compiler.is_compiling():
        if not is_differentiated(logits):
            with torch.no_grad():  # the bias may be a parameter
                return _select_experts(logits, bias, *options, backend)
        Routing(logits.shape[1], *options)  # names a bad option, which the op's schema would not
    return _differentiable(logits, None if bias is None else bias.detach(), *options, backend)


def _select_experts(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    top_k: int,
    num_groups: int,
    topk_groups: int,
    renormalize: bool,
    scale: float,
    scoring: str,
    backend: str | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    fields = logits.shape[1], top_k, num_groups, topk_groups, renormalize, scale, scoring
    try:
        routing, chosen = _choose(logits.device, backend, *fields, bias is not None)
    except TypeError:
        Routing(*fields)  # names the argument that the cache could not hash
        raise
    return run_router(chosen, logits, bias, routing)


@functools.lru_cache(maxsize=256, typed=True)
def _choose(where: torch.device, backend: str | None, *fields: Any) -> tuple[Routing, str]:
    routing = Routing(*fields)
    gpu = device.describe(where)
    return routing, BACKENDS.choose_for_call(routing, PLAIN, gpu, backend, contract_refusal).backend


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(inputs[0], *output)
    ctx.options = inputs[2:]


def _backward(ctx: Any, grad: torch.Tensor, _: object) -> tuple[torch.Tensor | None, ...]:
    logits, weights, ids = ctx.saved_tensors
    renormalize, scale, scoring = ctx.options[3:6]
    result = logits_gradient(grad, logits, weights, ids, scoring, scale if renormalize else 0)
    return result, None, *(None for _ in ctx.options)


_select_experts_op = torch.library.custom_op(
    "rocm_moe::select_experts", _select_experts, mutates_args=()
)
_select_experts_op.register_fake(lambda logits, bias, top_k, *_: empty_outputs(logits, top_k))
_differentiable = with_gradient(_select_experts_op, _save, _backward)
