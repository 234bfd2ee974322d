"""A router in serving: its routing, and the batches that reach it."""

from __future__ import annotations

from dataclasses import dataclass

from .routing import Routing


@dataclass(frozen=True, kw_only=True)
class RouterProblem:
    routing: Routing
    max_tokens: int = 8192
    logits_dtypes: tuple[str, ...] = ("float32", "bfloat16")  # those that may arrive
    bias_dtype: str | None = "float32"
    grouped: bool = True  # the engine uses its grouped router, as some models do for one group

    def __str__(self) -> str:
        return str(self.routing)
