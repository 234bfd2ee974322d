"""The public router."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..formats.spec import PLAIN
from ..runtime import device
from ..runtime.tensors import FLOATS, check_tensor
from .dispatch import empty_outputs, run_router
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
    `renormalize`, times `scale`. `backend=None` chooses; a named backend runs or raises.
    """
    check_tensor("logits", logits, FLOATS)
    if logits.dim() != 2:
        raise ValueError(f"logits must have shape (tokens, experts); got {tuple(logits.shape)}")
    if bias is not None:
        check_tensor("bias", bias, FLOATS, shape=(logits.shape[1],), device=logits.device)
    BACKENDS.check_name(backend)
    run = _select_experts_op if torch.compiler.is_compiling() else _select_experts
    options = num_groups, topk_groups, renormalize, scale, scoring
    with torch.no_grad():  # there is no backward pass, though an input may be a parameter
        return run(logits, bias, top_k, *options, backend)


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


_select_experts_op = torch.library.custom_op(
    "rocm_moe::select_experts", _select_experts, mutates_args=()
)
_select_experts_op.register_fake(lambda logits, bias, top_k, *_: empty_outputs(logits, top_k))
