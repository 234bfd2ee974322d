"""Operands for timing one problem: what `rocm-moe tune` needs of an operator on the GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from .selection import Step

Run = Callable[..., Any]  # a kernel that is bound to its weights, and takes a batch
Calls = Sequence[Callable[[], object]]


class TimedCase(ABC):
    """Weights and inputs like a model's. Form 0 of the input is the usual one."""

    forms: ClassVar[int] = 1
    copies = 1  # of the weights, so that no call finds its own in the cache
    engine_operands: tuple[object, ...]  # from which an engine builds its own kernel

    def __init__(self, problem: Any, layouts: Sequence[str], where: torch.device) -> None:
        self._rng = torch.Generator(where).manual_seed(0)

    def _normal(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(shape, generator=self._rng, device=self._rng.device, dtype=dtype)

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
    def compile(problem: Any, layout: str, launch: Any, tokens: int, where: torch.device) -> None:
        """Launch a Triton variant once on empty operands, so that it lands in the disk cache."""
        raise NotImplementedError(f"{problem} has no launch settings")


def cache_bytes(where: torch.device) -> int:
    """Return the size of the last-level cache. torch does not report CDNA's Infinity Cache."""
    if where.type != "cuda":
        return 0
    return 256 << 20 if torch.version.hip else torch.cuda.get_device_properties(where).L2_cache_size
