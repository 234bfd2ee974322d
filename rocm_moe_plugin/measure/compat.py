"""Workarounds for the releases of torch in users' images."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch


def forget_failed_capture(pool: Any) -> None:
    """Tell torch that a capture on this stream, which it could not end, is over.

    Otherwise it frees no cached memory again, and its default generator refuses to draw.
    """
    with suppress(AttributeError, RuntimeError):  # torch 2.13 does this itself
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    graph = torch.cuda.CUDAGraph()  # only a capture that ends releases the generator
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device="cuda")
    graph.capture_end()
