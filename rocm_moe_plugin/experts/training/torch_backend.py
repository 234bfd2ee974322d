"""The references of the row-wise kernels."""

from __future__ import annotations

import torch

from ...formats.spec import SILU
from ..torch_backend import activate


def _picked(rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Return each pick's row [T, k, N] in fp32, or zeros if it names no expert."""
    return rows[positions.clamp(min=0)].float().masked_fill(positions[..., None] < 0, 0)


def combine(
    rows: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor | None
) -> torch.Tensor:
    terms = _picked(rows, positions)
    if weights is not None:
        terms *= weights.masked_fill(positions < 0, 0)[..., None]
    return terms.sum(1).to(rows.dtype)


def combine_grad(
    grad: torch.Tensor, rows: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    dead, spread, rows_grad = positions < 0, grad.float()[:, None], torch.empty_like(rows)
    scaled = (spread * weights[..., None]).masked_fill(dead[..., None], 0)
    rows_grad[torch.where(dead, ~positions, positions)] = scaled.to(rows.dtype)
    weights_grad = (spread * _picked(rows, positions)).sum(2).masked_fill(dead, 0)
    return rows_grad, weights_grad.to(weights.dtype)


def silu_gate(gate_up: torch.Tensor) -> torch.Tensor:
    return activate(gate_up, SILU).to(gate_up.dtype)


def silu_gate_grad(grad: torch.Tensor, gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.float().chunk(2, 1)
    sigmoid = gate.sigmoid()
    scaled = grad.float() * sigmoid
    return torch.cat([scaled * up * (1 + gate * (1 - sigmoid)), scaled * gate], 1).to(grad.dtype)
