"""Launching our Triton grouped GEMMs."""

from __future__ import annotations

import torch

from ...formats.spec import UNQUANTIZED
from ...formats.weight import Weight
from ...kernels.cdna_convert import link_options
from ...kernels.launch import Launch, compiler_options
from ...kernels.product import tile_constants
from ...runtime import device
from ...runtime.tensors import dense, dense_rows
from ..operands import as_operand, kind_of, quantize, weight_arguments
from .groups import Groups, is_ragged
from .kernels import grouped_gemm_kernel, grouped_gemm_quantized_kernel, weight_grad_kernel
from .launch import quantized_launch, unquantized_launch, weight_grad_launch


class _Groups(Groups):
    def __init__(self, x: torch.Tensor, group_sizes: torch.Tensor, num_cu: int | None) -> None:
        super().__init__(device.describe(x.device), group_sizes.shape[0], x.shape[0], num_cu)
        self.arguments = dense(group_sizes), self.count, self.m


def grouped_gemm(
    x: torch.Tensor,
    weight: Weight,
    group_sizes: torch.Tensor,
    num_cu: int | None,
    launch: Launch | None = None,
) -> torch.Tensor:
    groups, x = _Groups(x, group_sizes, num_cu), dense_rows(x)
    y = x.new_empty((groups.m, weight.shape[1]))
    if weight.spec == UNQUANTIZED:
        launch = launch or unquantized_launch(groups.gpu, groups.mean_rows)
        _unquantized(groups, launch, x, weight.data, y)
    else:
        launch = launch or quantized_launch(groups.gpu, weight.spec, groups.mean_rows, x.shape[1])
        _quantized(groups, launch, x, weight, y)
    return y


def _unquantized(
    groups: _Groups, launch: Launch, x: torch.Tensor, w: torch.Tensor, y: torch.Tensor
) -> None:
    if 1 not in w.stride()[1:] or max(w.stride()[1:]) >= 1 << 22:
        w = w.clone(memory_format=torch.contiguous_format)
    _, n, k = w.shape
    grid, each = groups.grid_for(groups.tiles(launch, n))
    grouped_gemm_kernel[grid](
        x, w, y, *groups.arguments, n, k, each, x.stride(0), *w.stride(),
        RAGGED=is_ragged(launch, n, k), **groups.constants(launch),
    )  # fmt: skip


def _quantized(
    groups: _Groups, launch: Launch, x: torch.Tensor, w: Weight, y: torch.Tensor
) -> None:
    (_, n, k), x_scale = w.shape, None
    if w.spec.quantizes_inputs:
        x, x_scale = quantize(x, w.data.dtype, column_major=True)
    grid, each = groups.grid_for(groups.tiles(launch, n))
    tile = tile_constants(groups.gpu, launch, kind_of(w))
    grouped_gemm_quantized_kernel[grid](
        as_operand(x, tile.NATIVE), x_scale, *weight_arguments(w, tile), y,
        *groups.arguments, n, each, x.stride(0), K=k, BLOCK_G=groups.block_g, T=tile,
        **compiler_options(groups.gpu, launch), **link_options(tile),
    )  # fmt: skip


def weight_grad(
    dy: torch.Tensor, x: torch.Tensor, group_sizes: torch.Tensor, num_cu: int | None
) -> torch.Tensor:
    groups, dy, x = _Groups(x, group_sizes, num_cu), dense_rows(dy), dense_rows(x)
    n, k = dy.shape[1], x.shape[1]
    launch, run = weight_grad_launch(groups.gpu, groups.count, n, k)
    grad = x.new_empty((groups.count, n, k))
    grid, each = groups.grid_for(groups.weight_grad_tiles(launch, run, n, k))
    weight_grad_kernel[grid](
        dy, x, grad, *groups.arguments, n, k, each, dy.stride(0), x.stride(0),
        RUN=run, **groups.constants(launch),
    )  # fmt: skip
    return grad
