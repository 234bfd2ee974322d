"""An FP8 weight with a scale for each square block."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch

from .fp8 import FP8_LIMITS, to_native_fp8
from .layout import unshuffle
from .spec import BLOCK, BLOCK_FP8_BY_SIZE, BPRESHUFFLE, LAYOUTS, WeightFormat
from .weight import Weight, check_layout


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
    DATA_DTYPES = tuple(FP8_LIMITS)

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

    def flatten(self) -> tuple[list[torch.Tensor], list[int]]:
        return [self.data, self.scale], [LAYOUTS.index(self.layout), self.block]

    @classmethod
    def unflatten(
        cls, spec: WeightFormat, tensors: list[torch.Tensor], options: list[int]
    ) -> BlockScaleWeight:
        return cls(tensors[0], tensors[1], LAYOUTS[options[0]], options[1])

    def to(self, device: torch.device | str | int) -> BlockScaleWeight:
        data, scale = to_native_fp8(self.data.to(device), self.scale.to(device))
        if self.layout == BPRESHUFFLE:
            data.is_shuffled = True  # type: ignore[attr-defined]  # aiter picks kernels by this
        return replace(self, data=data, scale=scale)
