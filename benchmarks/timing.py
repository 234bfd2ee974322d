"""GPU time of a call, from replays of a graph."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

from rocm_moe_plugin.planning.timed_case import cache_bytes

REPLAYS = 9


def graph_us(calls: Sequence[Callable[[], object]]) -> float:
    """Median microseconds a call, over back-to-back replays of one graph that holds them all."""
    calls[0]()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
        for mark in marks:  # the first replay only warms up
            graph.replay()
            mark.record()
    marks[-1].synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(marks)) * 1e3 / len(calls)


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
