"""sgl_kernel's routers: `topk_sigmoid` without groups, `moe_fused_gate` with them."""

from __future__ import annotations

import sgl_kernel
import torch

from ..runtime.tensors import dense
from .dispatch import empty_outputs
from .problem import Routing


def select_experts(
    logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    bias = None if bias is None else dense(bias.float())
    if routing.num_groups > 1:
        return sgl_kernel.moe_fused_gate(
            dense(logits.float()),  # it computes in the logits' type
            bias,
            routing.num_groups,
            routing.topk_groups,
            routing.top_k,
            num_fused_shared_experts=0,
            routed_scaling_factor=routing.scale,
            apply_routed_scaling_factor_on_output=True,
        )
    weights, ids = empty_outputs(logits, routing.top_k)
    sgl_kernel.topk_sigmoid(weights, ids, dense(logits), routing.renormalize, bias)
    if routing.scale != 1.0:
        weights *= routing.scale
    return weights, ids
