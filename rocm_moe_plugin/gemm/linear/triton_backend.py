"""Launching our Triton GEMM."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ...formats.block_fp8 import BlockScaleWeight
from ...formats.spec import BLOCK_FP8, BPRESHUFFLE
from ...kernels.bound import Bindings, Bound, traits
from ...kernels.launch import Launch, compiler_options
from ...kernels.product import WeightKind, tile_constants
from ...runtime import device
from ...runtime.tensors import dense_rows, dtype_name
from ..counters import split_k_counters
from ..operands import Quantizer, allocator, as_operand, quantize
from .kernels import blockscale_linear_kernel, linear_gemv_kernel
from .launch import bucket, launch_settings

__all__ = ["blockscale_linear", "quantize"]

_bindings = Bindings()


def blockscale_linear(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    weight: BlockScaleWeight,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    launch: Launch | None = None,
) -> torch.Tensor:
    x, w, bias = dense_rows(x), weight.data, None if bias is None else bias.contiguous()
    m, (n, k) = x.shape[0], w.shape
    key = (
        x.get_device(), w.get_device(), bucket(m), n, k, x.stride(), w.stride(), weight.layout,
        out_dtype, launch,
        traits(x), traits(x_scale), traits(w), traits(weight.scale), traits(bias),
    )  # fmt: skip
    bind = functools.partial(_Linear, x, x_scale is not None, weight, launch)
    largest = 4 * m * (n + k)
    return _bindings.call(key, largest, bind, x, x_scale, w, weight.scale, bias, m, out_dtype)


class _Linear(Bound):
    """A linear for one bucket of batch sizes: a quantiser if it needs one, the GEMM, and a sum."""

    def __init__(
        self, x: torch.Tensor, quantized: bool, weight: BlockScaleWeight, launch: Launch | None
    ) -> None:
        super().__init__()
        gpu, (n, k), fp8 = device.describe(x.device), weight.data.shape, weight.data.dtype
        options = {"shuffled": weight.layout == BPRESHUFFLE, "quantized": quantized}
        launch = launch or launch_settings(gpu, bucket(len(x)), n, k, **options)
        tile = tile_constants(gpu, launch, WeightKind(BLOCK_FP8, dtype_name(fp8), weight.layout))
        self._launch, self._native, self._n, self._k = launch, tile.NATIVE, n, k
        self._empty = allocator(x.device)
        self._quantize = None if quantized or launch.quantizes else Quantizer(self, x, k, fp8)

        fixed = {"N": n, "K": k, "T": tile, **compiler_options(gpu, launch)}
        fixed |= {"x_stride": k if self._quantize else x.stride(0)}
        fixed |= {"w_stride": weight.data.stride(0)}
        if launch.gemv:
            columns = 1 << (launch.block_n // launch.splits - 1).bit_length()
            fixed |= {"CHUNKS": launch.splits, "BLOCK_COLUMNS": columns}
            self._gemm = self.kernel(linear_gemv_kernel, **fixed)
            return
        fixed |= {"RAGGED_K": k % launch.block_k != 0, "SPLITS": launch.splits}
        fixed |= {"GROUP_M": launch.group_m, "NUM_XCDS": gpu.num_xcds}
        self._gemm = self.kernel(blockscale_linear_kernel, SUMS=False, **fixed)
        if launch.splits > 1 and launch.sums_apart:
            self._sum = self.kernel(blockscale_linear_kernel, SUMS=True, **fixed)

    def __call__(
        self, x: Any, x_scale: Any, w: Any, w_scale: Any, bias: Any, m: int, out_dtype: torch.dtype
    ) -> torch.Tensor:
        launch, quantize = self._launch, self._quantize
        y = self._empty((m, self._n), (self._n, 1), out_dtype)
        out: Any
        if self._is_sealed:  # the launcher asks the driver about each tensor, but not an address
            x, w, out = x.data_ptr(), w.data_ptr(), y.data_ptr()
        else:
            x, w, out = as_operand(x, self._native), as_operand(w, self._native), y
        if quantize and self._is_sealed:  # what `scratch` does, in a third of its time
            scales_at = (m * self._k + 255) & -256
            owner = self._empty((scales_at + 4 * m * quantize.blocks,), (1,), torch.uint8)
            q = owner.data_ptr()
            quantize(x, q, x_scale := q + scales_at, m, 1, m)
            x, strides = q, (1, m)
        elif quantize:
            buffers = (m * self._k, quantize.dtype), (m * quantize.blocks, torch.float32)
            _, q, x_scale = self.scratch(y, *buffers)
            quantize(x, q, x_scale, m, 1, m)
            x, strides = q.view(w.dtype) if self._native else q, (1, m)
        else:
            strides = (0, 0) if x_scale is None else x_scale.stride()
        operands = x, x_scale, w, w_scale, bias, out
        if launch.gemv:
            self._gemm(-(-self._n // (launch.block_n // launch.splits)), m, *operands, *strides)
            return y

        tiles, partials, counters = launch.tiles(m, self._n), None, None
        if launch.splits > 1:
            size = tiles * launch.splits * launch.block_m * launch.block_n
            _parts_owner, partials = self.scratch(y, (size, torch.float32))
            counters = None if launch.sums_apart else split_k_counters(tiles, partials, y)
        self._gemm(tiles, launch.splits, *operands, partials, counters, m, *strides)
        if partials is not None and counters is None:
            self._sum(tiles, 1, *operands, partials, None, m, *strides)
        return y
