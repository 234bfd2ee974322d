"""A stack of random matrices in the memory of one, for a self-check beside a loaded model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

STEP = 256  # bytes between two experts: as aligned as a real stack's, so the same kernels compile


class OverlappingStack(torch.Tensor):
    """Tells Triton the size of a real stack. On AMD it compiles otherwise for one past 2 GiB."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def ptr_range(self) -> int:
        return self.numel() * self.itemsize

    def view(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return super().view(*args, **kwargs).as_subclass(OverlappingStack)


def overlapping_stack(
    random_bytes: Callable[[int], torch.Tensor], experts: int, n: int, row_bytes: int
) -> torch.Tensor:
    """Return [experts, n, row_bytes] as windows on one run of bytes, so that no two are alike."""
    run = random_bytes(n * row_bytes + (experts - 1) * STEP)
    stack = run.as_strided((experts, n, row_bytes), (STEP, row_bytes, 1))
    return stack.as_subclass(OverlappingStack)
