"""The reference router: the definition that every other backend is held to."""

from __future__ import annotations

import torch

from .problem import Routing


@torch.no_grad()
def select_experts(
    logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    score, choice = scores(logits, bias, routing)
    # Two stable sorts: by choice, then by tier (a number, NaN, outside the kept groups).
    tier = torch.where(kept_experts(choice, routing), choice.isnan().int(), 2)
    order = _descending(choice)
    order = order.gather(1, tier.gather(1, order).argsort(dim=1, stable=True))
    ids = order[:, : routing.top_k]

    weights = score.gather(1, ids).nan_to_num(0.0)
    if routing.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights * routing.scale, ids.to(torch.int32, memory_format=torch.contiguous_format)


def scores(
    logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each expert's score, and the biased score that picks it. NaN logits give NaN."""
    finite = logits.float().nan_to_num(-torch.inf)
    if routing.scoring == "sigmoid":
        score = finite.sigmoid()
    elif routing.scoring == "softmax":
        score = finite.softmax(1)
    else:
        score = torch.nn.functional.softplus(finite).sqrt()
    score = score.masked_fill(logits.isnan(), torch.nan)
    return score, score if bias is None else score + bias.float()


def group_scores(choice: torch.Tensor, routing: Routing) -> torch.Tensor:
    members = _nan_last(choice).unflatten(1, (routing.num_groups, routing.group_size))
    return members.topk(min(2 if routing.has_bias else 1, routing.group_size)).values.sum(2)


def kept_experts(choice: torch.Tensor, routing: Routing) -> torch.Tensor:
    """Return a [tokens, experts] mask of the members of each token's best groups."""
    rank = _descending(group_scores(choice, routing)).argsort(dim=1)
    return (rank < routing.topk_groups).repeat_interleave(routing.group_size, dim=1)


def _nan_last(values: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(values.isnan(), -torch.inf)


def _descending(values: torch.Tensor) -> torch.Tensor:
    return _nan_last(values).argsort(dim=1, descending=True, stable=True)
