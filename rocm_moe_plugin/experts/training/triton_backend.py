"""Launching the row-wise kernels."""

from __future__ import annotations

import torch

from .kernels import combine_grad_kernel, combine_kernel, silu_gate_grad_kernel, silu_gate_kernel

BLOCK = 1024  # columns a program
WARPS = 2  # so that a lane of the widest wave loads 128 bits


def _grid(rows: int, columns: int) -> tuple[int]:
    return (rows * -(-columns // BLOCK),)


def combine(
    rows: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor | None
) -> torch.Tensor:
    (tokens, top_k), n = positions.shape, rows.shape[1]
    out = rows.new_empty((tokens, n))
    combine_kernel[_grid(tokens, n)](
        rows, positions, weights, out, n, TOP_K=top_k, BLOCK=BLOCK, num_warps=WARPS
    )
    return out


def combine_grad(
    grad: torch.Tensor, rows: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    gradients = torch.empty_like(rows), torch.empty_like(weights)
    combine_grad_kernel[(len(rows),)](
        grad, rows, positions, weights, *gradients, rows.shape[1],
        TOP_K=positions.shape[1], BLOCK=BLOCK, num_warps=WARPS,
    )  # fmt: skip
    return gradients


def silu_gate(gate_up: torch.Tensor) -> torch.Tensor:
    out = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))
    silu_gate_kernel[_grid(*out.shape)](gate_up, out, out.shape[1], BLOCK=BLOCK, num_warps=WARPS)
    return out


def silu_gate_grad(grad: torch.Tensor, gate_up: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(gate_up)
    silu_gate_grad_kernel[_grid(*grad.shape)](
        grad, gate_up, out, grad.shape[1], BLOCK=BLOCK, num_warps=WARPS
    )
    return out
