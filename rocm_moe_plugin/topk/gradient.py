"""The gradient of the router's weights. Which experts were picked is a constant."""

from __future__ import annotations

import torch


def logits_gradient(
    grad: torch.Tensor,
    logits: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    scoring: str,
    total: float,
) -> torch.Tensor:
    """Return the logits' gradient, from that of the `weights` [T, k] that they gave to `ids`.

    `total` is the sum to which each row's weights were renormalised, or 0 if they were not.
    It goes by way of the scores' logarithms, so it never divides by a score that may be tiny.
    """
    picks, of_log = ids.long(), grad * weights
    if total:
        of_log = of_log - weights / total * of_log.sum(1, keepdim=True)
    picked = logits.gather(1, picks).float().nan_to_num()  # a NaN weighs 0, and so gets 0
    if scoring == "sigmoid":
        of_log = of_log * torch.sigmoid(-picked)
    elif scoring == "sqrtsoftplus":
        picked = picked.clamp(min=-30)  # the ratio has reached its limit, and would become 0 / 0
        of_log = of_log * picked.sigmoid() / torch.nn.functional.softplus(picked) / 2
    result = torch.zeros_like(logits, dtype=torch.float32).scatter_add(1, picks, of_log)
    if scoring == "softmax":
        softmax = logits.float().nan_to_num(-torch.inf).softmax(1).nan_to_num()
        result = result - softmax * of_log.sum(1, keepdim=True)
    return result.to(logits.dtype)
