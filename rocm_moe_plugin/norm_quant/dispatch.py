"""Running `norm_quant` on a backend that has already been chosen."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..formats.spec import BLOCK
from ..planning.selection import backend_module
from ..runtime.tensors import dtype_name, launching_on
from .problem import shape_refusal


class Outputs(NamedTuple):
    q: torch.Tensor  # FP8 [M, K]
    scale: torch.Tensor  # fp32 [M, K / 128]
    residual: torch.Tensor | None  # x + residual, if there was one
    normed: torch.Tensor | None  # the 16-bit values that were quantised, if they were asked for


def empty_outputs(
    x: torch.Tensor, fp8: torch.dtype, *, has_residual: bool, column_major: bool, keep_normed: bool
) -> Outputs:
    """Return uninitialised outputs for x [M, K]."""
    m, groups = x.shape[0], x.shape[1] // BLOCK
    strides = (1, m) if column_major else (groups, 1)
    return Outputs(
        x.new_empty(x.shape, dtype=fp8),
        x.new_empty_strided((m, groups), strides, dtype=torch.float32),
        x.new_empty(x.shape) if has_residual else None,
        x.new_empty(x.shape) if keep_normed else None,
    )


def run_norm_quant(
    backend: str,
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    fp8: torch.dtype,
    *,
    column_major: bool = False,
    keep_normed: bool = False,
) -> Outputs:
    """Return RMSNorm(x + residual) * weight in FP8, with a scale for each 128 values of a row.

    x and `residual` are [M, K] with any strides, and are left as they are.
    """
    if reason := operands_refusal(x, residual, weight):
        raise ValueError(f"norm_quant cannot run: {reason}")
    has_residual = residual is not None
    out = empty_outputs(
        x, fp8, has_residual=has_residual, column_major=column_major, keep_normed=keep_normed
    )
    if x.numel():  # on an idle data-parallel rank, HIP would reject the empty grid
        with launching_on(x.device):
            backend_module(__package__, backend).norm_quant(x, residual, weight, epsilon, out)
    return out


def operands_refusal(
    x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor
) -> str | None:
    """Return why these tensors are not operands of `norm_quant`, or None."""
    if x.dim() != 2:
        return f"its input has shape {tuple(x.shape)}, not (M, K)"
    for name, tensor, shape in ("residual", residual, x.shape), ("weight", weight, x.shape[1:]):
        if tensor is not None and (tensor.dtype != x.dtype or tensor.shape != shape):
            return (
                f"its {name} is {tensor.dtype} {tuple(tensor.shape)}, not {x.dtype} {tuple(shape)}"
            )
    return shape_refusal(x.shape[1], dtype_name(x.dtype))
