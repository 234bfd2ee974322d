"""The reference MoE block: the reference router and experts, one after the other."""

from __future__ import annotations

import torch

from ..experts.shared import add_shared_expert
from ..experts.torch_backend import fused_experts
from ..topk.dispatch import run_router
from ..topk.problem import Routing
from .dispatch import LayerWeights, MoeWeights, Norm


@torch.no_grad()
def gate_logits(
    x: torch.Tensor, gate: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Return x @ gate.T + bias in fp32, by way of fp64, which no TF32 setting rounds."""
    logits = x[:, : gate.shape[1]].double() @ gate.double().T
    return (logits if bias is None else logits + bias).float()


def shared_weights(x: torch.Tensor, w: MoeWeights) -> torch.Tensor | None:
    """Return the shared expert's weight [T, 1] for each token, if it has a gate."""
    return None if w.shared_gate is None else gate_logits(x, w.shared_gate).sigmoid()


def normalized(x: torch.Tensor, residual: torch.Tensor, norm: Norm) -> torch.Tensor:
    """Return norm(x + residual) and x + residual, stacked as fp32 [2, T, H]."""
    total, weight = x.float() + residual, norm.weight.float() + norm.offset
    normed = torch.nn.functional.rms_norm(total, weight.shape, weight, norm.epsilon)
    return torch.stack([normed, total])


def fused_moe(
    x: torch.Tensor,
    gate_input: torch.Tensor,
    layer: MoeWeights | LayerWeights,
    routing: Routing,
    padding: torch.Tensor | None,
    out: torch.Tensor,
    logits: torch.Tensor | None = None,
) -> None:
    w = layer.views()
    if logits is None:
        logits = gate_logits(gate_input, w.gate, w.gate_bias)
    weights, ids = run_router("torch", logits, w.bias, routing, padding)
    if w.expert_scale is not None:
        weights[:, : routing.top_k] *= w.expert_scale[ids[:, : routing.top_k]]
    if (gated := shared_weights(x, w)) is not None:
        weights[:, routing.top_k :] *= gated
    fused_experts(
        x, None, w.w13, w.w2, weights, ids, w.expert_map, out,
        activation=w.activation, w13_bias=w.w13_bias, w2_bias=w.w2_bias,
    )  # fmt: skip
    if w.shared:
        add_shared_expert("torch", x, w.shared, gated, ids, w.activation, out)
