"""The arguments by which a kernel that is built on `product_tile` reads a weight of any format."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..device import Device
from ..formats.spec import BLOCK_FP8, MXFP4, PLAIN, WeightFormat
from ..formats.weight import Weight
from ..libraries import triton_interprets
from .triton_backend import tile_constants
from .triton_launch import Launch

Constants = dict[str, Any]
MAX_ROW_STRIDE = 1 << 21


class WeightKind(NamedTuple):
    """What the compiled kernel depends on, of a weight."""

    spec: WeightFormat
    dtype: torch.dtype
    layout: str
    small_scales: bool

    @classmethod
    def of(cls, weight: Weight) -> WeightKind:
        small_scales = getattr(weight, "small_scales", False)
        return cls(weight.spec, weight.data.dtype, weight.layout, small_scales)


def product_constants(
    gpu: Device, launch: Launch, kind: WeightKind, *, aligned: bool = True
) -> Constants:
    """Return `product_tile`'s constants. `aligned`: no tile starts inside a scale block."""
    spec = kind.spec
    if spec.is_fp8:
        loop = "block" if spec == BLOCK_FP8 and aligned else "row"
    else:
        loop = "int4" if spec.element == "int4" else spec.name
    decode = "bf16" if gpu.is_nvidia else "fp32"
    if spec == MXFP4 and gpu.arch == "gfx950" and not triton_interprets():
        decode = "scaled"
    return tile_constants(gpu, launch, kind.dtype, kind.layout) | {
        "FORMAT": loop,
        "GROUP": spec.group,
        "SMALL_SCALES": kind.small_scales,
        "DECODE": decode,
        "LANE": _lane(gpu, launch, spec),
    }


def _lane(gpu: Device, launch: Launch, spec: WeightFormat) -> int:
    """Return how many consecutive values along K Triton gives each lane of the matrix unit.

    Results are right with any number; with a wrong one, decoded weights pass through LDS.
    """
    if not gpu.is_nvidia:
        return 8
    rows = launch.block_n if launch.weight_left else launch.block_m
    if gpu.arch == "sm_90" and rows >= 64 and launch.block_m >= 16 and launch.warps >= 4:
        return 2  # wgmma
    return 4 if spec.element == "int4" else 8


def weight_arguments(weight: Weight, constants: Constants) -> tuple[Any, ...]:
    """Return a stack's values, scales and global scales (or None), and their strides.

    Those are the values' between matrices and between rows, and the scales' three.
    """
    data, scale, *global_scale = weight.flatten()[0]
    if not _is_addressable(weight):  # it was built by hand
        data = data.clone(memory_format=torch.contiguous_format)
    if constants["FORMAT"] == "block" or _span(scale) >= 1 << 31:
        scale = scale.contiguous()
    if weight.spec.is_four_bit:
        data = data.view(torch.uint8 if constants["DECODE"] == "scaled" else torch.int32)
    elif not constants["NATIVE"]:
        data = data.view(torch.uint8)
    dense_words = weight.spec.is_four_bit and data.stride(1) == data.shape[2]
    strides = data.stride(0), None if dense_words else data.stride(1), *scale.stride(), 1
    return data, scale, global_scale[0].contiguous() if global_scale else None, *strides[:5]


def _span(stack: torch.Tensor) -> int:
    """Return the offset from a matrix's first element to its last."""
    return sum((n - 1) * step for n, step in zip(stack.shape[1:], stack.stride()[1:], strict=True))


def _is_addressable(weight: Weight) -> bool:
    """Whether the kernels can read the values where they lie, with 32-bit offsets in a tile."""
    data = weight.data
    matrices, rows, columns = data.stride()
    if columns != 1 or rows >= MAX_ROW_STRIDE:
        return False
    if weight.layout != PLAIN:
        return rows == data.shape[2]
    in_words = (matrices | rows | int(data.storage_offset())) * data.itemsize % 4 == 0
    return in_words or weight.spec.is_fp8
