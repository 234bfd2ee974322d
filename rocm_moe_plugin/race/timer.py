"""GPU time of calls, from replays of graphs: the way that an engine runs a decode step."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from ..timed_case import Calls, cache_bytes

Timer = Callable[[Sequence[Calls]], list[list[float]]]  # gives each contender's samples
SAMPLES = 5
FEW_CALLS = 16  # the GPU may replay fewer than this faster than the host can launch them
HEAD_START = 128  # evictions, which keep the GPU busy while the host queues every replay


def can_time(where: torch.device) -> bool:
    return where.type == "cuda"


def cold_timer(where: torch.device) -> ColdTimer:
    return ColdTimer(where)


def wall_timer(contenders: Sequence[Calls]) -> list[list[float]]:
    """Return wall-clock samples of one call each, for a rehearsal in Triton's interpreter."""

    def sample(calls: Calls) -> float:
        start = time.perf_counter()
        calls[0]()
        return (time.perf_counter() - start) * 1e6

    return [[sample(calls), sample(calls)] for calls in contenders]


class GraphTimer:
    def __init__(self, evict: Callable[[], object] = lambda: None, head_start: int = 0) -> None:
        self._stream, self._evict, self._head_start = torch.cuda.Stream(), evict, head_start
        # Each graph takes over the last one's memory, which must outlive it to be shared.
        self._last: torch.cuda.CUDAGraph | None = None

    def __call__(self, contenders: Sequence[Calls]) -> list[list[float]]:
        """Return samples of microseconds per call. Contenders alternate, to cancel clock drift."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graphs = [self._capture(calls) for calls in contenders]
            turns = graphs * (SAMPLES if len(graphs) == 1 else 2 * SAMPLES)
            marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in turns]
            if self._head_start and len(contenders[0]) < FEW_CALLS:
                self._capture([self._evict] * self._head_start).replay()  # `_last` keeps it alive
            for graph in graphs * 2:  # warms up, and lets the host run ahead of the GPU
                self._evict()
                graph.replay()
            for graph, (start, end) in zip(turns, marks, strict=True):
                self._evict()
                start.record()
                graph.replay()
                end.record()
        torch.cuda.synchronize()
        us = [start.elapsed_time(end) * 1e3 for start, end in marks]
        return [
            [sample / len(calls) for sample in us[index :: len(graphs)]]
            for index, calls in enumerate(contenders)
        ]

    def _capture(self, calls: Calls) -> torch.cuda.CUDAGraph:
        calls[0]()  # whatever it loads or allocates once, it does outside the graph
        self._stream.synchronize()
        graph, last, self._last = torch.cuda.CUDAGraph(), self._last, None
        # An engine's other threads, such as NCCL's watchdog, may use the GPU meanwhile.
        graph.capture_begin(last.pool() if last else None, capture_error_mode="thread_local")
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        self._last = graph
        return graph


class ColdTimer:
    """Evicts the GPU's last-level cache before each replay, by reading a larger buffer.

    Writing it would leave dirty lines, to be written back during the replay. The buffer is given
    back after each use, to make room for the next contender's self-check.
    """

    def __init__(self, where: torch.device) -> None:
        self._where, self._bytes = where, cache_bytes(where) * 3 // 2
        self._timer = GraphTimer(self._evict, HEAD_START)

    def __call__(self, contenders: Sequence[Calls]) -> list[list[float]]:
        with self._with_buffer():
            return self._timer(contenders)

    def _evict(self) -> None:
        self._buffer.max()

    @contextmanager
    def _with_buffer(self) -> Iterator[None]:
        self._buffer = torch.empty(self._bytes // 4, dtype=torch.int32, device=self._where)
        try:
            yield
        finally:
            del self._buffer
            torch.cuda.empty_cache()
