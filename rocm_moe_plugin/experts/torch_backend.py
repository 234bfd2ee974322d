"""The reference experts: the definition that every other backend is held to.

Each product is rounded to the output's type, as in both engines. It synchronises with the host.
"""

from __future__ import annotations

import torch
from torch.nn.functional import gelu, silu

from ..formats.spec import SILU, Activation
from ..formats.weight import Weight
from ..gemm.linear.torch_backend import blockscale_linear, quantize


def local_ids(ids: torch.Tensor, expert_map: torch.Tensor | None, experts: int) -> torch.Tensor:
    """Return each pick's index among this rank's `experts`, or -1 for any id out of range."""
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[ids * known], -1)
    return ids.masked_fill((ids < 0) | (ids >= experts), -1)


def activate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Return the activation [..., I], in fp32, of the first GEMM's result [..., 2I] or [..., I]."""
    a, both = activation, gate_up.float()
    halves = (both[..., ::2], both[..., 1::2]) if a.interleaved else both.chunk(a.projections, -1)
    gate, up = halves[0], halves[-1]
    if a.limit is not None:
        gate, up = gate.clamp(max=a.limit), up.clamp(-a.limit, a.limit)
    if a.kind == "silu":
        return silu(gate) * up
    if a.kind == "swigluoai":
        return gate * torch.sigmoid(a.alpha * gate) * (up + 1)
    if a.kind in ("gelu", "gelu_tanh"):
        return gelu(gate, approximate="none" if a.kind == "gelu" else "tanh") * up
    if a.kind == "relu2":
        return up.relu().square()
    return _soft_cap(gate, a.beta) * torch.sigmoid(gate) * _soft_cap(up, a.linear_beta)


def _soft_cap(x: torch.Tensor, cap: float | None) -> torch.Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


@torch.no_grad()
def fused_experts(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    w13: Weight,
    w2: Weight,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    out: torch.Tensor,
    *,
    activation: Activation = SILU,
    w13_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
) -> None:
    if x_scale is None and w13.spec.quantizes_inputs:
        x, x_scale = quantize(x, w13.data.dtype)
    x = x.float()  # not every device can index FP8
    ids = local_ids(topk_ids, expert_map, len(w13.data))
    results = out.new_zeros(*ids.shape, out.shape[1])
    for expert in ids[ids >= 0].unique().tolist():
        tokens, slots = torch.where(ids == expert)
        scale = None if x_scale is None else x_scale[tokens]
        first, second = (None if bias is None else bias[expert] for bias in (w13_bias, w2_bias))
        gate_up = blockscale_linear(x[tokens], scale, w13.expert(expert), first, out.dtype)
        h = activate(gate_up, activation)
        h = h if w2.spec.quantizes_inputs else h.to(out.dtype)
        y = blockscale_linear(h, None, w2.expert(expert), second, torch.float32)
        results[tokens, slots] = (y * topk_weights[tokens, slots, None].float()).to(out.dtype)
    out.copy_(results.sum(1, dtype=torch.float32))
