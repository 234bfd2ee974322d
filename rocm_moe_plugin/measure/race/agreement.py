"""Comparing a backend with the engine's own call, on a loaded layer.

The self-check shows that a kernel computes our reference. This shows that the engine computes it
too, from the bytes that it has loaded, and that the kernel does so on those bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ...planning.self_check import cycled, row_errors
from ...planning.timed_case import PROBE_ROWS, TimedCase

# A kernel that rounds no more than the engine's lies within twice that rounding of it.
MULTIPLE = 2
WORST_ROW = 3  # times the rounding of a typical one
COMPARED_ROWS = 128  # at the end of a batch
Run = Callable[..., Any]  # a layer's call on one batch of inputs


class NoVerdictError(Exception):
    """The layer's output shows nothing, as with dummy weights."""


class Agreement:
    """A few distinct inputs, the engine's answers to them, and how near a backend must come."""

    def __init__(
        self,
        case: type[TimedCase],
        problem: Any,
        probe: tuple[torch.Tensor | None, ...],
        reference: Run,
        engine: Run | None,  # None where it cannot read the weights: the reference stands in
    ) -> None:
        self._case, self._problem, self._probe = case, problem, probe
        right, rounding = self._answers(reference), case.rounding(problem)
        self._expected = self._answers(engine) if engine else right
        errors = row_errors(self._expected, right)
        self._counts = self._expected.isfinite().all(1)
        telling = self._counts & (self._expected.any(1) | right.any(1))
        if not telling.any():
            raise NoVerdictError("the layer's output is zero or not finite, as with dummy weights")

        outliers = telling & (errors > WORST_ROW * rounding)
        typical, worst = errors[telling].median().item(), errors[telling].max().item()
        self.misread: str | None = None  # how our reference differs from the engine, if it does
        if typical > rounding or outliers.sum() > case.near_ties * telling.sum():
            self.misread = (
                f"so does our reference, by {typical:.3g} in a typical row and {worst:.3g} in the "
                f"worst, where rounding gives {rounding}"
            )
        self._counts &= ~outliers
        self._limit = max(MULTIPLE * errors.where(self._counts, 0).max().item(), rounding)
        self._ours = self._expected, self._limit
        if own := case.own_rounding(problem):  # so ours differ by the engine's rounding, no more
            self._ours = right, own
            self._limit = MULTIPLE * rounding  # its own may vary with the batch size

    def fault(self, run: Run, tokens: int, *, ours: bool = True) -> str | None:
        """Describe how a batch of `tokens` differs from the engine's answers, or return None.

        Without `ours`, the batch goes to the engine's kernel, by way of our hook.
        """
        if self.misread:
            return self.misread
        actual = self._rows(
            run, (part if part is None else cycled(part, tokens) for part in self._probe)
        )
        source = torch.arange(tokens, device=actual.device)[-COMPARED_ROWS:] % PROBE_ROWS
        expected, limit = self._ours if ours else (self._expected, self._limit)
        errors = row_errors(actual, expected[source]).where(self._counts[source], 0)
        if (worst := errors.max().item()) > limit:
            return f"the worst row is off by {worst:.3g} (limit {limit:.3g})"
        return None

    def _answers(self, run: Run) -> torch.Tensor:
        """Return the output for each distinct row. No batch exceeds the engine's token limit."""
        step = self._problem.max_tokens
        batches = (
            (part if part is None else part[start : start + step].clone() for part in self._probe)
            for start in range(0, PROBE_ROWS, step)
        )
        return torch.cat([self._rows(run, batch) for batch in batches])

    def _rows(self, run: Run, batch: Iterable[torch.Tensor | None]) -> torch.Tensor:
        return self._case.as_rows(self._problem, run(*batch))[-COMPARED_ROWS:].double()
