"""Operands for timing one problem: what `tune` and the race need of an operator on the GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch

from ..formats.spec import BLOCK
from ..runtime import device
from .selection import Step

Run = Callable[..., Any]  # a kernel that is bound to its weights, and takes a batch
Calls = Sequence[Callable[[], object]]
Margin = Callable[[torch.Tensor], torch.Tensor]  # by how much each row of an input wins its picks
PROBE_ROWS = 31  # distinct ones, on which a layer is compared with the engine's
CANDIDATE_ROWS = 2048  # from which those with the clearest picks are taken
# What rounding can do to a typical row between two sound kernels, on input that FP8 holds exactly.
SIXTEEN_BIT_ROUNDING = 0.02  # bf16 gives 0.003, and eight K splits that are added in bf16 0.006
FP8_ROUNDING = 0.06  # an intermediate that each quantises in its own way gives 0.04
FP4_ROUNDING = 0.22  # an intermediate in MXFP4 gives 0.15, on input that it holds exactly


class TimedCase(ABC):
    """Inputs like a model's, for racing an engine's loaded layers. Form 0 is the usual one."""

    near_ties: ClassVar[float] = 0.0  # the share of rows that an engine may route otherwise

    @staticmethod
    @abstractmethod
    def inputs(
        problem: Any, tokens: int, form: int, rng: torch.Generator
    ) -> Iterator[tuple[Any, ...]]:
        """Yield the inputs of one call after another, without end."""

    @classmethod
    def probe(
        cls, problem: Any, form: int, rng: torch.Generator, margin: Margin | None
    ) -> tuple[Any, ...]:
        """Return the inputs on which a loaded layer is compared with the engine's own."""
        return next(cls.inputs(problem, PROBE_ROWS, form, rng))

    @staticmethod
    def as_rows(problem: Any, output: Any) -> torch.Tensor:
        """Return a call's output as a matrix with a row for each token."""
        return output

    @staticmethod
    def rounding(problem: Any) -> float:
        """Return the most that the engine's rounding can move a typical row of the probe."""
        return FP8_ROUNDING

    @staticmethod
    def own_rounding(problem: Any) -> float | None:
        """Return how far a backend may be from our reference, if the engine rounds more."""
        return None

    @staticmethod
    def compile(problem: Any, layout: str, launch: Any, tokens: int, where: torch.device) -> None:
        """Launch a Triton variant once on empty operands, so that it lands in the disk cache."""
        raise NotImplementedError(f"{problem} has no launch settings")


class TunedCase(TimedCase):
    """A `TimedCase` with weights of its own, on which `tune` runs with no engine's layer."""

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


def normal(rng: torch.Generator, *shape: int, dtype: str) -> torch.Tensor:
    return torch.randn(shape, generator=rng, device=rng.device, dtype=getattr(torch, dtype))


def exact_in_fp8(rng: torch.Generator, rows: int, k: int, dtype: str) -> torch.Tensor:
    """Return random rows that every dynamic FP8 quantiser keeps exactly.

    Each value is 1.75 times a power of two, as 224 and 448 are. Rows and blocks differ in size, so
    that a misplaced scale shows, and the largest rows reach an activation's clamp.
    """

    def halvings(limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, generator=rng, device=rng.device, dtype=torch.int8)

    by_block = halvings(2, rows, -(-k // BLOCK)).repeat_interleave(BLOCK, 1)[:, :k]
    exponent = 1 - halvings(4, rows, 1) - by_block - halvings(2, rows, k)
    signs = 1 - 2 * halvings(2, rows, k)
    return exponent.to(getattr(torch, dtype)).exp2_().mul_(signs).mul_(1.75)


def clearest(candidates: torch.Tensor, margin: Margin | None) -> torch.Tensor:
    """Return the rows that win their picks by the most, so that no engine's rounding moves them."""
    assert margin is not None, "a layer that routes is entered with its margin"
    return candidates[margin(candidates).nan_to_num(0).topk(PROBE_ROWS).indices]


def cache_bytes(where: torch.device) -> int:
    """Return the size of the last-level cache, or more. torch reports no Infinity Cache."""
    if where.type != "cuda":
        return 0
    if not torch.version.hip:
        return torch.cuda.get_device_properties(where).L2_cache_size
    return device.describe(where).facts.cache_mib << 20
