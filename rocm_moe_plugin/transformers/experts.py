"""The forward pass of a module that transformers' `use_experts_implementation` has decorated."""

from __future__ import annotations

from typing import Any

import torch
from transformers.activations import ACT2CLS
from transformers.integrations import moe

from ..experts.training.picks import SortedPicks
from ..runtime.gradients import autocast
from ..runtime.tensors import FLOATS, HALVES, INTEGERS, check_tensor


def experts_forward(
    self: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Return each token's weighted sum of its experts, with the module's own activation.

    An index past the last expert, which marks another rank's, adds exactly zero.
    """
    first = "gate_up_proj" if self.has_gate else "up_proj"
    (up, up_bias), (down, down_bias) = _projection(self, first), _projection(self, "down_proj")
    _check_inputs(up, hidden_states, top_k_index, top_k_weights)

    picks = SortedPicks(top_k_index, up.shape[0], None)
    rows = picks.linear(picks.spread(hidden_states.to(up.dtype)), up, up_bias)
    if not self.has_gate:
        rows = self.act_fn(rows)
    else:
        rows = picks.silu_gate(rows) if _has_plain_silu(self) else self._apply_gate(rows)
    rows = picks.linear(rows.to(down.dtype), down, down_bias)
    if getattr(self, "has_post_expert_norm", False):  # older releases have no such models
        rows = self._apply_post_expert_norm(rows, picks.experts.long().clamp(max=up.shape[0] - 1))
    return picks.combine(rows, top_k_weights).to(hidden_states.dtype)


def _projection(experts: Any, name: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return a weight as [E, N, K] in 16 bits, and its bias."""
    weight = autocast(getattr(experts, name))
    if weight.dtype not in HALVES:
        raise TypeError(
            f'experts_implementation="rocm_moe" needs bfloat16 or float16 experts, but {name} is '
            f"{weight.dtype}. Load the model with dtype=torch.bfloat16, or use torch.autocast."
        )
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    return weight.mT if experts.is_transposed else weight, bias


def _check_inputs(
    up: torch.Tensor, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> None:
    check_tensor("hidden_states", x, FLOATS, device=up.device)
    if x.dim() != 2 or x.shape[1] != up.shape[2]:
        raise ValueError(
            f"hidden_states must have shape (tokens, {up.shape[2]}); got {tuple(x.shape)}"
        )
    check_tensor("top_k_index", ids, INTEGERS, device=up.device)
    if ids.dim() != 2 or ids.shape[0] != x.shape[0] or ids.shape[1] == 0:
        raise ValueError(
            f"top_k_index must have shape ({x.shape[0]}, k) with k > 0; got {tuple(ids.shape)}"
        )
    check_tensor("top_k_weights", weights, FLOATS, shape=ids.shape, device=up.device)


def _has_plain_silu(experts: Any) -> bool:
    """Return whether the module's gate is transformers' own silu(gate) * up, which we fuse."""
    gate = getattr(experts._apply_gate, "__func__", None)
    is_default = gate is not None and gate is getattr(moe, "_default_apply_gate", None)
    return is_default and type(experts.act_fn) in _SILU


_SILU = ACT2CLS["silu"], torch.nn.SiLU
