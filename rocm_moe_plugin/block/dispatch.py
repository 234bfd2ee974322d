"""An MoE block's tensors, and running it on a backend that has already been chosen."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..experts.shared import Pair
from ..formats.spec import SILU, Activation
from ..formats.weight import Weight
from ..planning.selection import backend_module
from ..runtime.tensors import launching_on
from ..topk.problem import Routing
from .launch import MoeLaunch


class MoeWeights(NamedTuple):
    """References to a block's weights, which are read where they lie."""

    gate: torch.Tensor
    bias: torch.Tensor | None
    w13: Weight
    w2: Weight
    shared: Pair | None = None
    expert_map: torch.Tensor | None = None
    activation: Activation = SILU
    w13_bias: torch.Tensor | None = None
    w2_bias: torch.Tensor | None = None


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
