"""The class that holds each format's tensors."""

from __future__ import annotations

import torch

from . import spec
from .block_fp8 import BlockScaleWeight
from .fp4 import Fp4Weight
from .weight import Weight

CLASSES: dict[spec.WeightFormat, type[Weight]] = {
    spec.BLOCK_FP8: BlockScaleWeight,
    spec.MXFP4: Fp4Weight,
    spec.NVFP4: Fp4Weight,
}


def unflatten(name: str, tensors: list[torch.Tensor], options: list[int]) -> Weight:
    """Rebuild a weight inside a custom op, from its format's name and `Weight.flatten()`."""
    return CLASSES[spec.FORMATS[name]].unflatten(spec.FORMATS[name], tensors, options)
