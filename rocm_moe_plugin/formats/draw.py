"""Random bytes for a stack of sample weights, which each format's `sample` gives a meaning."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import flydsl_layout, mx_layout
from .spec import FLYDSL, WeightFormat

BYTE = torch.uint8
STEP = 256  # units between two experts: as aligned as a real stack's, so the same kernels compile


class OverlappingStack(torch.Tensor):
    """Tells Triton the size of a real stack. On AMD it compiles otherwise for one past 2 GiB."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def ptr_range(self) -> int:
        return self.numel() * self.itemsize

    def view(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return super().view(*args, **kwargs).as_subclass(OverlappingStack)


@dataclass(frozen=True, kw_only=True)
class Draw:
    """What is asked of a stack [experts, n, k] of random weights."""

    rng: torch.Generator
    experts: int
    n: int
    k: int
    projections: int  # that are stacked in its rows
    layout: str
    # The experts that get values. With None all do, and they overlap in memory, so that the stack
    # takes little more than one matrix. Only our kernels can read that.
    filled: Sequence[int] | None
    exponent: int  # a weight is about this power of two
    few_bits: bool  # so that sums of FP8 products are exact in any order
    fp8: str
    dtype: str  # the activations'

    def bytes(
        self, shape: tuple[int, ...], keep: int = 0xFF, force: int = 0, unit: torch.dtype = BYTE
    ) -> torch.Tensor:
        """Return random integers with only the bits of `keep`, and with all those of `force`."""
        drawn = torch.empty(shape, dtype=unit, device=self.rng.device)
        drawn.view(BYTE).random_(256, generator=self.rng)
        return drawn.bitwise_and_(keep).bitwise_or_(force)

    def scale_bytes(self, spec: WeightFormat, keep: int, force: int = 0) -> torch.Tensor:
        """Return a byte for each scale, dense along N."""
        return self.bytes((self.experts, *spec.scale_shape(self.n, self.k)[::-1]), keep, force).mT

    def values(
        self, row: int, keep: int = 0xFF, force: int = 0, unit: torch.dtype = BYTE
    ) -> torch.Tensor:
        """Return the stack, in its layout, with `row` units to a row. No two experts are alike."""
        shape = self.experts, self.n, row
        if self.filled is None:
            run = self.bytes((self.n * row + (self.experts - 1) * STEP,), keep, force, unit)
            return run.as_strided(shape, (STEP, row, 1)).as_subclass(OverlappingStack)
        data = torch.zeros(shape, dtype=unit, device=self.rng.device)
        for expert in self.filled:  # one at a time, so that shuffling needs no second stack
            matrix = self.bytes(shape[1:], keep, force, unit)
            if self.layout == FLYDSL:
                data[expert] = flydsl_layout.shuffle_values(matrix)
            else:
                data[expert] = mx_layout.shuffle_values(matrix, self.layout)
        return data
