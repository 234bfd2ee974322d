"""An FP8 weight with a scale for each square block."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch

from .draw import Draw
from .fp8 import FP8_LIMITS, sample_fp8, to_native_fp8
from .layout import unshuffle
from .spec import BLOCK, BLOCK_FP8_BY_SIZE, BPRESHUFFLE, WeightFormat
from .weight import Parts, Weight, check_layout


@dataclass(frozen=True, eq=False)
class BlockScaleWeight(Weight):
    """FP8 `data` [..., N, K] in `layout`, and an fp32 `scale` for each square block of it.

    Make one with `prepare_weight`. A checkpoint's `block` is 128. Only experts and the grouped GEMM
    read a finer one, which is how engines hold a shard that cuts the checkpoint's blocks.
    """

    data: torch.Tensor
    scale: torch.Tensor
    layout: str = field()
    block: int = BLOCK
    DTYPES: ClassVar = {"data": tuple(FP8_LIMITS), "scale": (torch.float32,)}

    def __post_init__(self) -> None:
        check_layout(self.layout)
        if self.block not in BLOCK_FP8_BY_SIZE:
            raise ValueError(f"block must be one of {(*BLOCK_FP8_BY_SIZE,)}; got {self.block!r}")

    @property
    def spec(self) -> WeightFormat:
        return BLOCK_FP8_BY_SIZE[self.block]

    def dequantize(self) -> torch.Tensor:
        plain = unshuffle(self.data) if self.layout == BPRESHUFFLE else self.data
        n, k = plain.shape[-2:]
        scale = self.scale.repeat_interleave(self.block, -1)[..., :k]
        return plain.float().mul_(scale.repeat_interleave(self.block, -2)[..., :n, :])

    @classmethod
    def from_parts(
        cls, spec: WeightFormat, parts: Parts, layout: str, small_scales: bool
    ) -> BlockScaleWeight:
        return cls(parts["data"], parts["scale"], layout, spec.scale_rows)

    @classmethod
    def sample(cls, spec: WeightFormat, draw: Draw) -> BlockScaleWeight:
        return cls(*sample_fp8(spec, draw), draw.layout, spec.scale_rows)

    def to(self, device: torch.device | str | int) -> BlockScaleWeight:
        data, scale = to_native_fp8(self.data.to(device), self.scale.to(device))
        if self.layout == BPRESHUFFLE:
            data.is_shuffled = True  # type: ignore[attr-defined]  # aiter picks kernels by this
        return replace(self, data=data, scale=scale)
