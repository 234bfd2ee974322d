"""`fused_experts` on 16-bit weights, with gradients."""

from __future__ import annotations

from typing import Any

import torch

from ...formats.spec import PLAIN, UNQUANTIZED, Activation
from ...formats.weight import Weight
from ...gemm.grouped.api import check_backend
from ...runtime.gradients import autocast
from ..torch_backend import activate, local_ids
from .picks import SortedPicks


def autocast_operands(x: torch.Tensor, w13: Any, w2: Any) -> tuple[torch.Tensor, Any, Any]:
    """Return the three in autocast's type, if it is on and the weights are plain tensors."""
    if isinstance(w13, torch.Tensor) and isinstance(w2, torch.Tensor):
        return autocast(x), autocast(w13), autocast(w2)
    return x, w13, w2


def are_trainable(*weights: Weight) -> bool:
    """Return whether `trainable_experts` takes these weights."""
    return all(each.spec == UNQUANTIZED and each.layout == PLAIN for each in weights)


def trainable_experts(
    x: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    w13_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
    activation: Activation,
    backend: str | None,
) -> torch.Tensor:
    """Return `fused_experts` of arguments that have been checked."""
    check_backend(x, w13, backend)
    experts = w13.shape[0]
    ids = topk_ids if expert_map is None else local_ids(topk_ids, expert_map, experts)
    picks = SortedPicks(ids, experts, backend)
    gate_up = picks.linear(picks.spread(x), w13, w13_bias)
    if activation.kind == "silu" and activation.limit is None and not activation.interleaved:
        hidden = picks.silu_gate(gate_up)
    else:
        hidden = activate(gate_up, activation).to(x.dtype)
    return picks.combine(picks.linear(hidden, w2, w2_bias), topk_weights)
