"""The custom op that a compiled graph calls for the norm before a fused block.

It is given no layer's name, so that vLLM still compiles one graph for all layers alike. The
norm's weight tells it which block follows. Both it and vLLM's norm are traced, and a compile range
keeps one: vLLM's, if ours would never join the gate there.
"""

from __future__ import annotations

import types
from typing import Any

import torch

from ...block.dispatch import Norm
from ..block_norm import BlockNorm, Normed
from . import compile_ranges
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


def forward(norm: BlockNorm, ours: list[int] | None = None) -> Any:
    """Return the method that takes the place of the norm's `forward`, and note its weight.

    With `ours`, other batches' compile ranges get vLLM's norm.
    """
    norms[norm.module.weight.data_ptr()] = norm
    norm.module.rocm_moe_offset, norm.module.rocm_moe_ours = norm.offset, ours
    return types.MethodType(_forward if ours is None else _forward_by_range, norm.module)


def _forward(module: Any, x: torch.Tensor, residual: torch.Tensor) -> Normed:
    epsilon, offset = module.variance_epsilon, module.rocm_moe_offset
    return torch.ops.rocm_moe.vllm_block_norm(x, residual, module.weight, epsilon, offset)


def _forward_by_range(module: Any, x: torch.Tensor, residual: torch.Tensor) -> Normed:
    ours = _forward(module, x, residual)
    if not torch.compiler.is_dynamo_compiling():
        return ours
    vllms = type(module).forward(module, x, residual)  # last, since it may write over its inputs
    return torch.ops.rocm_moe.vllm_norm_by_range(*ours, *vllms, module.rocm_moe_ours)


def _by_range(
    normed: torch.Tensor,
    total: torch.Tensor,
    vllms_normed: torch.Tensor,
    vllms_total: torch.Tensor,
    ours: list[int],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return one norm's results. Inductor drops the other norm, and these copies."""
    if compile_ranges.is_vllms(ours):
        normed, total = vllms_normed, vllms_total
    return normed.clone(), total.clone()


def _fake(x: torch.Tensor, *_: Any) -> Normed:
    return x.new_empty(x.shape), x.new_empty(x.shape)


define_op("vllm_block_norm", block_norm, _fake, tags=(torch.Tag.flexible_layout,))
define_op("vllm_norm_by_range", _by_range, None)
