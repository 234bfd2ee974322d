"""Launching our Triton router."""

from __future__ import annotations

from typing import Any

import torch

from ..kernels.bound import Bindings, Bound, traits
from ..runtime import device
from ..runtime.tensors import dense_rows
from .dispatch import empty_outputs
from .kernels import Router, RouterConstants, select_experts_kernel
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

    def bind() -> Bound:
        return BoundRouter(logits.device, router_constants(routing, parts))

    numbers = logits.stride(0), routing.scale, routing.shared_weight
    router = Router(logits, bias, None, weights, ids, *numbers)
    _bindings.call(key, ids.nbytes, bind, router, padding, logits.shape[0])
    return weights, ids


class BoundRouter(Bound):
    def __init__(self, where: torch.device, constants: RouterConstants) -> None:
        super().__init__()
        self._programs = PROGRAMS_PER_CU * device.describe(where).compute_units
        self._kernel = self.kernel(select_experts_kernel, R=constants, num_warps=1)

    def __call__(self, router: Router, padding: Any, tokens: int) -> None:
        self._kernel(min(tokens, self._programs), 1, router, padding, tokens)


def router_constants(routing: Routing, parts: int = 1, *, gated: bool = False) -> RouterConstants:
    return RouterConstants(
        PARTS=parts,
        GROUPS=routing.num_groups,
        GROUP_SIZE=routing.group_size,
        KEEP_GROUPS=routing.topk_groups,
        TOP_K=routing.top_k,
        SHARED=routing.shared_experts,
        GATED=gated,
        SCORING=routing.scoring,
        RENORMALIZE=routing.renormalize,
        ID_BITS=max(_bits(routing.experts), 1),
        BLOCK_GROUPS=1 << _bits(routing.num_groups),
        BLOCK_MEMBERS=1 << _bits(routing.group_size),
        BLOCK_K=1 << _bits(routing.columns),
    )


def _bits(count: int) -> int:
    return (count - 1).bit_length()
