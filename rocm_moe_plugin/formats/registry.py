"""The class that holds each format's tensors."""

from __future__ import annotations

import torch

from . import spec
from .block_fp8 import BlockScaleWeight
from .channel_fp8 import ChannelScaleWeight
from .fp4 import Fp4Weight
from .int4 import Int4Weight
from .weight import Weight

CLASSES: dict[spec.WeightFormat, type[Weight]] = {
    **dict.fromkeys(spec.BLOCK_FP8_BY_SIZE.values(), BlockScaleWeight),
    spec.CHANNEL_FP8: ChannelScaleWeight,
    **dict.fromkeys(spec.INT4_BY_GROUP.values(), Int4Weight),
    spec.MXFP4: Fp4Weight,
    spec.NVFP4: Fp4Weight,
}


def unflatten(name: str, tensors: list[torch.Tensor], options: list[int]) -> Weight:
    """Rebuild a weight inside a custom op, from its format's name and `Weight.flatten()`."""
    return CLASSES[spec.FORMATS[name]].unflatten(spec.FORMATS[name], tensors, options)
