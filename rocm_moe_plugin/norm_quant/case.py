"""Operands on which `norm_quant` is checked and raced."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import torch

from ..formats.spec import BLOCK
from ..gemm.linear.torch_backend import dequantize, quantize
from ..planning.selection import REFERENCE
from ..planning.self_check import SelfCheck, cycled
from ..planning.timed_case import TimedCase, normal
from .dispatch import run_norm_quant
from .problem import NormQuantProblem

Get = Callable[[], torch.Tensor]
DISTINCT_ROWS = 31
EPSILON = 1e-5
NORM_TOLERANCE = 2**-7  # a last bit of bf16, which another order of summing can tip
QUANTIZER_TOLERANCE = 1e-3  # on the same 16-bit values


class NormQuantCheck(SelfCheck):
    """Random rows, from so small that epsilon counts. Each 128 values have a size of their own."""

    def __init__(self, problem: NormQuantProblem, where: torch.device) -> None:
        super().__init__(where)
        self._problem, self._fp8 = problem, getattr(torch, problem.fp8)
        dtype, k = getattr(torch, problem.dtype), problem.hidden
        decades = 1 - torch.arange(DISTINCT_ROWS, device=where)[:, None] % 6
        sizes = 10.0 ** decades.float() * (4 * self._uniform(DISTINCT_ROWS, k // BLOCK)).exp2()
        values = self._normal(2, DISTINCT_ROWS, k) * sizes.repeat_interleave(BLOCK, 1)
        self._x, self._residual = values.to(dtype)
        self._weight = (0.5 + self._uniform(k)).to(dtype)

    def fault(self, backend: str, tokens: int, launch: None = None) -> str | None:
        """Describe what the backend gets wrong, with or without a residual, or return None."""
        residuals = (self._residual, None) if self._problem.has_residual else (None,)
        faults = (fault for each in residuals for fault in self._faults(backend, tokens, each))
        return next(filter(None, faults), None)

    def _faults(
        self, backend: str, tokens: int, residual: torch.Tensor | None
    ) -> Iterator[str | None]:
        constants = self._weight, EPSILON, self._fp8
        right = run_norm_quant(REFERENCE, self._x, residual, *constants, keep_normed=True)
        # A slice of wider rows, as MLA's query is.
        x = cycled(torch.nn.functional.pad(self._x, (0, 64), value=1.0), tokens)[:, :-64]
        batch = None if residual is None else cycled(residual, tokens)
        run = functools.partial(run_norm_quant, backend, x, batch, *constants)

        def compare(name: str, get: Get, expected: torch.Tensor, limit: float) -> str | None:
            size, varies = f"M={tokens}, in {name}", self._can_vary(backend)
            return self._compare(
                get, expected, tokens, size=size, tolerance=limit, repeatable=varies
            )

        def output(name: str) -> torch.Tensor:
            return getattr(run(keep_normed=True), name)

        def dequantized(column_major: bool) -> torch.Tensor:
            return dequantize(*run(column_major=column_major)[:2])

        for name, tolerance in ("residual", 0.0), ("normed", NORM_TOLERANCE):
            if (expected := getattr(right, name)) is not None:
                get = functools.partial(output, name)
                yield compare(f"the {name} values", get, expected, tolerance)
        # One last bit in a group's peak would round the whole group afresh. So the FP8 values are
        # held to the backend's own 16-bit ones, which have just passed.
        expected = dequantize(*quantize(output("normed")[:DISTINCT_ROWS], self._fp8))
        for column_major in (False, True):
            get = functools.partial(dequantized, column_major)
            yield compare("the FP8 values", get, expected, QUANTIZER_TOLERANCE)


class TimedNormQuant(TimedCase):
    """Only the race times it, on an engine's own layers, so it has no weights to build."""

    @staticmethod
    def inputs(
        problem: NormQuantProblem, tokens: int, form: int, rng: torch.Generator
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        x = normal(rng, tokens, problem.hidden, dtype=problem.dtype)
        residual = normal(rng, *x.shape, dtype=problem.dtype) if problem.has_residual else None
        return itertools.repeat((x, residual))
