"""Operands for timing an MoE block."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from ..experts.self_check import OWN_ROUNDING, TOLERANCE
from ..experts.timed_case import MAX_CALLS, PICKS_PER_REPLAY
from ..selection import Step
from ..timed_case import (
    CANDIDATE_ROWS,
    Calls,
    Margin,
    Run,
    TimedCase,
    clearest,
    exact_in_fp8,
    normal,
)
from .problem import MoeProblem
from .self_check import MoeCheck
from .triton_launch import MoeLaunch


class TimedMoe(TimedCase):
    near_ties = 0.25  # an engine may round its logits, its scores and its bias to bf16

    def __init__(self, problem: MoeProblem, layouts: Sequence[str], where: torch.device) -> None:
        super().__init__(problem, layouts, where)
        self._problem = problem
        # Each layout holds the same values, as the checks are seeded alike.
        self._checks = {
            layout: MoeCheck(problem, where, layout, like_a_model=True) for layout in layouts
        }
        self._check = self._checks[layouts[0]]
        self._batches = functools.lru_cache(1)(self._new_batches)  # the same for each contender
        self.engine_operands = (self._check.weights,)

    def runs(self, step: Step, layout: str) -> list[Run]:
        return [functools.partial(self._checks[layout].run, step.backend, step.launch)]

    def fault(self, run: Run, tokens: int, forms: int, *, ours: bool) -> str | None:
        return self._check.judge(run, tokens, TOLERANCE if ours else OWN_ROUNDING)

    def _new_batches(self, tokens: int) -> list[tuple[torch.Tensor]]:
        count = min(max(PICKS_PER_REPLAY // (tokens * self._problem.routing.top_k), 2), MAX_CALLS)
        return list(itertools.islice(self.inputs(self._problem, tokens, 0, self._rng), count))

    def calls(self, runs: Sequence[Run], tokens: int, form: int) -> Calls:
        return [functools.partial(runs[0], *batch) for batch in self._batches(tokens)]

    @staticmethod
    def inputs(
        problem: MoeProblem, tokens: int, form: int, rng: torch.Generator
    ) -> Iterator[tuple[torch.Tensor]]:
        """Yield one x after another. They repeat once every expert has had several picks."""
        p, count = problem.experts, max(PICKS_PER_REPLAY // (tokens * problem.routing.top_k), 2)
        return itertools.cycle(
            (normal(rng, tokens, p.hidden, dtype=p.dtype),) for _ in range(count)
        )

    @classmethod
    def probe(
        cls, problem: MoeProblem, form: int, rng: torch.Generator, margin: Margin | None
    ) -> tuple[torch.Tensor]:
        p = problem.experts
        return (clearest(exact_in_fp8(rng, CANDIDATE_ROWS, p.hidden, p.dtype), margin),)

    @staticmethod
    def compile(
        problem: MoeProblem, layout: str, launch: MoeLaunch, tokens: int, where: torch.device
    ) -> None:
        MoeCheck(problem, where, layout).fault("triton", tokens, launch)
