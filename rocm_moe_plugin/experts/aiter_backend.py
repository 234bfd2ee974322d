"""aiter's `fused_moe`.

Its sort writes out of bounds on a negative id, and its expert mask numbers the local experts in
the order of their global ids. So ids are made local here, and every pick that is not this rank's
goes to one more, masked, expert. With a mask it also expects a last column that is always masked.
"""

from __future__ import annotations

import aiter
import torch
from aiter.fused_moe import fused_moe
from torch.nn.functional import pad

from ..formats.block_fp8 import BlockScaleWeight
from ..gemm.linear.torch_backend import dequantize
from ..runtime.tensors import dense
from .problem import AITER_MIN_TOKENS
from .torch_backend import local_ids


def fused_experts(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    w13: BlockScaleWeight,
    w2: BlockScaleWeight,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    out: torch.Tensor,
    **_: object,  # its guard admits only plain SiLU with no biases
) -> None:
    tokens, experts = len(x), len(w13.data)
    if x_scale is not None:
        x = dequantize(x, x_scale).to(out.dtype)
    more_rows = max(AITER_MIN_TOKENS - tokens, 0)
    ids = pad(local_ids(topk_ids, expert_map, experts), (0, 1, 0, more_rows), value=-1)
    y = fused_moe(
        dense(pad(x, (0, 0, 0, more_rows)) if more_rows else x),
        _marked(w13.data),
        _marked(w2.data),
        dense(pad(topk_weights.float(), (0, 1, 0, more_rows))),
        dense(ids.masked_fill_(ids < 0, experts).int()),
        expert_mask=(torch.arange(experts + 1, device=x.device) < experts).int(),
        activation=aiter.ActivationType.Silu,
        quant_type=aiter.QuantType.per_1x128,
        w1_scale=w13.scale,
        w2_scale=w2.scale,
    )
    out.copy_(y[:tokens])


def _marked(weight: torch.Tensor) -> torch.Tensor:
    """aiter picks kernels by this attribute, which views and compiled graphs drop."""
    weight = weight.detach()
    weight.is_shuffled = True  # type: ignore[attr-defined]
    return weight
