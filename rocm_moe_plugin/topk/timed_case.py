"""Operands for timing a router. The forms of input are its logits' types."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from ..selection import Step
from ..timed_case import CANDIDATE_ROWS, Calls, Margin, Run, TimedCase, clearest, normal
from .dispatch import run_router
from .problem import RouterProblem
from .self_check import RouterCheck

CALLS = 32
ROUNDING = 0.01  # an engine may compute in its bias's type, and bf16 gives 0.004
_DTYPES = ("float32", "bfloat16")  # aiter has to cast the second


class TimedRouter(TimedCase):
    forms = len(_DTYPES)

    def __init__(self, problem: RouterProblem, layouts: Sequence[str], where: torch.device) -> None:
        super().__init__(problem, layouts, where)
        self._routing, self._check = problem.routing, RouterCheck(problem, where)
        shape = problem.max_tokens, problem.routing.experts
        self._logits = [normal(self._rng, *shape, dtype=dtype) for dtype in _DTYPES]
        self.engine_operands = (self._check.bias,)

    def runs(self, step: Step, layout: str) -> list[Run]:
        return [lambda logits: run_router(step.backend, logits, self._check.bias, self._routing)]

    def fault(self, run: Run, tokens: int, forms: int, *, ours: bool) -> str | None:
        faults = (
            self._check.judge(run, tokens, getattr(torch, dtype)) for dtype in _DTYPES[:forms]
        )
        return next(filter(None, faults), None)

    def calls(self, runs: Sequence[Run], tokens: int, form: int) -> Calls:
        return [functools.partial(runs[0], self._logits[form][:tokens])] * CALLS

    @staticmethod
    def inputs(
        problem: RouterProblem, tokens: int, form: int, rng: torch.Generator
    ) -> Iterator[tuple[torch.Tensor]]:
        logits = normal(rng, tokens, problem.routing.experts, dtype=problem.logits_dtypes[0])
        return itertools.repeat((logits,))

    @classmethod
    def probe(
        cls, problem: RouterProblem, form: int, rng: torch.Generator, margin: Margin | None
    ) -> tuple[torch.Tensor]:
        logits = normal(rng, CANDIDATE_ROWS, problem.routing.experts, dtype="float32")
        return (clearest(logits, margin),)

    @staticmethod
    def as_rows(problem: RouterProblem, output: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return each token's weight for each expert, whatever the order of its picks."""
        weights, ids = (part[-CANDIDATE_ROWS:] for part in output[:2])
        known = problem.routing.experts + problem.routing.shared_experts
        column = ids.long().clamp(-1, known) + 1  # the first and the last take any other id
        return weights.new_zeros(len(ids), known + 2).scatter_add_(1, column, weights)

    @staticmethod
    def rounding(problem: RouterProblem) -> float:
        return ROUNDING
