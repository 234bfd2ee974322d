"""The reference MoE block: the reference router and experts, one after the other."""

from __future__ import annotations

import torch

from ..experts.shared import add_shared_expert
from ..experts.torch_backend import fused_experts
from ..topk.dispatch import run_router
from ..topk.problem import Routing
from .dispatch import LayerWeights, MoeWeights


@torch.no_grad()
def gate_logits(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """Return x @ gate.T in fp32, by way of fp64, which no TF32 setting rounds."""
    return (x.double() @ gate.double().T).float()


def fused_moe(
    x: torch.Tensor,
    layer: MoeWeights | LayerWeights,
    routing: Routing,
    padding: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    w = layer.views()
    weights, ids = run_router("torch", gate_logits(x, w.gate), w.bias, routing, padding)
    fused_experts(
        x, None, w.w13, w.w2, weights, ids, w.expert_map, out,
        activation=w.activation, w13_bias=w.w13_bias, w2_bias=w.w2_bias,
    )  # fmt: skip
    if w.shared:
        add_shared_expert("torch", x, w.shared, ids, w.activation, out)
