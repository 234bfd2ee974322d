"""A 4-bit weight, NVFP4 or MXFP4, its values kept as checkpoints store them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import torch

from ..runtime.tensors import FLOATS, check_tensor, dense
from .draw import Draw
from .mx_layout import plain_scales, plain_values, scales_by_matrix, shuffle_scales
from .spec import FORMATS, PLAIN, WeightFormat
from .weight import Parts, Weight, check_layout, check_unshuffled, column_major, nibbles, viewed

SCALE_TYPES = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.float8_e8m0fnu}
_BYTES = (torch.uint8, torch.int8)
_SMALL_SCALES = range(127 - 64, 127 + 33)  # e8m0 bytes
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True, eq=False)
class Fp4Weight(Weight):
    """e2m1 values with a scale for each 16 (NVFP4) or 32 (MXFP4). See `prepare_fp4_weight`.

    `small_scales` saves the MXFP4 kernel a multiplication. It is exact for scales from 2^-64 to
    2^32, as any trained model's are. With it, smaller ones may count as 0, and larger as infinite.

    An engine's MXFP4 has one of `mx_layout`'s layouts where aiter may read it too. `from_parts`
    leaves `small_scales` off for those, since gfx950 gains nothing by it.
    """

    data: torch.Tensor  # uint8 [G, N, K / 2]: two values a byte, the earlier in the low bits
    scale: torch.Tensor  # uint8 [G, N, K / group]: the bytes of the format's scale type
    global_scale: torch.Tensor | None  # fp32 [G], or [G, 2] for the gate's and up rows; None is 1
    format: str
    small_scales: bool = False
    layout: str = PLAIN
    DTYPES: ClassVar = {"data": (torch.uint8,), "scale": (torch.uint8,), "global_scale": FLOATS}

    def __post_init__(self) -> None:
        _check_format(self.format)
        check_layout(self.layout, self.spec.layouts)

    @property
    def spec(self) -> WeightFormat:
        return FORMATS[self.format]

    @property
    def global_scales(self) -> int:
        is_tensor = isinstance(self.global_scale, torch.Tensor)
        return 2 if is_tensor and self.parts()["global_scale"].dim() == self.data.dim() - 1 else 1

    @classmethod
    def from_parts(
        cls, spec: WeightFormat, parts: Parts, layout: str, small_scales: bool
    ) -> Fp4Weight:
        data, scale = (viewed(parts[name], torch.uint8) for name in spec.parts[:2])
        scale, is_small = scales_by_matrix(scale, data, layout), small_scales and layout == PLAIN
        return cls(data, scale, parts.get("global_scale"), spec.name, is_small, layout)

    @classmethod
    def sample(cls, spec: WeightFormat, draw: Draw) -> Fp4Weight:
        data = draw.values(draw.k // 2)
        if spec.name == "mxfp4":
            scale = draw.scale_bytes(spec, keep=1).add_(125 + draw.exponent)
            parts: Parts = {"data": data, "scale": shuffle_scales(scale, draw.layout)}
            return cls.from_parts(spec, parts, draw.layout, small_scales=True)
        each = data.new_full((draw.experts,), 2.0 ** (draw.exponent - 2), dtype=torch.float32)
        if draw.projections == 2:  # as engines load them
            each = torch.stack([each, each / 2], 1)
        return cls(data, draw.scale_bytes(spec, keep=0x0F, force=0x30), each, spec.name)  # near 1

    def dequantize(self) -> torch.Tensor:
        values = self.data.new_tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32)
        codes = nibbles(plain_values(self.data, self.layout))
        groups = values[codes.int()].unflatten(-1, (-1, self.spec.group))
        scale = plain_scales(self.scale, self.layout, groups.shape[-2])
        scale = scale.view(SCALE_TYPES[self.format]).float()
        if self.global_scale is not None:
            factor = self.global_scale.reshape(*scale.shape[:-2], -1, 1, 1)
            scale = (scale.unflatten(-2, (self.global_scales, -1)) * factor).flatten(-3, -2)
        return (groups * scale[..., None]).flatten(-2)


def prepare_fp4_weight(
    packed: torch.Tensor,
    scale: torch.Tensor,
    *,
    format: str,
    global_scale: torch.Tensor | float | None = None,
) -> Fp4Weight:
    """Prepare a checkpoint's e2m1 weights, `packed` [G, N, K / 2], which are shared if dense.

    `packed` is uint8, int8 or float4_e2m1fn_x2, and may have its last dimension cut into scale
    groups, as gpt-oss has: [G, N, K / 32, 16]. `scale` is [G, N, K / 16] in e4m3fn for "nvfp4" and
    [G, N, K / 32] in e8m0 for "mxfp4", not swizzled; uint8 or int8 stands for either.
    `global_scale`, one number or one for each of the G, multiplies: it is ModelOpt's
    `weight_scale_2`, or one over compressed-tensors' `weight_global_scale`.
    """
    _check_format(format)
    group = FORMATS[format].group or 0
    check_tensor("packed", packed, (*_BYTES, torch.float4_e2m1fn_x2))
    data = packed.detach().view(torch.uint8)
    if data.dim() == 4 and 2 * data.shape[3] == group:
        data = data.flatten(2)
    if data.dim() != 3 or 0 in data.shape or 2 * data.shape[2] % group:
        raise ValueError(
            f"packed must have shape (G, N, K / 2), none of them 0 and K a multiple of {group}; "
            f"got {tuple(packed.shape)}"
        )
    check_unshuffled("packed", packed)
    count, n, half_k = data.shape
    grid = (count, n, 2 * half_k // group)
    check_tensor("scale", scale, (SCALE_TYPES[format], *_BYTES), shape=grid, device=data.device)
    scale = scale.detach().view(torch.uint8)
    global_scale = _for_each_group(global_scale, count, data.device)
    small_scales = _has_small_scales(scale, format)
    return Fp4Weight(dense(data), column_major(scale), global_scale, format, small_scales)


def _check_format(format: object) -> None:
    if not isinstance(format, str) or format not in SCALE_TYPES:
        raise ValueError(f"format must be one of {', '.join(SCALE_TYPES)}; got {format!r}")


def _has_small_scales(scale: torch.Tensor, format: str) -> bool:
    """Return `Fp4Weight.small_scales`. Raise on a NaN, which kernels read as a number."""
    if scale.is_meta:
        return format == "mxfp4"
    nan = 0x7F if format == "nvfp4" else 0xFF
    if int((scale & nan).max()) == nan:
        where = ((scale & nan) == nan).nonzero()[0].tolist()
        raise ValueError(f"scale must be finite; got NaN (byte {nan:#x}) at {where}")
    return format == "mxfp4" and are_small_scales(scale)


def are_small_scales(scale: torch.Tensor) -> bool:
    """Return whether MXFP4 scale bytes all lie where `Fp4Weight.small_scales` is exact."""
    if scale.is_meta:
        return True
    smallest = int((scale - 1).min()) + 1  # byte 0, which pads with zeros, wraps round
    return int(scale.max()) < _SMALL_SCALES.stop and smallest >= _SMALL_SCALES.start


def _for_each_group(
    global_scale: torch.Tensor | float | None, groups: int, where: torch.device
) -> torch.Tensor:
    value = 1.0 if global_scale is None else global_scale
    if isinstance(value, Real):
        if not math.isfinite(value):
            raise ValueError(f"global_scale must be finite; got {value}")
        return torch.full((groups,), float(value), dtype=torch.float32, device=where)
    check_tensor("global_scale", value, FLOATS)
    tensor = torch.as_tensor(value).detach()
    if tensor.numel() != 1 and not tensor.numel() == len(tensor) == groups:
        raise ValueError(
            f"global_scale must be one number, or one for each of the {groups} groups; "
            f"got shape {tuple(tensor.shape)}"
        )
    tensor = tensor.to(torch.float32).reshape(-1)
    if not tensor.is_meta and not tensor.isfinite().all():
        raise ValueError(f"global_scale must be finite; got {tensor[~tensor.isfinite()][0].item()}")
    return tensor.to(where).expand(groups).clone()
