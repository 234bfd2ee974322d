"""The reference grouped GEMM. Unlike the other backends, it reads the sizes on the host."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import torch

from ...formats.weight import Weight
from ..linear.torch_backend import blockscale_linear


def group_offsets(group_sizes: torch.Tensor, rows: int) -> torch.Tensor:
    """Return int64 offsets [G + 1]. A negative size counts as 0; groups end at the last row."""
    ends = group_sizes.long().clamp(0, rows).cumsum(0).clamp_max(rows)
    return torch.nn.functional.pad(ends, (1, 0))


def _groups(group_sizes: torch.Tensor, rows: int) -> Iterator[tuple[int, slice]]:
    if not rows:  # every backend leaves this case here, so it must not wait for the GPU
        return iter(())
    bounds = enumerate(pairwise(group_offsets(group_sizes, rows).tolist()))
    return ((group, slice(start, end)) for group, (start, end) in bounds if end > start)


def grouped_gemm(
    x: torch.Tensor, weight: Weight, group_sizes: torch.Tensor, num_cu: int | None
) -> torch.Tensor:
    y = x.new_zeros(len(x), weight.data.shape[1])
    for group, rows in _groups(group_sizes, len(x)):
        y[rows] = blockscale_linear(x[rows], None, weight.expert(group), None, x.dtype)
    return y


def weight_grad(
    dy: torch.Tensor, x: torch.Tensor, group_sizes: torch.Tensor, num_cu: int | None
) -> torch.Tensor:
    grad = x.new_zeros(len(group_sizes), dy.shape[1], x.shape[1])
    with torch.autocast(x.device.type, enabled=False):
        for group, rows in _groups(group_sizes, len(x)):
            grad[group] = dy[rows].float().T @ x[rows].float()
    return grad
