"""Operands for timing one problem: what `tune` and the race need of an operator on the GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch

from .selection import Step
from .self_check import worst_row_error

Run = Callable[..., Any]  # a kernel that is bound to its weights, and takes a batch
Calls = Sequence[Callable[[], object]]
# Between two sound kernels, rounding gives 0.05, or 0.2 if one has four-bit activations. A weight
# that is read in the wrong layout gives over 1, and scales off by a factor of two give 0.5.
AGREEMENT = 0.35
COMPARED_ROWS = 64


class TimedCase(ABC):
    """Weights and inputs like a model's. Form 0 of the input is the usual one."""

    forms: ClassVar[int] = 1
    copies = 1  # of the weights, so that no call finds its own in the cache
    engine_operands: tuple[object, ...]  # from which an engine builds its own kernel

    def __init__(self, problem: Any, layouts: Sequence[str], where: torch.device) -> None:
        self._rng = torch.Generator(where).manual_seed(0)

    @abstractmethod
    def runs(self, step: Step, layout: str) -> list[Run]:
        """Return the step's kernel, bound to each copy of the weights."""

    @abstractmethod
    def fault(self, run: Run, tokens: int, forms: int, *, ours: bool) -> str | None:
        """Describe what `run` gets wrong on the first `forms` forms of input, or return None."""

    @abstractmethod
    def calls(self, runs: Sequence[Run], tokens: int, form: int) -> Calls:
        """Return enough calls for one graph replay to time."""

    @staticmethod
    @abstractmethod
    def inputs(
        problem: Any, tokens: int, form: int, rng: torch.Generator
    ) -> Iterator[tuple[Any, ...]]:
        """Yield the inputs of one call after another, without end."""

    @staticmethod
    def disagreement(ours: Callable[[], Any], theirs: Callable[[], Any]) -> str | None:
        """Run two kernels on a loaded layer, and describe how their outputs differ, if they do."""
        actual, expected = (run()[-COMPARED_ROWS:].float().clone() for run in (ours, theirs))
        if not expected.isfinite().all():  # as with dummy weights
            return None
        error = worst_row_error(actual, expected)
        return f"the worst row is off by {error:.3g}" if error > AGREEMENT else None

    @staticmethod
    def compile(problem: Any, layout: str, launch: Any, tokens: int, where: torch.device) -> None:
        """Launch a Triton variant once on empty operands, so that it lands in the disk cache."""
        raise NotImplementedError(f"{problem} has no launch settings")


def normal(rng: torch.Generator, *shape: int, dtype: str) -> torch.Tensor:
    return torch.randn(shape, generator=rng, device=rng.device, dtype=getattr(torch, dtype))


def cache_bytes(where: torch.device) -> int:
    """Return the size of the last-level cache. torch does not report CDNA's Infinity Cache."""
    if where.type != "cuda":
        return 0
    return 256 << 20 if torch.version.hip else torch.cuda.get_device_properties(where).L2_cache_size
