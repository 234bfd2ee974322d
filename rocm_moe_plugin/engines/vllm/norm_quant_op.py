"""The custom op that compiled graphs call for a norm and the quantiser after it.

A graph holds only the key of a plan, which is looked up on every call. So a cached graph is right
whatever this start's self-check finds.
"""

from __future__ import annotations

from typing import Any

import torch

from ...norm_quant.dispatch import Outputs, empty_outputs, run_norm_quant
from ...planning.selection import ENGINE, REFERENCE
from ..plans import step_now
from .custom_ops import define_op

Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def norm_quant(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    fp8: torch.dtype,
    column_major: bool,
    keep_normed: bool,
    plan: str,
) -> Tensors:
    """Return the fields of `Outputs`. One that is absent has no elements."""
    backend = step_now(plan, x.shape[0]).backend
    if backend == ENGINE:  # ours failed its check, and the graph no longer has Inductor's norm
        backend = REFERENCE
    options = {"column_major": column_major, "keep_normed": keep_normed}
    return _tensors(run_norm_quant(backend, x, residual, weight, epsilon, fp8, **options))


def _fake(x: torch.Tensor, residual: object, weight: object, epsilon: float, *rest: Any) -> Tensors:
    fp8, column_major, keep_normed, _ = rest
    options = {"column_major": column_major, "keep_normed": keep_normed}
    return _tensors(empty_outputs(x, fp8, has_residual=residual is not None, **options))


def _tensors(out: Outputs) -> Tensors:
    residual, normed = (out.scale.new_empty(0) if each is None else each for each in out[2:])
    return out.q, out.scale, residual, normed


define_op("vllm_norm_quant", norm_quant, _fake, tags=(torch.Tag.flexible_layout,))
