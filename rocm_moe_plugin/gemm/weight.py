"""Preparing a block-FP8 weight, in the layout that the linear's backends prefer."""

from __future__ import annotations

import torch

from .. import device
from ..formats.block_fp8 import BlockScaleWeight
from ..formats.fp8 import FP8_LIMITS, SCALE_DTYPES, to_native_fp8
from ..formats.layout import shuffle
from ..formats.weight import check_matrices
from ..tensors import check_tensor, dense, dtype_name
from .operator import LINEAR
from .problem import BPRESHUFFLE, LAYOUTS, LinearProblem, blocks, shuffle_refusal


def prepare_weight(
    weight: torch.Tensor, scale: torch.Tensor, *, layout: str | None = None
) -> BlockScaleWeight:
    """Prepare a checkpoint's FP8 `weight`, [N, K] or [E, N, K], and its block `scale`.

    The weight is converted to its GPU's FP8 type and laid out as `layout` says: "plain",
    "bpreshuffle", or None for the better one there. The inputs are never written to, and are
    shared, not copied, where nothing about them has to change.
    """
    check_tensor("weight", weight, FP8_LIMITS)
    check_matrices("weight", weight, "K")
    *lead, n, k = weight.shape
    grid = (*lead, blocks(n), blocks(k))
    check_tensor("scale", scale, SCALE_DTYPES, shape=grid, device=weight.device)
    if layout is not None and layout not in LAYOUTS:
        raise ValueError(f"layout must be None or one of {', '.join(LAYOUTS)}; got {layout!r}")
    if layout == BPRESHUFFLE and (reason := shuffle_refusal(n, k)):
        raise ValueError(f"layout={layout!r} does not fit: {reason}. Use layout='plain'.")

    data, scale = to_native_fp8(weight, scale)
    if layout is None:
        problem = LinearProblem(n=n, k=k, fp8=dtype_name(data.dtype))
        layout = LINEAR.best_layout(problem, device.describe(weight.device))
    if layout != BPRESHUFFLE:
        return BlockScaleWeight(dense(data), dense(scale), layout)
    data = shuffle(data)
    data.is_shuffled = True  # type: ignore[attr-defined]  # the mark that aiter's shuffle leaves
    return BlockScaleWeight(data, dense(scale), layout)
