"""Launching our Triton router."""

from __future__ import annotations

import functools

import torch

from ..kernels.bound import Bindings, Bound, traits
from ..runtime import device
from ..runtime.tensors import dense_rows
from .dispatch import empty_outputs
from .kernels import select_experts_kernel
from .problem import Routing

PROGRAMS_PER_CU = 64  # past this, starting a program costs more than looping in one
_bindings = Bindings()


def select_experts(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    routing: Routing,
    padding: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Route logits [T, E], or the sums of their dense fp32 parts [T, parts, E]."""
    logits, parts = (dense_rows(logits), 1) if logits.dim() == 2 else (logits, logits.shape[1])
    weights, ids = empty_outputs(logits, routing.columns)
    bias = None if bias is None else bias.contiguous()
    padding = None if padding is None else padding.contiguous()
    key = (
        logits.get_device(), routing, parts, logits.stride(0),
        traits(logits), traits(bias), traits(padding),
    )  # fmt: skip
    bind, tokens = functools.partial(_Router, logits, parts, routing), logits.shape[0]
    operands = logits, bias, padding, weights, ids
    _bindings.call(key, 4 * tokens * routing.columns, bind, operands, tokens)
    return weights, ids


class _Router(Bound):
    def __init__(self, logits: torch.Tensor, parts: int, routing: Routing) -> None:
        super().__init__()
        self._programs = PROGRAMS_PER_CU * device.describe(logits.device).compute_units
        self._kernel = self.kernel(
            select_experts_kernel,
            token_stride=logits.stride(0),
            scale=routing.scale,
            shared_weight=routing.shared_weight,
            PARTS=parts,
            **_constants(routing),
        )

    def __call__(self, operands: tuple[torch.Tensor | None, ...], tokens: int) -> None:
        self._kernel(min(tokens, self._programs), 1, *operands, tokens)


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
