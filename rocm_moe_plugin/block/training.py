"""`fused_moe` on 16-bit weights, with gradients: the router and the experts, one after another."""

from __future__ import annotations

from typing import Any

import torch

from ..experts.torch_backend import activate
from ..experts.training.layer import trainable_experts
from ..gemm.grouped.api import check_backend
from ..planning.selection import REFERENCE, BackendUnavailableError
from ..topk.api import select_experts
from .dispatch import MoeWeights


def trainable_moe(
    x: torch.Tensor, w: MoeWeights, routing: tuple[Any, ...], backend: str | None
) -> torch.Tensor:
    """Return `fused_moe` of arguments that have been checked."""
    if backend not in (None, "triton", REFERENCE):
        raise BackendUnavailableError(f"backend={backend!r} has no fused_moe")
    check_backend(x, w.w13.data, backend)
    top_k, num_groups, topk_groups, renormalize, scale, scoring = routing
    with torch.autocast(x.device.type, enabled=False):
        logits = x.float() @ w.gate.float().T
    weights, ids = select_experts(
        logits, w.bias, top_k, num_groups=num_groups, topk_groups=topk_groups,
        renormalize=renormalize, scale=scale, scoring=scoring, backend=backend,
    )  # fmt: skip
    y = trainable_experts(
        x, w.w13.data, w.w2.data, weights, ids, w.expert_map, w.w13_bias, w.w2_bias,
        w.activation, backend,
    )  # fmt: skip
    if w.shared is None:
        return y
    hidden = activate(x @ w.shared[0].data.T, w.activation).to(x.dtype)
    return y + hidden @ w.shared[1].data.T
