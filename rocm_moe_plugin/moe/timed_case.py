"""Operands for timing an MoE block."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..experts.self_check import OWN_ROUNDING, TOLERANCE
from ..experts.timed_case import MAX_CALLS, PICKS_PER_REPLAY
from ..selection import Step
from ..self_check import worst_row_error
from ..timed_case import AGREEMENT, COMPARED_ROWS, Calls, Run, TimedCase, normal
from .problem import MoeProblem
from .self_check import MoeCheck
from .triton_launch import MoeLaunch

FEWEST_COMPARED_ROWS = 8


class TimedMoe(TimedCase):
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

    @staticmethod
    def disagreement(ours: Callable[[], Any], theirs: Callable[[], Any]) -> str | None:
        """Compare by the best quarter of the rows.

        An engine that rounds its logits picks other experts at near-ties, which changes some rows
        a great deal. So a batch of very few rows shows nothing, and the longer ones decide.
        """
        actual, expected = (run()[-COMPARED_ROWS:].float().clone() for run in (ours, theirs))
        if len(actual) < FEWEST_COMPARED_ROWS or not expected.isfinite().all():
            return None
        errors = sorted(worst_row_error(*rows) for rows in zip(actual, expected, strict=True))
        error = errors[-1] if math.isinf(errors[-1]) else errors[len(errors) // 4]
        return f"its rows are off by {error:.3g}" if error > AGREEMENT else None

    @staticmethod
    def compile(
        problem: MoeProblem, layout: str, launch: MoeLaunch, tokens: int, where: torch.device
    ) -> None:
        MoeCheck(problem, where, layout).fault("triton", tokens, launch)
