"""Running an MoE block on a backend that has already been chosen."""

from __future__ import annotations

import torch

from ..selection import backend_module
from ..tensors import launching_on
from ..topk.routing import Routing
from .layer import MoeWeights
from .triton_launch import MoeLaunch


def run_moe(
    backend: str,
    x: torch.Tensor,
    weights: MoeWeights,
    routing: Routing,
    padding: torch.Tensor | None = None,
    launch: MoeLaunch | None = None,
) -> torch.Tensor:
    """Return the block's output for x [T, H]. Rows where the `padding` mask is set are zero."""
    out = x.new_empty(x.shape)
    if x.shape[0]:  # an idle data-parallel rank has none: HIP rejects an empty grid
        options = {"launch": launch} if launch else {}
        with launching_on(x.device):
            module = backend_module(__package__, backend)
            module.fused_moe(x, weights, routing, padding, out, **options)
    return out
