"""Torch tensors as the shared kernels take them: quantised inputs, and weights of any format."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..formats.spec import PLAIN, blocks
from ..formats.weight import Weight, column_major
from ..kernels.bound import Bindings, Bound, traits
from ..kernels.operands import Tile
from ..kernels.product import WeightKind
from ..kernels.quantize import quantize_kernel
from ..runtime import device
from ..runtime.tensors import dense_rows, dtype_name

Constants = dict[str, Any]
MAX_ROW_STRIDE = 1 << 21

QUANTIZE_ROWS = 16
_bindings = Bindings()


def kind_of(weight: Weight) -> WeightKind:
    rows = weight.data.shape[-2] if weight.spec.shuffles_scales(weight.layout) else 0
    return WeightKind(
        weight.spec, dtype_name(weight.data.dtype), weight.layout, weight.small_scales, rows
    )


def weight_arguments(weight: Weight, tile: Tile) -> tuple[Any, ...]:
    """Return a stack's values, scales, global scales and zero points, and five strides.

    A part that the weight lacks is None. The strides are the values' between matrices and between
    rows, and the scales' three. Zero points are dense: int32 [E, groups, N / 8].
    """
    parts = weight.parts()
    data, scale, global_scale = weight.data, parts.get("scale"), parts.get("global_scale")
    if not _is_addressable(weight):  # it was built by hand
        data = data.clone(memory_format=torch.contiguous_format)
    must_be_dense = tile.FORMAT == "block" or weight.spec.shuffles_scales(weight.layout)
    if scale is not None and (must_be_dense or _span(scale) >= 1 << 31):
        scale = scale.contiguous()
    if weight.spec.is_packed:
        data = data.view(torch.int32)
    data = as_operand(data, tile.NATIVE)
    dense_words = weight.spec.is_packed and data.stride(1) == data.shape[2]
    scale_strides = (0, 0, 0) if scale is None else (*scale.stride(), 1)[:3]
    strides = data.stride(0), None if dense_words else data.stride(1), *scale_strides
    global_scale = None if global_scale is None else global_scale.contiguous()
    return data, scale, global_scale, zero_words(weight), *strides


def zero_words(weight: Weight) -> torch.Tensor | None:
    """Return a weight's zero points as kernels read them. Only a hand-built one's are copied."""
    zero = weight.parts().get("zero")
    return None if zero is None else column_major(zero).mT.flatten().view(torch.int32)


def _span(stack: torch.Tensor) -> int:
    """Return the offset from a matrix's first element to its last."""
    return sum((n - 1) * step for n, step in zip(stack.shape[1:], stack.stride()[1:], strict=True))


def _is_addressable(weight: Weight) -> bool:
    """Whether the kernels can read the values where they lie, with 32-bit offsets in a tile."""
    data = weight.data
    matrices, rows, columns = data.stride()
    if columns != 1 or rows >= MAX_ROW_STRIDE:
        return False
    if weight.layout != PLAIN and rows != data.shape[2]:
        return False
    in_words = (matrices | rows | int(data.storage_offset())) * data.itemsize % 4 == 0
    return in_words or not weight.spec.is_packed


def quantize(
    x: torch.Tensor, dtype: torch.dtype, *, column_major: bool = False, gated: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise x [M, K] or, if `gated`, silu(x[:, :K]) * x[:, K:] of x [M, 2K]."""
    x = dense_rows(x)
    m, k = x.shape[0], x.shape[1] // (2 if gated else 1)
    q = x.new_empty((m, k), dtype=dtype)
    strides = (1, m) if column_major else (blocks(k), 1)
    scale = x.new_empty_strided((m, blocks(k)), strides, dtype=torch.float32)
    if m and k:
        key = x.get_device(), k, x.stride(0), dtype, gated, traits(x)
        bind = functools.partial(_Quantize, x, k, dtype, gated)
        _bindings.call(key, 4 * m * k, bind, x, q, scale, m, *strides)
    return q, scale


class _Quantize(Bound):
    def __init__(self, x: torch.Tensor, k: int, dtype: torch.dtype, gated: bool) -> None:
        super().__init__()
        self._quantize = Quantizer(self, x, k, dtype, gated=gated)

    def __call__(self, x: torch.Tensor, q: torch.Tensor, *rest: Any) -> None:
        self._quantize(x, as_operand(q, self._quantize.dtype != torch.uint8), *rest)


class Quantizer:
    """The quantiser's launch as a part of a bound call, for rows of K values like those of x."""

    def __init__(
        self, bound: Bound, x: torch.Tensor, k: int, dtype: torch.dtype, *, gated: bool = False
    ) -> None:
        constants = conversion(device.describe(x.device), dtype)
        self.dtype, self.blocks = dtype if constants["NATIVE"] else torch.uint8, blocks(k)
        self._kernel = bound.kernel(
            quantize_kernel,
            K=k,
            x_stride=x.stride(0),
            GATED=gated,
            BLOCK_M=QUANTIZE_ROWS,
            **constants,
        )

    def __call__(self, x: torch.Tensor, q: Any, scale: Any, m: int, *scale_strides: int) -> None:
        self._kernel(-(-m // QUANTIZE_ROWS) * self.blocks, 1, x, q, scale, m, *scale_strides)


@functools.cache
def conversion(gpu: device.Device, dtype: torch.dtype) -> dict[str, object]:
    """Return the constants of a kernel that makes FP8 and does not multiply it."""
    fp8 = dtype_name(dtype)
    # Triton converts in software for Radeons, at several times the cost of our conversion.
    return {"FP8": fp8, "NATIVE": gpu.has_fp8_matmul(fp8) and (gpu.is_cdna or not gpu.is_amd)}


def allocator(where: torch.device) -> Callable[..., torch.Tensor]:
    """Return a function from a shape, strides and a type to an empty tensor on the current device.

    It is the one that Inductor's code calls, which skips the dispatcher and most of its time.
    """
    if direct := getattr(torch._C._dynamo.guards, f"_empty_strided_{where.type}", None):
        return direct
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=where
    )


def as_operand(tensor: torch.Tensor, native: object) -> torch.Tensor:
    """Return a tensor as a kernel takes it: FP8 as bytes, unless the GPU has a `native` FP8."""
    return tensor if native or tensor.itemsize > 1 else tensor.view(torch.uint8)
