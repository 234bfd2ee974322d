"""An MoE block's tensors, and running it on a backend that has already been chosen."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from ..experts.shared import Pair
from ..formats.spec import SILU, Activation
from ..formats.weight import Weight
from ..planning.selection import REFERENCE, backend_module
from ..runtime.tensors import launching_on, place
from ..topk.problem import Routing
from .launch import MoeLaunch


class MoeWeights(NamedTuple):
    """References to a block's weights, which are read where they lie."""

    gate: torch.Tensor
    bias: torch.Tensor | None
    w13: Weight
    w2: Weight
    shared: Pair | None = None
    expert_map: torch.Tensor | None = None
    activation: Activation = SILU
    w13_bias: torch.Tensor | None = None
    w2_bias: torch.Tensor | None = None
    gate_bias: torch.Tensor | None = None  # [E], on the logits, where `bias` is on the scores
    shared_gate: torch.Tensor | None = None  # [1, H]: its logit's sigmoid weighs the shared expert
    expert_scale: torch.Tensor | None = None  # [E], on the renormalised weights

    def identity(self) -> Hashable:
        """Return a key that is equal for views of the same bytes as the same block."""
        tensors = self.gate, self.bias, self.expert_map, self.w13_bias, self.w2_bias
        more = self.gate_bias, self.shared_gate, self.expert_scale
        matrices = [each.identity() for each in (self.w13, self.w2, *(self.shared or ()))]
        return *map(place, (*tensors, *more)), *matrices, self.activation

    def views(self) -> MoeWeights:
        return self


class LayerWeights(NamedTuple):
    """An engine's block, whose weights need viewing only when `identity` has changed."""

    identity: Callable[[], Hashable]
    views: Callable[[], MoeWeights]


class Norm(NamedTuple):
    """The RMSNorm before a block. It multiplies by `offset` + `weight`."""

    weight: torch.Tensor
    epsilon: float
    offset: float = 0.0


class Gated(NamedTuple):
    """A block's input, with what its gate's launch would make of it. See `norm_gate`."""

    normed: torch.Tensor
    logits: torch.Tensor | None = None
    q: torch.Tensor | None = None  # for FP8 experts
    q_scale: torch.Tensor | None = None


def run_moe(
    backend: str,
    x: torch.Tensor,
    weights: MoeWeights | LayerWeights,
    routing: Routing,
    padding: torch.Tensor | None = None,
    launch: MoeLaunch | None = None,
    gate_input: torch.Tensor | None = None,
    gated: Gated | None = None,
    *,
    logits: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the block's output for x [T, H]. Rows where the `padding` mask is set are zero.

    The gate reads x, or else `gate_input` [T, H], as far as it has columns. Our kernels skip it if
    x is `gated` already. With `logits` [T, E] there is no gate to run. `out` comes only with
    those, and is contiguous.
    """
    out = x.new_empty(x.shape) if out is None else out
    if x.shape[0]:  # an idle data-parallel rank has none: HIP rejects an empty grid
        options: dict[str, object] = {"launch": launch} if launch else {}
        if gated and backend != REFERENCE:  # which runs the gate itself
            options["gated"] = gated
        if logits is not None:
            options["logits"] = logits
        with launching_on(x.device):
            module = backend_module(__package__, backend)
            gate_input = x if gate_input is None else gate_input
            module.fused_moe(x, gate_input, weights, routing, padding, out, **options)
    return out
