"""GPU time of calls, from replays of graphs: the way that an engine runs a decode step."""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import pairwise

import torch

from ...timed_case import Calls

SAMPLES = 5


def wall_timer(contenders: Sequence[Calls]) -> list[list[float]]:
    """Return wall-clock samples of one call each, for a rehearsal in Triton's interpreter."""

    def sample(calls: Calls) -> float:
        start = time.perf_counter()
        calls[0]()
        return (time.perf_counter() - start) * 1e6

    return [[sample(calls), sample(calls)] for calls in contenders]


class GraphTimer:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        # Each graph takes over the last one's memory, which must outlive it to be shared.
        self._last: torch.cuda.CUDAGraph | None = None

    def __call__(self, contenders: Sequence[Calls]) -> list[list[float]]:
        """Return samples of microseconds per call. Contenders alternate, to cancel clock drift."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graphs = [self._capture(calls) for calls in contenders]
            turns = graphs * (SAMPLES if len(graphs) == 1 else 2 * SAMPLES)
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]
            for graph in graphs * 2:  # warms up, and lets the host run ahead of the GPU
                graph.replay()
            marks[0].record()
            for graph, mark in zip(turns, marks[1:], strict=True):
                graph.replay()
                mark.record()
        torch.cuda.synchronize()
        us = [start.elapsed_time(end) * 1e3 for start, end in pairwise(marks)]
        return [
            [sample / len(calls) for sample in us[index :: len(graphs)]]
            for index, calls in enumerate(contenders)
        ]

    def _capture(self, calls: Calls) -> torch.cuda.CUDAGraph:
        calls[0]()  # whatever it loads or allocates once, it does outside the graph
        self._stream.synchronize()
        graph, last, self._last = torch.cuda.CUDAGraph(), self._last, None
        graph.capture_begin(pool=last.pool() if last else None)
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        self._last = graph
        return graph
