"""A symmetric INT4 weight, packed as compressed-tensors packs it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch

from ..runtime.tensors import FLOATS, check_tensor, dense
from .draw import Draw
from .spec import INT4_BY_GROUP, WeightFormat
from .weight import Parts, Weight, check_matrices, column_major, nibbles, viewed


@dataclass(frozen=True, eq=False)
class Int4Weight(Weight):
    """Integers from -8 to 7 with a scale for each 32, 64 or 128. See `prepare_int4_weight`."""

    data: torch.Tensor  # int32 [..., N, K / 8]: each value plus 8, the earliest in the low bits
    scale: torch.Tensor  # float [..., N, K / group]
    DTYPES: ClassVar = {"data": (torch.int32,), "scale": FLOATS}

    def __post_init__(self) -> None:
        k, groups = self.data.shape[-1] * 8, self.scale.shape[-1] if self.scale.dim() else 0
        if all(groups * group != k for group in INT4_BY_GROUP):
            found = f", which means groups of {k / groups:g}" if groups else ""
            raise ValueError(
                f"scale must have one value for each 32, 64 or 128 of a row's {k} weights; "
                f"got shape {tuple(self.scale.shape)}{found}"
            )

    @property
    def spec(self) -> WeightFormat:
        return INT4_BY_GROUP[int(self.data.shape[-1] * 8 // self.scale.shape[-1])]

    def dequantize(self) -> torch.Tensor:
        groups = (nibbles(self.data).float() - 8).unflatten(-1, (-1, self.spec.group))
        return (groups * self.scale.float()[..., None]).flatten(-2)

    @classmethod
    def from_parts(
        cls, spec: WeightFormat, parts: Parts, layout: str, small_scales: bool
    ) -> Int4Weight:
        return cls(viewed(parts["data"], torch.int32), parts["scale"])

    @classmethod
    def sample(cls, spec: WeightFormat, draw: Draw) -> Int4Weight:
        data = draw.values(draw.k // 2).view(torch.int32)
        near_one = draw.scale_bytes(spec, keep=0x8F, force=0x30).view(torch.float8_e4m3fn)
        return cls(data, near_one.to(getattr(torch, draw.dtype)).mul_(2.0 ** (draw.exponent - 2)))


def prepare_int4_weight(packed: torch.Tensor, scale: torch.Tensor) -> Int4Weight:
    """Prepare compressed-tensors' `weight_packed` [E, N, K / 8] and `weight_scale` [E, N, K / g].

    Each int32 has eight values, low nibble first and offset by 8. The group g is 32, 64 or 128,
    and scales may be negative. A dense `packed` is shared, not copied.
    """
    check_tensor("packed", packed, [torch.int32])
    check_matrices("packed", packed, "K / 8")
    check_tensor("scale", scale, FLOATS, device=packed.device)
    if scale.shape[:-1] != packed.shape[:-1]:
        rows = ", ".join(map(str, packed.shape[:-1]))
        raise ValueError(f"scale must have shape ({rows}, K / group); got {tuple(scale.shape)}")
    return Int4Weight(dense(packed.detach()), column_major(scale))
