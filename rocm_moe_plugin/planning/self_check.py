"""Comparing a kernel's output with the reference: the base of every operator's self-check."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

LAUNCHES = 3  # of a kernel that should give the same bits every time
CHUNK_VALUES = 1 << 23  # compared at a time, which bounds the temporary tensors


def worst_row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest relative L2 error of any row, or infinity if a value is not finite.

    One figure for the whole tensor would hide a bad row: a miscompiled GEMM that was 8% off
    kept a cosine similarity of 0.997.
    """
    if actual.shape != expected.shape:
        return math.inf
    return row_errors(actual, expected.double()).max().item() if actual.numel() else 0.0


def row_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return each row's relative L2 error, or infinity if it has a value that is not finite."""
    errors = (expected - actual).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
    return errors.nan_to_num(nan=math.inf, posinf=math.inf)


def cycled(distinct: torch.Tensor, rows: int) -> torch.Tensor:
    """Return a new tensor of `rows` rows that cycles through the `distinct` ones."""
    source = torch.arange(rows, device=distinct.device) % len(distinct)
    if distinct.element_size() == 1:  # FP8 cannot be indexed on every device
        return distinct.view(torch.uint8)[source].view(distinct.dtype)
    return distinct[source]


class SelfCheck(ABC):
    """Seeded operands for one problem, and the comparison of outputs with the reference's.

    A batch repeats a prime number of distinct rows. So the reference runs once, on those alone,
    and yet every row of every batch is compared, at every position in a tile.
    """

    def __init__(self, where: torch.device) -> None:
        self._where = where
        self._rng = torch.Generator(where).manual_seed(0)  # the engine's own seed is left alone
        self.worst_error = 0.0  # over all the outputs so far

    @abstractmethod
    def fault(self, backend: str, tokens: int, launch: Any = None) -> str | None:
        """Describe what the backend gets wrong at this batch size, or return None."""

    def _uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self._rng, device=self._where, dtype=torch.float32)

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._rng, device=self._where, dtype=torch.float32)

    def _can_vary(self, backend: str) -> bool:
        """Return whether launches could differ.

        Triton's interpreter runs its programs one by one.
        """
        return backend != "triton" or self._where.type != "cpu"

    def _compare(
        self,
        run: Callable[[], torch.Tensor],
        distinct: torch.Tensor,
        rows: int,
        *,
        size: str,
        tolerance: float,
        repeatable: bool,
    ) -> str | None:
        """Describe how `run()` differs from `rows` rows that cycle through `distinct`, if it does.

        A `repeatable` kernel is launched several times, and must give the same bits each time.
        The host waits for the GPU once. `size` names the batch in the description.
        """
        actual, shape = run(), (rows, distinct.shape[1])
        if actual.shape != shape:
            return f"the output has shape {tuple(actual.shape)}, not {shape}, at {size}"
        step = min(rows, len(distinct) * max(CHUNK_VALUES // distinct.numel(), 1))
        expected = cycled(distinct.float(), step)
        errors = torch.cat([row_errors(part, expected[: len(part)]) for part in actual.split(step)])

        # Outputs are overwritten once read. The allocator reuses their memory, where a right
        # answer left behind would hide rows that the next kernel never writes.
        varies = torch.zeros_like(errors, dtype=torch.bool)
        for _ in range(LAUNCHES - 1 if repeatable else 0):
            again = run()
            varies |= (again != actual).any(1)
            again.fill_(math.nan)
            del again
        actual.fill_(math.nan)

        worst, wrong, varying = torch.stack(
            [errors.max(), (errors > tolerance).sum(), varies.sum()]
        ).tolist()
        self.worst_error = max(self.worst_error, worst)
        if math.isinf(worst):
            return f"the output is not finite at {size}"
        if wrong:
            return (
                f"the worst row is off by {worst:.3g} at {size} "
                f"(limit {tolerance}; rows over it: {wrong:.0f})"
            )
        if varying:
            return f"the output changes between launches at {size} (rows affected: {varying:.0f})"
        return None
