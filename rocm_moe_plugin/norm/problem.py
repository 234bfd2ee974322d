"""A norm in serving: its width and types, and the linear that it feeds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class NormQuantProblem:
    hidden: int
    n: int  # outputs of the linear. A race times the two together
    fp8: str
    dtype: str = "bfloat16"
    has_residual: bool = True  # a model's first layer has none, so both forms are then checked
    max_tokens: int = 8192

    def __str__(self) -> str:
        return f"{self.hidden}{' with a residual' if self.has_residual else ''}"
