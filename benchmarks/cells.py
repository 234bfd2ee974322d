"""A cell is one problem and its contenders. Each is checked first, and timed only if right."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .timing import extra_bytes, graph_us

OURS = "ours"
Calls = Sequence[Callable[[], Any]]


@dataclass
class Cell:
    # Factories of calls, so that a contender that is not installed raises only when it is used.
    contenders: dict[str, Callable[[], Calls]]
    error: Callable[[Any], float]  # of one call's result, against the reference
    tolerance: float
    bytes_moved: float | None = None  # the fewest that a call must move, if it is memory-bound
    weighs_memory: bool = False
    peer_tolerance: float = 0.0  # if a peer rounds more coarsely by design

    def ready(self, absent: dict[str, str]) -> Iterator[tuple[str, Calls]]:
        """Yield the contenders that run and are right; put the others' reasons in `absent`."""
        for name, prepare in self.contenders.items():
            try:
                calls = prepare()
                error = self.error(calls[0]())
                if not error <= max(
                    self.tolerance, self.peer_tolerance * (not name.startswith(OURS))
                ):
                    raise ArithmeticError(f"the worst row is off by {error:.3g}")
            except Exception as reason:
                if name.startswith(OURS):
                    raise
                absent[name] = f"{reason!r:.160}"
            else:
                yield name, calls

    def measure(self) -> dict[str, Any]:
        torch.cuda.empty_cache()  # earlier cells' graph pools, which a capture cannot reclaim
        result: dict[str, Any] = {"us": {}, "absent": {}}
        if self.bytes_moved:
            result["bytes_moved"] = round(self.bytes_moved)
        for name, calls in self.ready(result["absent"]):
            result["us"][name] = round(graph_us(calls), 2)
            if self.weighs_memory:
                result.setdefault("peak_bytes", {})[name] = extra_bytes(calls[0])
        return result


def random_fp8(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a stack of FP8 weights, and block scales that keep outputs as large as inputs."""
    *_, n, k = shape
    values = torch.empty(shape, device="cuda", dtype=torch.float8_e4m3fn)
    for matrix in values:
        matrix.copy_(torch.randn(n, k, device="cuda") * 32)
    return values, (torch.rand(len(values), n // 128, k // 128, device="cuda") + 0.5) / (
        32 * k**0.5
    )
