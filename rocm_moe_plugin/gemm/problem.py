"""A linear problem: everything about a layer but its tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ..formats.spec import BLOCK, BLOCK_FP8, BPRESHUFFLE, LAYOUTS, PLAIN, WeightFormat

__all__ = ["BLOCK", "BPRESHUFFLE", "LAYOUTS", "PLAIN", "LinearProblem", "blocks", "shuffle_refusal"]


def blocks(size: int) -> int:
    """Return how many scale blocks cover `size` values."""
    return (size + BLOCK - 1) // BLOCK


def shuffle_refusal(n: int, k: int) -> str | None:
    """Return why an [n, k] weight cannot be shuffled, or None if it can."""
    if n % 16:
        return f"N={n} is not a multiple of 16"
    if k % BLOCK:
        return f"K={k} is not a multiple of {BLOCK}"
    return None


@dataclass(frozen=True, kw_only=True)
class LinearProblem:
    format: ClassVar[WeightFormat] = BLOCK_FP8

    n: int
    k: int
    fp8: str
    out_dtype: str = "bfloat16"
    max_tokens: int = 8192
    keep_plain: str | None = None  # why the weight must stay as it is, if it must
    copies_scales: bool = False  # its input's scales come from a kernel that cannot transpose them
    has_bias: bool = False

    @property
    def may_shuffle(self) -> bool:
        return not (self.keep_plain or shuffle_refusal(self.n, self.k))

    def __str__(self) -> str:
        return f"{self.n}x{self.k}"
