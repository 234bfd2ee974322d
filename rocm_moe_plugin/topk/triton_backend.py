"""Launching our Triton router."""

from __future__ import annotations

import functools

import torch

from ..runtime import device
from ..runtime.tensors import dense_rows
from .dispatch import empty_outputs
from .kernels import select_experts_kernel
from .problem import Routing

PROGRAMS_PER_CU = 64  # past this, starting a program costs more than looping in one


def select_experts(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    routing: Routing,
    padding: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Route logits [T, E], or the sums of their dense fp32 parts [T, parts, E]."""
    logits, parts = (dense_rows(logits), 1) if logits.dim() == 2 else (logits, logits.shape[1])
    weights, ids = empty_outputs(logits, routing.columns)
    tokens = logits.shape[0]
    programs = min(tokens, PROGRAMS_PER_CU * device.describe(logits.device).compute_units)
    select_experts_kernel[(programs,)](
        logits,
        None if bias is None else bias.contiguous(),
        None if padding is None else padding.contiguous(),
        weights,
        ids,
        tokens,
        logits.stride(0),
        routing.scale,
        routing.shared_weight,
        parts,
        **_constants(routing),
    )
    return weights, ids


@functools.lru_cache(maxsize=256)
def _constants(routing: Routing) -> dict[str, object]:
    return {
        "GROUPS": routing.num_groups,
        "GROUP_SIZE": routing.group_size,
        "KEEP_GROUPS": routing.topk_groups,
        "TOP_K": routing.top_k,
        "SHARED": routing.shared_experts,
        "SCORING": routing.scoring,
        "RENORMALIZE": routing.renormalize,
        "ID_BITS": max(_bits(routing.experts), 1),
        "BLOCK_GROUPS": 1 << _bits(routing.num_groups),
        "BLOCK_MEMBERS": 1 << _bits(routing.group_size),
        "BLOCK_K": 1 << _bits(routing.columns),
        "num_warps": 1,
    }


def _bits(count: int) -> int:
    return (count - 1).bit_length()
