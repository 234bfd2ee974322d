"""GPU time of a call, from replays of a graph."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

import torch

from rocm_moe_plugin.measure.timer import GraphTimer
from rocm_moe_plugin.planning.timed_case import cache_bytes


def graph_us(calls: Sequence[Callable[[], object]]) -> float:
    """Return the median microseconds of a call, in replays of one graph that holds them all."""
    return statistics.median(GraphTimer()([calls])[0])


def copies_past_the_cache(nbytes: int) -> int:
    """How many copies of a weight to rotate through, so that each is read from memory."""
    return max(3, -(-3 * cache_bytes(torch.device("cuda")) // nbytes))


def copy_bandwidth() -> float:
    """Bytes a second, read plus written, of a 1 GiB copy: the ceiling for a decode GEMM."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    # By a kernel: in a graph, `copy_` would go to the slower copy engine.
    return 2 * source.nbytes / graph_us([lambda: torch.neg(source, out=target)] * 4) * 1e6


def extra_bytes(call: Callable[[], object]) -> int:
    """The peak memory of a call, its result included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
