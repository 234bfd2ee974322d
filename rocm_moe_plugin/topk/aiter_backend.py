"""aiter's routers: `biased_grouped_topk` for sigmoid scores, and `topk_gating` for the others.

Both switch to kernels with wrong results above some batch size, so long batches are split.
"""

from __future__ import annotations

import aiter
import torch

from ..runtime import device
from ..runtime.libraries import aiter_compute_units
from ..runtime.tensors import dense
from .dispatch import empty_outputs
from .problem import Routing

# Above this many tokens a CU, `biased_grouped_topk` runs a kernel that drops the scale, asserts
# that it renormalises and, in older releases, rejects most expert counts.
TOKENS_PER_CU = 212


def select_experts(
    logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    weights, ids = empty_outputs(logits, routing.top_k)
    if routing.scoring == "sigmoid":
        assert bias is not None  # the guard requires one
        _biased_grouped_topk(logits, bias, routing, weights, ids)
    else:
        _topk_gating(logits, bias, routing, weights, ids)
    return weights, ids


def _biased_grouped_topk(
    logits: torch.Tensor,
    bias: torch.Tensor,
    routing: Routing,
    weights: torch.Tensor,
    ids: torch.Tensor,
) -> None:
    logits, bias = map(dense, same_dtype(logits, bias))
    # aiter's kernel for DeepSeek's shape applies the scale only when it renormalises.
    inner_scale = routing.scale if routing.renormalize else 1.0
    step = TOKENS_PER_CU * aiter_compute_units(device.describe(logits.device))
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        aiter.biased_grouped_topk(
            logits[rows],
            bias,
            weights[rows],
            ids[rows],
            routing.num_groups,
            routing.topk_groups,
            routing.renormalize,
            inner_scale,
        )
    if inner_scale != routing.scale:
        weights *= routing.scale


def _topk_gating(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    routing: Routing,
    weights: torch.Tensor,
    ids: torch.Tensor,
) -> None:
    logits = dense(logits)
    if bias is not None:  # aiter has no kernel for an fp16 bias, or a bf16 one with fp16 logits
        bias = dense(bias.float() if torch.float16 in (logits.dtype, bias.dtype) else bias)
    # From 1024 or 4096 tokens, aiter packs several tokens into a wave. Those kernels lose an
    # expert whenever two scores tie, which 16-bit logits often do.
    step = 1023 if routing.experts <= 128 else 4095
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        aiter.topk_gating(
            weights[rows],
            ids[rows],
            logits[rows],
            correction_bias=bias,
            need_renorm=routing.renormalize,
            routed_scaling_factor=routing.scale,
            score_func=routing.scoring,
        )


def same_dtype(logits: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return both in one dtype, since `biased_grouped_topk` reads the bias as the logits' type.

    They are widened, because rounding the bias down would change the picks.
    """
    return (logits, bias) if logits.dtype == bias.dtype else (logits.float(), bias.float())
