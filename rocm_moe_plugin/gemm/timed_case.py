"""Operands for timing a linear. Form 0 is 16-bit input, and form 1 is FP8 already."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from ..formats.block_fp8 import BlockScaleWeight
from ..formats.layout import shuffle
from ..selection import Step
from ..timed_case import (
    PROBE_ROWS,
    SIXTEEN_BIT_ROUNDING,
    Calls,
    Margin,
    Run,
    TimedCase,
    cache_bytes,
    exact_in_fp8,
    normal,
)
from . import torch_backend
from .dispatch import run_linear
from .problem import BPRESHUFFLE, PLAIN, LinearProblem, blocks
from .self_check import DISTINCT_ROWS, LinearCheck
from .triton_launch import Launch

MAX_COPIES = 512
FLOPS_PER_REPLAY = 2e11  # a large product hardly notices whether its weight is cached


class _ByColumn(functools.partial[torch.Tensor]):
    """A kernel whose input comes with column-major scales."""


class TimedLinear(TimedCase):
    forms = 2

    def __init__(self, problem: LinearProblem, layouts: Sequence[str], where: torch.device) -> None:
        super().__init__(problem, layouts, where)
        p = self._problem = problem
        self._check = LinearCheck(p, PLAIN, where)

        weight = self._check.weight
        self.engine_operands = (weight,)
        self.copies = min(3 * cache_bytes(where) // (p.n * p.k) + 1, MAX_COPIES)

        def copy(layout: str) -> BlockScaleWeight:
            data = weight.data.clone() if layout == PLAIN else shuffle(weight.data)
            return BlockScaleWeight(data, weight.scale, layout)

        self._weights = {layout: [copy(layout) for _ in range(self.copies)] for layout in layouts}

    def runs(self, step: Step, layout: str) -> list[Run]:
        dtype = getattr(torch, self._problem.out_dtype)
        run = functools.partial(
            run_linear, step.backend, bias=None, out_dtype=dtype, launch=step.launch
        )
        # In serving, the quantisers before aiter's shuffled GEMM write its layout, if they can.
        by_column = (step.backend, layout) == ("aiter", BPRESHUFFLE)
        bound = _ByColumn if by_column and not self._problem.copies_scales else functools.partial
        return [bound(run, weight=weight) for weight in self._weights[layout]]

    def fault(self, run: Run, tokens: int, forms: int, *, ours: bool) -> str | None:
        return self._check.judge(run, tokens, (False, True)[:forms])

    def calls(self, runs: Sequence[Run], tokens: int, form: int) -> Calls:
        p = self._problem
        x, x_scale = next(self.inputs(p, tokens, form, self._rng))
        if x_scale is not None and isinstance(runs[0], _ByColumn):
            x_scale = x_scale.T.contiguous().T
        count = min(max(len(runs), 32), max(3, int(FLOPS_PER_REPLAY / (2 * tokens * p.n * p.k))))
        return [functools.partial(runs[at % len(runs)], x, x_scale) for at in range(count)]

    @staticmethod
    def inputs(
        problem: LinearProblem, tokens: int, form: int, rng: torch.Generator
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        x = normal(rng, min(tokens, DISTINCT_ROWS), problem.k, dtype=problem.out_dtype)
        rows = torch.arange(tokens, device=x.device) % len(x)  # the quantiser works in fp32
        if not form:
            return itertools.repeat((x[rows], None))
        q, scale = torch_backend.quantize(x, getattr(torch, problem.fp8))
        return itertools.repeat((q.view(torch.uint8)[rows].view(q.dtype), scale[rows]))

    @classmethod
    def probe(
        cls, problem: LinearProblem, form: int, rng: torch.Generator, margin: Margin | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        x = exact_in_fp8(rng, PROBE_ROWS, problem.k, problem.out_dtype)
        return torch_backend.quantize(x, getattr(torch, problem.fp8)) if form else (x, None)

    @staticmethod
    def rounding(problem: LinearProblem) -> float:
        return SIXTEEN_BIT_ROUNDING

    @staticmethod
    def compile(
        problem: LinearProblem, layout: str, launch: Launch, tokens: int, where: torch.device
    ) -> None:
        x = torch.zeros(tokens, problem.k, dtype=getattr(torch, problem.out_dtype), device=where)
        weight = empty_weight(problem.fp8, layout, (problem.n, problem.k), where)
        run_linear("triton", x, None, weight, None, x.dtype, launch)


def empty_weight(
    fp8: str, layout: str, shape: tuple[int, ...], where: torch.device
) -> BlockScaleWeight:
    """Return a weight of uninitialised values, for compiling."""
    *experts, n, k = shape
    data = torch.empty(shape, dtype=getattr(torch, fp8), device=where)
    return BlockScaleWeight(data, torch.ones(*experts, blocks(n), blocks(k), device=where), layout)
