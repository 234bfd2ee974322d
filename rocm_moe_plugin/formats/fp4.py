"""A 4-bit weight, NVFP4 or MXFP4, its values kept as checkpoints store them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

import torch

from ..tensors import FLOATS, check_tensor, dense
from .spec import FORMATS, WeightFormat
from .weight import Weight

SCALE_TYPES = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.float8_e8m0fnu}
_E8M0_TWO = 128
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True, eq=False)
class Fp4Weight(Weight):
    """Make one with `prepare_fp4_weight`."""

    data: torch.Tensor  # uint8 [G, N, K / 2]: two e2m1 values a byte, the earlier in the low bits
    # uint8 [G, N, K / block], the bytes of the format's scale type. It is dense along N, so that
    # a step along K reads a few cache lines of it, and not one for each row.
    scale: torch.Tensor
    global_scale: torch.Tensor  # fp32 [G]
    format: str
    small_scales: bool = False  # none is too large for the Triton kernel's faster decoding

    @property
    def spec(self) -> WeightFormat:
        return FORMATS[self.format]

    def flatten(self) -> tuple[list[torch.Tensor], list[int]]:
        return [self.data, self.scale, self.global_scale], [int(self.small_scales)]

    @classmethod
    def unflatten(
        cls, spec: WeightFormat, tensors: list[torch.Tensor], options: list[int]
    ) -> Fp4Weight:
        return cls(tensors[0], tensors[1], tensors[2], spec.name, bool(options[0]))

    def dequantize(self) -> torch.Tensor:
        block, scale_type = self.spec.group, SCALE_TYPES[self.format]
        values = self.global_scale.new_tensor([*_E2M1, *(-value for value in _E2M1)])
        codes = torch.stack([self.data & 0xF, self.data >> 4], -1).flatten(-2)
        scale = self.scale.view(scale_type).float() * self.global_scale[..., None, None]
        return (values[codes.int()].unflatten(-1, (-1, block)) * scale[..., None]).flatten(-2)


def prepare_fp4_weight(
    packed: torch.Tensor,
    scale: torch.Tensor,
    *,
    format: str,
    global_scale: torch.Tensor | float | None = None,
) -> Fp4Weight:
    """Ready a checkpoint's 4-bit weights, `packed` [G, N, K / 2], for `grouped_gemm`.

    `scale` is [G, N, K / 16] in e4m3fn for "nvfp4" and [G, N, K / 32] in e8m0 for "mxfp4", row by
    row and not swizzled; uint8 stands for either. `global_scale`, one number or one for each
    group, multiplies: it is ModelOpt's `weight_scale_2`, or one over compressed-tensors'
    `weight_global_scale`. A dense `packed` is shared, not copied.
    """
    if not isinstance(format, str) or format not in SCALE_TYPES:
        raise ValueError(f"format must be one of {', '.join(SCALE_TYPES)}; got {format!r}")
    block, scale_type = FORMATS[format].group, SCALE_TYPES[format]
    check_tensor("packed", packed, (torch.uint8, torch.float4_e2m1fn_x2))
    if packed.dim() != 3 or 0 in packed.shape or 2 * packed.shape[2] % block:
        raise ValueError(
            f"packed must have shape (G, N, K / 2), none of them 0 and K a multiple of {block}; "
            f"got {tuple(packed.shape)}"
        )
    groups, n, half_k = packed.shape
    grid = (groups, n, 2 * half_k // block)
    check_tensor("scale", scale, (scale_type, torch.uint8), shape=grid, device=packed.device)
    data = dense(packed.detach().view(torch.uint8))
    scale = dense(scale.detach().view(torch.uint8).mT).mT
    global_scale = _for_each_group(global_scale, groups, packed.device)
    small_scales = format == "nvfp4" or scale.is_meta or int(scale.max()) <= _E8M0_TWO
    return Fp4Weight(data, scale, global_scale, format, small_scales)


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
    return tensor.to(where, torch.float32).reshape(-1).expand(groups).clone()
