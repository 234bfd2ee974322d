"""Checking a router backend against the reference, on the GPU that will serve."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ..accuracy import worst_row_error
from . import torch_backend
from .dispatch import run_router
from .routing import Routing

TOLERANCE = 1e-3
SAMPLED_ROWS = 256
MARGIN = 1e-5  # rows decided by less than this may fairly go either way


class RouterCheck:
    """A random bias and logits, from a private generator, and their right answer."""

    def __init__(
        self, routing: Routing, bias_dtype: torch.dtype | None, where: torch.device
    ) -> None:
        self._routing, self._rng = routing, torch.Generator(where).manual_seed(0)
        # Real biases lie close together and far from zero, where any rounding of them shows.
        bias = 4 + self._normal(routing.experts, dtype=torch.float32) / 8
        self.bias = bias.to(bias_dtype or torch.float32) if routing.has_bias else None
        self.worst_error = 0.0  # of all the answers so far

    def _normal(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(shape, generator=self._rng, device=self._rng.device, dtype=dtype)

    def fault(self, backend: str, tokens: int, logits_dtype: torch.dtype) -> str | None:
        """What is wrong with the backend's answer, with and without padding rows, or None."""
        run = functools.partial(run_router, backend, bias=self.bias, routing=self._routing)
        padding = torch.arange(tokens, device=self._rng.device) % 5 == 4
        return self.judge(run, tokens, logits_dtype) or self.judge(
            functools.partial(run, padding=padding), tokens, logits_dtype, ~padding
        )

    def judge(
        self,
        run: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
        tokens: int,
        logits_dtype: torch.dtype,
        real: torch.Tensor | None = None,
    ) -> str | None:
        """The same of any `run(logits)`. Rows that are not `real` must have id -1."""
        routing, where = self._routing, self._rng.device
        real = torch.ones(tokens, dtype=torch.bool, device=where) if real is None else real
        logits = self._normal(tokens, routing.experts, dtype=logits_dtype)
        rows = torch.arange(tokens - 1, -1, -max(tokens // SAMPLED_ROWS, 1), device=where)
        rows = rows[_decided(logits[rows], self.bias, routing) & real[rows]]
        weights, ids = torch_backend.select_experts(logits[rows], self.bias, routing)
        expected = _by_expert(weights, ids, routing)

        weights, ids = run(logits)
        in_range = (ids >= 0) & (ids < routing.experts)
        if not torch.where(real[:, None], in_range, ids == -1).all():
            return f"expert ids are out of range at {tokens} tokens"
        error = worst_row_error(_by_expert(weights[rows], ids[rows], routing), expected)
        self.worst_error = max(self.worst_error, error)
        if error > TOLERANCE:
            return f"the worst row is off by {error:.3g} at {tokens} tokens (limit {TOLERANCE})"
        return None


def check_router(
    backend: str,
    routing: Routing,
    tokens: int,
    logits_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    where: torch.device,
) -> str | None:
    return RouterCheck(routing, bias_dtype, where).fault(backend, tokens, logits_dtype)


def _by_expert(weights: torch.Tensor, ids: torch.Tensor, routing: Routing) -> torch.Tensor:
    """[tokens, experts] weights, in which the order of the picks no longer matters."""
    return weights.new_zeros(len(ids), routing.experts).scatter_add(1, ids.long(), weights)


def _decided(logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing) -> torch.Tensor:
    _, choice = torch_backend.scores(logits, bias, routing)
    candidates = choice.masked_fill(~torch_backend.kept_experts(choice, routing), -torch.inf)
    groups = torch_backend.group_scores(choice, routing)
    return _clear_cut(candidates, routing.top_k) & _clear_cut(groups, routing.topk_groups)


def _clear_cut(values: torch.Tensor, keep: int) -> torch.Tensor:
    best = torch.nn.functional.pad(values, (0, 1), value=-torch.inf).topk(keep + 1).values
    return best[:, -2] - best[:, -1] > MARGIN
