"""Running the router on a backend that has already been chosen."""

from __future__ import annotations

import torch

from ..planning.selection import backend_module
from ..runtime.tensors import launching_on
from .problem import Routing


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


def empty_outputs(logits: torch.Tensor, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Allocate contiguous fp32 weights and int32 ids, the only types that vendor kernels write."""
    shape = (logits.shape[0], columns)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def with_shared_columns(
    weights: torch.Tensor, ids: torch.Tensor, routing: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the routed picks followed by the shared experts', for a backend that writes none."""
    shared = torch.arange(routing.shared_experts, dtype=ids.dtype, device=ids.device)
    return (
        torch.nn.functional.pad(weights, (0, len(shared)), value=routing.shared_weight),
        torch.cat([ids, (routing.experts + shared).expand(len(ids), -1)], 1),
    )
