"""Running the experts on a backend that has already been chosen."""

from __future__ import annotations

import torch

from ..formats.spec import SILU, Activation
from ..formats.weight import Weight
from ..planning.selection import backend_module
from ..runtime.tensors import launching_on
from .launch import ExpertsLaunch


def run_experts(
    backend: str,
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    w13: Weight,
    w2: Weight,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    out: torch.Tensor | None = None,
    launch: ExpertsLaunch | None = None,
    *,
    activation: Activation = SILU,
    w13_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the experts' weighted sum. x [T, H] is FP8 with `x_scale`, or 16-bit if that is None.

    `out` is dense, and may be x itself. It sets the 16-bit type, which FP8 input does not say.
    """
    if out is None:
        out = x.new_empty(x.shape, dtype=x.dtype if x_scale is None else torch.bfloat16)
    if x.shape[0]:  # an idle data-parallel rank has none: HIP rejects an empty grid
        options: dict[str, object]
        options = {"activation": activation, "w13_bias": w13_bias, "w2_bias": w2_bias}
        if launch:
            options["launch"] = launch
        with launching_on(x.device):
            backend_module(__package__, backend).fused_experts(
                x, x_scale, w13, w2, topk_weights, topk_ids, expert_map, out, **options
            )
    return out
