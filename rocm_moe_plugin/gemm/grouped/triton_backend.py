"""Launching our Triton grouped GEMMs."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ... import device
from ...formats import block_fp8, fp4
from ...formats.weight import Weight
from ...tensors import dense, dense_rows
from ..problem import BLOCK
from ..triton_backend import as_operand, quantize, tile_constants
from ..triton_launch import Launch, compiler_options
from .triton_blockscale_kernel import grouped_gemm_blockscale_kernel
from .triton_dense_kernel import grouped_gemm_kernel, weight_grad_kernel
from .triton_fp4_kernel import grouped_gemm_fp4_kernel
from .triton_launch import Tile, blockscale_launch, dense_tile, fp4_tile, weight_grad_tile


class _Call:
    """What every kernel here is told of the groups."""

    def __init__(self, x: torch.Tensor, group_sizes: torch.Tensor, num_cu: int | None) -> None:
        self.gpu, self.sizes, self._num_cu = device.describe(x.device), dense(group_sizes), num_cu
        self.groups, self.m = group_sizes.shape[0], x.shape[0]
        self.rows = -(-self.m // self.groups)
        self.block_g = 1 << self.groups.bit_length()

    def tiles(self, tile: Tile | Launch, n: int) -> int:
        """At most: each group, and the rows past them all, may end in a part of a tile."""
        return min(self.m // tile.block_m + self.groups + 1, self.m) * -(-n // tile.block_n)

    def deal(self, tiles: int) -> tuple[tuple[int], int]:
        """The grid, and each program's turns.

        A program stays on one compute unit. A cap that leaves none free is no cap.
        """
        cap = self._num_cu or tiles
        programs = tiles if self.gpu.is_gpu and cap >= self.gpu.compute_units else min(tiles, cap)
        return (programs,), -(-tiles // programs)

    def constants(self, tile: Tile) -> dict[str, int]:
        blocks = {"BLOCK_M": tile.block_m, "BLOCK_N": tile.block_n, "BLOCK_K": tile.block_k}
        options = {"num_warps": tile.warps, "num_stages": tile.stages, **compiler_options(self.gpu)}
        return blocks | options | {"BLOCK_G": self.block_g}


def grouped_gemm(
    x: torch.Tensor, weight: Weight, group_sizes: torch.Tensor, num_cu: int | None
) -> torch.Tensor:
    call, x = _Call(x, group_sizes, num_cu), dense_rows(x)
    y = x.new_empty((call.m, weight.data.shape[1]))
    _LAUNCHERS[weight.spec.element](call, x, weight, y)
    return y


def _dense(call: _Call, x: torch.Tensor, weight: Weight, y: torch.Tensor) -> None:
    w = weight.data
    if 1 not in w.stride()[1:] or max(w.stride()[1:]) >= 1 << 22:
        w = w.clone(memory_format=torch.contiguous_format)
    tile, (_, n, k) = dense_tile(call.gpu, call.rows), w.shape
    grid, turns = call.deal(call.tiles(tile, n))
    grouped_gemm_kernel[grid](
        x, w, y, call.sizes, call.groups, call.m, n, k, turns, x.stride(0), *w.stride(),
        RAGGED=bool(n % tile.block_n or k % tile.block_k), **call.constants(tile),
    )  # fmt: skip


def _blockscale(
    call: _Call, x: torch.Tensor, w: block_fp8.BlockScaleWeight, y: torch.Tensor
) -> None:
    launch, (_, n, k), x_scale = blockscale_launch(call.gpu, call.rows), w.data.shape, None
    if not launch.quantizes:
        x, x_scale = quantize(x, w.data.dtype, column_major=True)
    grid, turns = call.deal(call.tiles(launch, n))
    constants = tile_constants(call.gpu, launch, w.data.dtype, w.layout)
    grouped_gemm_blockscale_kernel[grid](
        as_operand(x, constants), x_scale, as_operand(w.data, constants), w.scale, y,
        call.sizes, call.groups, call.m, n, k, turns, x.stride(0),
        RAGGED_K=k % BLOCK != 0, BLOCK_G=call.block_g, **constants,
    )  # fmt: skip


def _fp4(call: _Call, x: torch.Tensor, w: fp4.Fp4Weight, y: torch.Tensor) -> None:
    tile, n = fp4_tile(call.gpu, call.rows, x.shape[1]), y.shape[1]
    grid, turns = call.deal(call.tiles(tile, n))
    grouped_gemm_fp4_kernel[grid](
        x, w.data.view(torch.int32), w.scale, w.global_scale, y,
        call.sizes, call.groups, call.m, n, turns, x.stride(0),
        K=x.shape[1], FORMAT=w.format, SMALL_SCALES=w.small_scales,
        BF16_MULTIPLY=call.gpu.is_nvidia, STAGES=tile.stages, **call.constants(tile),
    )  # fmt: skip


_LAUNCHERS: dict[str, Callable[..., None]] = {"16-bit": _dense, "e4m3": _blockscale, "e2m1": _fp4}


def weight_grad(
    dy: torch.Tensor, x: torch.Tensor, group_sizes: torch.Tensor, num_cu: int | None
) -> torch.Tensor:
    call, dy, x = _Call(x, group_sizes, num_cu), dense_rows(dy), dense_rows(x)
    n, k = dy.shape[1], x.shape[1]
    tile = weight_grad_tile(call.gpu, call.groups, n, k)
    grad = x.new_empty((call.groups, n, k))
    grid, turns = call.deal(
        call.groups * -(-n // tile.block_n) * -(-k // (tile.run * tile.block_k))
    )
    weight_grad_kernel[grid](
        dy, x, grad, call.sizes, call.groups, call.m, n, k, turns, dy.stride(0), x.stride(0),
        RUN=tile.run, **call.constants(tile),
    )  # fmt: skip
    return grad
