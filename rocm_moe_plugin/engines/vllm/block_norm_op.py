"""The custom op that a compiled graph calls for the norm before a fused block.

It is given no layer's name, so that vLLM still compiles one graph for all layers alike. The
norm's weight tells it which block follows.
"""

from __future__ import annotations

import types
from typing import Any

import torch

from ...block.dispatch import Norm
from ..block_norm import BlockNorm, Normed
from .custom_ops import define_op

norms: dict[int, BlockNorm] = {}  # by the address of the weight


def block_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float, offset: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the norm of x + residual, and that sum."""
    from ...block.norm import norm_gate

    norm = norms.get(weight.data_ptr())
    if norm and norm.joins(x.shape[0]) and norm.module.weight.data_ptr() == weight.data_ptr():
        return norm.with_gate(x, residual)
    gated, total = norm_gate(x, residual, Norm(weight, epsilon, offset), None)
    return gated.normed, total


def forward(norm: BlockNorm) -> Any:
    """Return the method that takes the place of the norm's `forward`, and note its weight."""
    norms[norm.module.weight.data_ptr()] = norm
    norm.module.rocm_moe_offset = norm.offset
    return types.MethodType(_forward, norm.module)


def _forward(module: Any, x: torch.Tensor, residual: torch.Tensor) -> Normed:
    epsilon, offset = module.variance_epsilon, module.rocm_moe_offset
    return torch.ops.rocm_moe.vllm_block_norm(x, residual, module.weight, epsilon, offset)


def _fake(x: torch.Tensor, *_: Any) -> Normed:
    return x.new_empty(x.shape), x.new_empty(x.shape)


define_op("vllm_block_norm", block_norm, _fake, tags=(torch.Tag.flexible_layout,))
