"""What `norm_quant` returns."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..formats.spec import BLOCK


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
