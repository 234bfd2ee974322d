"""Inputs for racing a norm together with the linear that it feeds."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from ..timed_case import TimedCase, normal
from .problem import NormQuantProblem


class TimedNormQuant(TimedCase):
    """Only the race times it, on an engine's own layers, so it has no weights to build."""

    @staticmethod
    def inputs(
        problem: NormQuantProblem, tokens: int, form: int, rng: torch.Generator
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        x = normal(rng, tokens, problem.hidden, dtype=problem.dtype)
        residual = normal(rng, *x.shape, dtype=problem.dtype) if problem.has_residual else None
        return itertools.repeat((x, residual))
