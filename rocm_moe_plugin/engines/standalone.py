"""What each engine's `router`, `linear` and `experts` build."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..formats.block_fp8 import BlockScaleWeight
from ..formats.fp8 import convert_fp8
from ..planning.selection import EngineKernel


@dataclass(frozen=True)
class Standalone:
    """A kernel with a copy of the weights of its own, laid out as the engine would."""

    kernel: EngineKernel
    run: Callable[..., Any]
    takes_every_form: bool = False  # of input: FP8 for a linear, bf16 logits for a router


def as_in_a_checkpoint(weight: BlockScaleWeight) -> list[torch.Tensor]:
    """Return a copy of the values and of the scales, in the FP8 type that an engine loads."""
    return [part.clone() for part in convert_fp8(weight.data, weight.scale, torch.float8_e4m3fn)]
