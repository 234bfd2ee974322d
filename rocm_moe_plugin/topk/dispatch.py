"""Running the router on a backend that has already been chosen."""

from __future__ import annotations

import torch

from ..selection import backend_module
from ..tensors import launching_on
from .outputs import empty_outputs, with_shared_columns
from .routing import Routing


def run_router(
    backend: str,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    routing: Routing,
    padding: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return (weights, ids), each [T, `routing.columns`]. `padding` rows get id -1 and weight 0."""
    if logits.shape[0] == 0:  # an idle data-parallel rank: HIP rejects an empty grid
        return empty_outputs(logits, routing.columns)
    module = backend_module(__package__, backend)
    with launching_on(logits.device):
        if backend == "triton":
            return module.select_experts(logits, bias, routing, padding)
        weights, ids = module.select_experts(logits, bias, routing)
    if routing.shared_experts:
        weights, ids = with_shared_columns(weights, ids, routing)
    if padding is not None:
        weights.masked_fill_(padding[:, None], 0.0)
        ids.masked_fill_(padding[:, None], -1)
    return weights, ids
