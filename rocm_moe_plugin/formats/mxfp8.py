"""An MXFP8 weight: e4m3 values, with a power of two for each 32 of a row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch

from ..runtime.tensors import check_tensor, dense
from .draw import Draw
from .fp8 import E8M0, FP8_LIMITS, sample_fp8, scale_to_fp32, to_native_fp8
from .mx_layout import plain_scales, plain_values, scales_by_matrix, shuffle_scales
from .spec import MXFP8, PLAIN, WeightFormat
from .weight import Parts, Weight, check_layout, check_matrices, viewed


@dataclass(frozen=True, eq=False)
class Mxfp8Weight(Weight):
    """FP8 `data` [..., N, K] and e8m0 `scale` [..., N, K / 32]. See `prepare_mxfp8_weight`.

    That gives the plain layout. An engine's weight has one of `mx_layout`'s where aiter reads it.
    """

    data: torch.Tensor
    scale: torch.Tensor
    layout: str = PLAIN
    spec = MXFP8
    DTYPES: ClassVar = {"data": tuple(FP8_LIMITS), "scale": (torch.uint8,)}

    def __post_init__(self) -> None:
        check_layout(self.layout, MXFP8.layouts)

    def dequantize(self) -> torch.Tensor:
        groups = plain_values(self.data, self.layout).float().unflatten(-1, (-1, MXFP8.group))
        scale = plain_scales(self.scale, self.layout, groups.shape[-2])
        return groups.mul_(scale_to_fp32(scale)[..., None]).flatten(-2)

    @classmethod
    def from_parts(
        cls, spec: WeightFormat, parts: Parts, layout: str, small_scales: bool
    ) -> Mxfp8Weight:
        data, scale = parts["data"], viewed(parts["scale"], torch.uint8)
        return cls(data, scales_by_matrix(scale, data, layout), layout)

    @classmethod
    def sample(cls, spec: WeightFormat, draw: Draw) -> Mxfp8Weight:
        data, scale = sample_fp8(spec, draw)
        scale = _exponents(scale)  # frees the fp32 ones before the shuffle copies
        return cls(data, shuffle_scales(scale, draw.layout), draw.layout)

    def to(self, device: torch.device | str | int) -> Mxfp8Weight:
        scale = self.scale.to(device)
        data, converted = to_native_fp8(self.data.to(device), scale)
        scale = scale if data.dtype == self.data.dtype else _exponents(converted)
        return Mxfp8Weight(data, scale, self.layout)


def _exponents(powers_of_two: torch.Tensor) -> torch.Tensor:
    return powers_of_two.to(torch.float8_e8m0fnu).view(torch.uint8)


def prepare_mxfp8_weight(weight: torch.Tensor, scale: torch.Tensor) -> Mxfp8Weight:
    """Prepare a checkpoint's e4m3 `weight` [E, N, K] and its `scale` [E, N, K / 32], not swizzled.

    `scale` is e8m0, or uint8 that stands for it. The weight is converted to its GPU's FP8 type.
    The inputs are never written to, and are shared, not copied, where nothing has to change.
    """
    check_tensor("weight", weight, FP8_LIMITS)
    check_matrices("weight", weight, "K")
    *stack, n, k = weight.shape
    if k % MXFP8.size_step:
        raise ValueError(f"weight's K must be a multiple of {MXFP8.size_step}; got {k}")
    grid = *stack, *MXFP8.scale_shape(n, k)
    check_tensor("scale", scale, E8M0, shape=grid, device=weight.device)
    return Mxfp8Weight(dense(weight), dense(scale.detach().view(torch.uint8))).to(weight.device)
