"""Operands for timing the routed experts."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from ..selection import Step
from ..timed_case import (
    FP8_ROUNDING,
    PROBE_ROWS,
    SIXTEEN_BIT_ROUNDING,
    Calls,
    Margin,
    Run,
    TimedCase,
    exact_in_fp8,
    normal,
)
from .dispatch import run_experts
from .problem import ExpertsProblem
from .sample_weights import sample_weights
from .self_check import OWN_ROUNDING, TOLERANCE, ExpertsCheck
from .triton_launch import ExpertsLaunch

PICKS_PER_REPLAY = 4096  # several to each expert, so that all the weights pass through the cache
MAX_CALLS = 48


class TimedExperts(TimedCase):
    def __init__(
        self, problem: ExpertsProblem, layouts: Sequence[str], where: torch.device
    ) -> None:
        super().__init__(problem, layouts, where)
        p = self._problem = problem
        # Each layout holds the same values, as the checks are seeded alike.
        self._checks = {
            layout: ExpertsCheck(p, where, layout, like_a_model=True) for layout in layouts
        }
        self._check = self._checks[layouts[0]]
        self._batches = functools.lru_cache(1)(self._new_batches)  # the same for each contender
        self.engine_operands = (*self._check.weights, *self._check.biases.values())

    def runs(self, step: Step, layout: str) -> list[Run]:
        return [functools.partial(self._checks[layout].run, step.backend, step.launch)]

    def fault(self, run: Run, tokens: int, forms: int, *, ours: bool) -> str | None:
        return self._check.judge(run, tokens, TOLERANCE if ours else OWN_ROUNDING)

    def _new_batches(self, tokens: int) -> list[tuple[torch.Tensor, ...]]:
        count = min(max(PICKS_PER_REPLAY // (tokens * self._problem.top_k), 2), MAX_CALLS)
        return list(itertools.islice(self.inputs(self._problem, tokens, 0, self._rng), count))

    def calls(self, runs: Sequence[Run], tokens: int, form: int) -> Calls:
        return [functools.partial(runs[0], *batch) for batch in self._batches(tokens)]

    @staticmethod
    def inputs(
        problem: ExpertsProblem, tokens: int, form: int, rng: torch.Generator
    ) -> Iterator[tuple[torch.Tensor, ...]]:
        """Yield x, routing weights and ids. The picks are uniformly random, and new each time."""
        x = normal(rng, tokens, problem.hidden, dtype=problem.dtype)
        while True:
            scores = normal(rng, tokens, problem.global_experts or problem.experts, dtype="float32")
            best = scores.topk(problem.top_k)
            yield x, best.values.softmax(1), best.indices.int()

    @classmethod
    def probe(
        cls, problem: ExpertsProblem, form: int, rng: torch.Generator, margin: Margin | None
    ) -> tuple[torch.Tensor, ...]:
        _, weights, ids = next(cls.inputs(problem, PROBE_ROWS, form, rng))
        return exact_in_fp8(rng, PROBE_ROWS, problem.hidden, problem.dtype), weights, ids

    @staticmethod
    def rounding(problem: ExpertsProblem) -> float:
        return FP8_ROUNDING if problem.format.is_fp8 else SIXTEEN_BIT_ROUNDING

    @staticmethod
    def compile(
        problem: ExpertsProblem,
        layout: str,
        launch: ExpertsLaunch,
        tokens: int,
        where: torch.device,
    ) -> None:
        def nowhere(*shape: int) -> torch.Tensor:  # no token is routed, so the GPU does no work
            return torch.full(shape, -1, dtype=torch.int32, device=where)

        p = problem
        x = torch.zeros(tokens, p.hidden, dtype=getattr(torch, p.dtype), device=where)
        w13, w2 = sample_weights(p, layout, (), torch.Generator(where))
        w13_bias, w2_bias = (x.new_zeros(w.shape[:2]) if p.has_bias else None for w in (w13, w2))
        routed = torch.ones(tokens, p.top_k, device=where), nowhere(tokens, p.top_k)
        expert_map = nowhere(p.global_experts) if p.global_experts else None
        run_experts(
            "triton", x, None, w13, w2, *routed, expert_map, None, launch,
            activation=p.activation, w13_bias=w13_bias, w2_bias=w2_bias,
        )  # fmt: skip
