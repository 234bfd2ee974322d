"""An INT4 weight, with or without zero points, packed as the engines hold it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch

from ..runtime.tensors import FLOATS, INTEGERS, check_tensor, dense
from . import flydsl_layout
from .draw import Draw
from .spec import ASYMMETRIC_INT4_BY_GROUP, FLYDSL, INT4_BY_GROUP, PLAIN, WeightFormat
from .weight import Parts, Weight, check_layout, check_matrices, column_major, nibbles, viewed

_ZERO_DTYPES = (torch.uint8, torch.int8, torch.int16, *INTEGERS)


@dataclass(frozen=True, eq=False)
class Int4Weight(Weight):
    """(code - zero) * scale, in groups of 32, 64 or 128 codes. See `prepare_int4_weight`.

    That gives the plain layout. An engine's weight is "flydsl" where aiter may read it too.
    """

    data: torch.Tensor  # int32 [..., N, K / 8]: codes, the earliest in the low bits
    scale: torch.Tensor  # float [..., N, K / group]
    # uint8 [..., N / 2, K / group], with N rounded up to 8: the even row in the low bits. None is 8
    zero: torch.Tensor | None = None
    layout: str = PLAIN
    DTYPES: ClassVar = {"data": (torch.int32,), "scale": FLOATS, "zero": (torch.uint8,)}

    def __post_init__(self) -> None:
        k, groups = self.data.shape[-1] * 8, self.scale.shape[-1] if self.scale.dim() else 0
        if all(groups * group != k for group in INT4_BY_GROUP):
            found = f", which means groups of {k / groups:g}" if groups else ""
            raise ValueError(
                f"scale must have one value for each 32, 64 or 128 of a row's {k} weights; "
                f"got shape {tuple(self.scale.shape)}{found}"
            )
        check_layout(self.layout, self.spec.layouts)

    @property
    def spec(self) -> WeightFormat:
        by_group = INT4_BY_GROUP if self.zero is None else ASYMMETRIC_INT4_BY_GROUP
        return by_group[int(self.data.shape[-1] * 8 // self.scale.shape[-1])]

    def dequantize(self) -> torch.Tensor:
        is_plain = self.layout == PLAIN
        codes = nibbles(self.data) if is_plain else flydsl_layout.plain_codes(self.data)
        scale = self.scale if is_plain else flydsl_layout.plain_scales(self.scale)
        groups = codes.float().unflatten(-1, (-1, self.spec.group))
        groups -= (
            8 if self.zero is None else nibbles(self.zero.mT).mT[..., : self.shape[-2], :, None]
        )
        return (groups * scale.float()[..., None]).flatten(-2)

    @classmethod
    def from_parts(
        cls, spec: WeightFormat, parts: Parts, layout: str, small_scales: bool
    ) -> Int4Weight:
        zero = parts.get("zero") if "zero" in spec.parts else None
        if (
            zero is not None and zero.dtype == torch.int32
        ):  # compressed-tensors', made dense along N
            zero = zero.mT.view(torch.uint8).mT
        return cls(viewed(parts["data"], torch.int32), parts["scale"], zero, layout)

    @classmethod
    def sample(cls, spec: WeightFormat, draw: Draw) -> Int4Weight:
        data = draw.values(draw.k // 2).view(torch.int32)
        near_one = draw.scale_bytes(spec, keep=0x8F, force=0x30).view(torch.float8_e4m3fn)
        scale = near_one.to(getattr(torch, draw.dtype)).mul_(2.0 ** (draw.exponent - 2))
        if draw.layout == FLYDSL:
            return cls(data, flydsl_layout.shuffle_scales(scale), None, FLYDSL)
        if "zero" not in spec.parts:
            return cls(data, scale)
        rows, groups = spec.part_shape("zero", draw.n, draw.k)
        return cls(data, scale, draw.bytes((draw.experts, groups, rows)).mT)


def prepare_int4_weight(
    packed: torch.Tensor, scale: torch.Tensor, *, zero: torch.Tensor | None = None
) -> Int4Weight:
    """Prepare compressed-tensors' `weight_packed` [E, N, K / 8] and `weight_scale` [E, N, K / g].

    Each int32 has eight codes, low nibble first, and a value is (code - zero) * scale. `zero` has
    integers from 0 to 15, unpacked, in the shape of `scale`; None is 8. The group g is 32, 64 or
    128, and scales may be negative. A dense `packed` is shared, not copied.
    """
    check_tensor("packed", packed, [torch.int32])
    check_matrices("packed", packed, "K / 8")
    check_tensor("scale", scale, FLOATS, device=packed.device)
    if scale.shape[:-1] != packed.shape[:-1]:
        rows = ", ".join(map(str, packed.shape[:-1]))
        raise ValueError(f"scale must have shape ({rows}, K / group); got {tuple(scale.shape)}")
    zero = None if zero is None else _packed_zeros(zero, scale)
    return Int4Weight(dense(packed.detach()), column_major(scale), zero)


def _packed_zeros(zero: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    check_tensor("zero", zero, _ZERO_DTYPES, shape=scale.shape, device=scale.device)
    if not zero.is_meta and (outside := (zero < 0) | (zero > 15)).any():
        where = outside.nonzero()[0].tolist()
        raise ValueError(f"zero must be from 0 to 15; got {zero[tuple(where)].item()} at {where}")
    columns = torch.nn.functional.pad(zero.mT.to(torch.uint8), (0, -zero.shape[-2] % 8))
    return column_major((columns[..., ::2] | columns[..., 1::2] << 4).mT)
