"""Serving the norm before a fused block, whose launch then has the block's gate too.

The norm still returns its result, so the model's code up to the block needs to know nothing of it.
The logits wait here for the block's call, which takes them only if it is given that very result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..block.case import NORM_TOLERANCE
from ..block.dispatch import Gated, LayerWeights, Norm
from ..block.launch import norm_tokens
from ..block.problem import MoeProblem
from ..block.torch_backend import normalized
from ..planning.selection import ENGINE
from ..planning.self_check import worst_row_error
from ..runtime import device
from . import skipped_code
from .block_site import BlockSite
from .plans import step_now

PATH = ".post_attention_layernorm"
Normed = tuple[torch.Tensor, torch.Tensor]  # the norm's result, and the new residual
_waiting: list[tuple[BlockNorm, Gated]] = []  # of the last norm only


def is_as_recorded(site: BlockSite) -> bool:
    """Return whether the norm before a block computes what its family's record says, by trial."""
    try:
        module = site.find(PATH)
        weight, epsilon = module.weight.data, module.variance_epsilon
    except AttributeError:
        return False
    if site.record.norm_offset is None or skipped_code.hooked([module]):
        return False
    if (weight.shape, weight.device) != (site.gate.weight.shape[1:], site.gate.weight.device):
        return False
    rng = torch.Generator(weight.device).manual_seed(0)
    x, residual = weight.new_empty((2, 3, len(weight))).normal_(generator=rng)
    right = normalized(x, residual, Norm(weight, epsilon, site.record.norm_offset))
    found = module(x, residual)
    is_alike = all(part.dtype == weight.dtype for part in found)
    return is_alike and worst_row_error(torch.stack(found), right) <= NORM_TOLERANCE


class BlockNorm:
    """One block's norm. Up to `tokens`, where the block is ours, it runs the gate too."""

    def __init__(self, site: BlockSite, problem: MoeProblem, key: str, block: LayerWeights) -> None:
        self.module, self._key, self._block = site.find(PATH), key, block
        self.stock, self.offset = self.module.forward, problem.norm_offset or 0.0
        self.tokens = norm_tokens(problem, device.describe(self.module.weight.device))

    @classmethod
    def of(cls, site: BlockSite, problem: MoeProblem, *rest: Any) -> BlockNorm | None:
        """Return a block's norm, unless it joins the gate at no batch size."""
        joins = norm_tokens(problem, device.describe(site.gate.weight.device))
        return cls(site, problem, *rest) if joins else None

    def joins(self, tokens: int) -> bool:
        return 0 < tokens <= self.tokens and step_now(self._key, tokens).backend != ENGINE

    def with_gate(self, x: torch.Tensor, residual: torch.Tensor) -> Normed:
        from ..block.norm import norm_gate

        norm = Norm(self.module.weight.data, self.module.variance_epsilon, self.offset)
        gated, total = norm_gate(x, residual, norm, self._block.views())
        _waiting[:] = [(self, gated)]
        return gated.normed, total

    def gated(self, x: torch.Tensor) -> Gated | None:
        """Return what the last norm left for the block, if that norm was this one and gave x."""
        owner, gated = _waiting.pop() if _waiting else (None, None)
        is_ours = owner is self and gated is not None and x.is_set_to(gated.normed)
        return gated if is_ours else None

    def then(
        self, block: Callable[[torch.Tensor], Any], x: torch.Tensor, norm: Callable[..., Normed]
    ) -> Callable[[], Any]:
        """Return a call for the race: `block`, behind `norm` where ours may join the gate."""
        if len(x) > self.tokens:
            return lambda: block(x)
        own, residual = x.clone(), x.clone()  # an engine's norm writes over both
        return lambda: block(norm(own, residual)[0])
