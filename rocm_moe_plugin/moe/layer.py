"""The tensors of one MoE block."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..experts.shared import Pair
from ..formats.spec import SILU, Activation
from ..formats.weight import Weight


class MoeWeights(NamedTuple):
    """References to a block's weights, which are read where they lie."""

    gate: torch.Tensor
    bias: torch.Tensor | None
    w13: Weight
    w2: Weight
    shared: Pair | None = None
    expert_map: torch.Tensor | None = None
    activation: Activation = SILU
    w13_bias: torch.Tensor | None = None
    w2_bias: torch.Tensor | None = None
