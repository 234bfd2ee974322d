"""An FP8 weight with a scale for each square block."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from .layout import unshuffle
from .spec import BLOCK, BLOCK_FP8, BPRESHUFFLE, LAYOUTS, WeightFormat
from .weight import Weight


@dataclass(frozen=True, eq=False)
class BlockScaleWeight(Weight):
    """FP8 `data` [..., N, K] in `layout`, and an fp32 `scale` for each 128 x 128 block of it.

    Make one with `prepare_weight`.
    """

    data: torch.Tensor
    scale: torch.Tensor
    layout: str = field()
    spec = BLOCK_FP8

    def dequantize(self) -> torch.Tensor:
        plain = unshuffle(self.data) if self.layout == BPRESHUFFLE else self.data
        n, k = plain.shape[-2:]
        scale = self.scale.repeat_interleave(BLOCK, -1)[..., :k]
        return plain.float().mul_(scale.repeat_interleave(BLOCK, -2)[..., :n, :])

    def flatten(self) -> tuple[list[torch.Tensor], list[int]]:
        return [self.data, self.scale], [LAYOUTS.index(self.layout)]

    @classmethod
    def unflatten(
        cls, spec: WeightFormat, tensors: list[torch.Tensor], options: list[int]
    ) -> BlockScaleWeight:
        return cls(tensors[0], tensors[1], LAYOUTS[options[0]])
