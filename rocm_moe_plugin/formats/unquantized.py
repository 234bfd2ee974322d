"""A bf16 or fp16 weight."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..tensors import HALVES
from .spec import UNQUANTIZED
from .weight import Weight


@dataclass(frozen=True, eq=False)
class UnquantizedWeight(Weight):
    data: torch.Tensor
    spec = UNQUANTIZED
    DATA_DTYPES = HALVES

    def dequantize(self) -> torch.Tensor:
        return self.data.float()
