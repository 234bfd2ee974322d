"""An FP8 weight with a scale for each output channel (row), or one for all of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch

from ..runtime.tensors import check_tensor, dense
from .draw import Draw
from .fp8 import FP8_LIMITS, SCALE_DTYPES, sample_fp8, to_native_fp8
from .layout import unshuffle
from .spec import BPRESHUFFLE, CHANNEL_FP8, PLAIN, TENSOR_FP8, WeightFormat
from .weight import Parts, Weight, check_layout, check_matrices


@dataclass(frozen=True, eq=False)
class ChannelScaleWeight(Weight):
    """FP8 `data` [..., N, K] and an fp32 `scale` [..., N]. See `prepare_channel_weight`.

    That gives the plain layout. An engine's weight is "bpreshuffle" where aiter may read it too.
    """

    data: torch.Tensor
    scale: torch.Tensor
    layout: str = PLAIN
    spec = CHANNEL_FP8
    DTYPES: ClassVar = {"data": tuple(FP8_LIMITS), "scale": (torch.float32,)}

    def __post_init__(self) -> None:
        check_layout(self.layout)

    def dequantize(self) -> torch.Tensor:
        plain = unshuffle(self.data) if self.layout == BPRESHUFFLE else self.data
        return plain.float().mul_(self.scale[..., None])

    @classmethod
    def from_parts(
        cls, spec: WeightFormat, parts: Parts, layout: str, small_scales: bool
    ) -> ChannelScaleWeight:
        return cls(parts["data"], parts["scale"].view(parts["data"].shape[:-1]), layout)

    @classmethod
    def sample(cls, spec: WeightFormat, draw: Draw) -> ChannelScaleWeight:
        data, scale = sample_fp8(spec, draw)
        return cls(data, scale[..., 0], draw.layout)

    def to(self, device: torch.device | str | int) -> ChannelScaleWeight:
        moved = to_native_fp8(self.data.to(device), self.scale.to(device))
        return type(self)(*moved, self.layout)


class TensorScaleWeight(ChannelScaleWeight):
    """An engine's per-tensor FP8: a view that repeats each matrix's one scale for all its rows."""

    spec = TENSOR_FP8

    @classmethod
    def from_parts(
        cls, spec: WeightFormat, parts: Parts, layout: str, small_scales: bool
    ) -> TensorScaleWeight:
        data, scale = parts["data"], parts["scale"]
        scale = scale[..., None] if scale.dim() == data.dim() - 2 else scale
        return cls(data, scale.expand(data.shape[:-1]), layout)

    @classmethod
    def sample(cls, spec: WeightFormat, draw: Draw) -> TensorScaleWeight:
        data, scale = sample_fp8(spec, draw)
        parts: Parts = {"data": data, "scale": scale[:, 0, 0].clone()}
        return cls.from_parts(spec, parts, draw.layout, False)


def prepare_channel_weight(weight: torch.Tensor, scale: torch.Tensor) -> ChannelScaleWeight:
    """Prepare a checkpoint's FP8 `weight` [E, N, K] and its `scale`, [E, N] or [E, N, 1].

    A `scale` of [E] has one for each matrix. The weight is converted to its GPU's FP8 type. The
    inputs are never written to, and are shared, not copied, where nothing has to change.
    """
    check_tensor("weight", weight, FP8_LIMITS)
    check_matrices("weight", weight, "K")
    check_tensor("scale", scale, SCALE_DTYPES, device=weight.device)
    rows = tuple(weight.shape[:-1])
    if scale.shape == rows[:-1]:
        scale = scale[..., None].expand(rows)
    if scale.shape not in (rows, (*rows, 1)):
        raise ValueError(
            f"scale must have shape {rows[:-1]}, {rows} or {(*rows, 1)}; got {tuple(scale.shape)}"
        )
    data, scale = to_native_fp8(weight, scale.reshape(rows))
    return ChannelScaleWeight(dense(data), dense(scale))
