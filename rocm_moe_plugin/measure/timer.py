"""GPU time of calls, from replays of graphs as in a decode step, and the host's time to launch."""

from __future__ import annotations

import functools
import math
import socket
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from statistics import median
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..planning.timed_case import Calls, cache_bytes
from . import compat

Timer = Callable[[Sequence[Calls]], list[list[float]]]  # gives each contender's samples
SAMPLES = 5
HOST_CALLS = 8  # of each contender, between two waits for the GPU
HOST_US = 50_000  # of the GPU's time, that the calls which time the host may take
MIN_HOST_CALLS = 3
ROUND_US = 10_000  # a replay of each contender. One call that outlasts this takes fewer samples
LONG_SAMPLES = 3  # in each of such a call's two turns
FEW_CALLS = 16  # the GPU may replay fewer than this faster than the host can launch them
HEAD_START_US = 4000  # of evictions, which keep the GPU busy while the host queues every replay
PROBE_US = 8000  # a long run takes several of a shared GPU's time slices
MIN_PROBE_CALLS, MAX_PROBE_CALLS = 4, 512
LONG_RUNS, SINGLE_CALLS = 3, 32


def can_time(where: torch.device) -> bool:
    return where.type == "cuda"


def card(where: torch.device) -> Hashable | None:
    """Return what identifies a GPU's package, which its partitions (CPX, DPX, MIG) share."""
    if where.type != "cuda":
        return None
    gpu: Any = torch.cuda.get_device_properties(where)
    return socket.gethostname(), gpu.pci_domain_id, gpu.pci_bus_id


def cold_timer(where: torch.device) -> ColdTimer:
    return ColdTimer(where)


def wall_timer(contenders: Sequence[Calls]) -> list[list[float]]:
    """Return wall-clock samples of one call each, for a rehearsal in Triton's interpreter."""

    def sample(calls: Calls) -> float:
        start = time.perf_counter()
        calls[0]()
        return (time.perf_counter() - start) * 1e6

    return [[sample(calls), sample(calls)] for calls in contenders]


def host_us(contenders: Sequence[Calls], gpu_us: float = 0.0) -> list[float]:
    """Return the host's median time to launch a call of each contender, with no wait for the GPU.

    Contenders alternate call by call, since a shared host's speed can halve within a second.
    `gpu_us` is the GPU's time for a call of each, if it is known: long calls are made fewer times.
    """
    samples: list[list[float]] = [[] for _ in contenders]
    count = min(max(int(HOST_US / max(gpu_us, 1)), MIN_HOST_CALLS), SAMPLES * HOST_CALLS)
    for left in range(count, 0, -HOST_CALLS):
        torch.cuda.synchronize()  # a full queue would make the host wait
        for turn in islice(cycle(zip(*contenders, strict=True)), min(left, HOST_CALLS)):
            for own, call in zip(samples, turn, strict=True):
                start = time.perf_counter()
                call()
                own.append((time.perf_counter() - start) * 1e6)
    return list(map(median, samples))


class GraphTimer:
    def __init__(self, evict: Callable[[], object] = lambda: None) -> None:
        self._stream, self._evict = torch.cuda.Stream(), evict
        # Each graph takes over the last one's memory, which must outlive it to be shared.
        self._last: torch.cuda.CUDAGraph | None = None

    def __call__(
        self, contenders: Sequence[Calls], head_start: int = 0, brief: bool = False
    ) -> list[list[float]]:
        """Return samples of microseconds per call. Contenders alternate, to cancel clock drift.

        `brief` halves the replays, for calls that outlast `ROUND_US`.
        """
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graphs = [self._capture(calls) for calls in contenders]
            turns = graphs * (SAMPLES if len(graphs) == 1 or brief else 2 * SAMPLES)
            if head_start and len(contenders[0]) < FEW_CALLS:
                self._capture([self._evict] * head_start).replay()  # `_last` keeps it alive
            us = _replay(graphs if brief else graphs * 2, turns, between=self._evict)
        return [
            [sample / len(calls) for sample in us[index :: len(graphs)]]
            for index, calls in enumerate(contenders)
        ]

    def round_us(self, contenders: Sequence[Calls]) -> float:
        """Return roughly how long one replay of every contender takes, from a single sample."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graphs = [self._capture(calls) for calls in contenders]
            return sum(_replay([], graphs, between=lambda: None))

    def in_turns(
        self, contenders: Sequence[Calls], release: Callable[[], None]
    ) -> list[list[float]]:
        """Return samples of contenders that do not fit in memory together. Each has two turns.

        `release` frees what a call keeps for the next one, such as an engine's workspace.
        """
        samples: list[list[float]] = [[] for _ in contenders]
        for own, calls in [*zip(samples, contenders, strict=True)] * 2:
            self.forget()
            release()
            torch.cuda.empty_cache()
            with torch.cuda.stream(self._stream):
                graph = self._capture(calls, frugal=True)
                us = _replay([], [graph], between=lambda: None)
                if us[0] > ROUND_US:  # which dwarfs what a first replay costs
                    us += _replay([], [graph] * (LONG_SAMPLES - 1), between=lambda: None)
                else:
                    us = _replay([graph] * 2, [graph] * SAMPLES, between=lambda: None)
            own += (sample / len(calls) for sample in us)
            del graph
        self.forget()
        return samples

    def forget(self) -> None:
        """Give the graphs' memory back."""
        torch.cuda.synchronize()
        self._last = None
        torch.cuda.empty_cache()

    def slowdown(self, call: Callable[[], object], count: int) -> float:
        """Return a call's time in a run of `count`, over its time alone, each at its fastest.

        Another process slows every long run, however steadily, but some single call slips in
        between its kernels. With none this is under 1, since a single call pays for a whole replay.
        """
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run, single = self._capture([call] * count), self._capture([call])
            turns = [run] * LONG_RUNS + [single] * SINGLE_CALLS
            us = _replay([single, run], turns, between=lambda: None)
        return min(us[:LONG_RUNS]) / count / min(us[LONG_RUNS:])

    def _capture(self, calls: Calls, *, frugal: bool = False) -> torch.cuda.CUDAGraph:
        calls[0]()  # whatever it loads or allocates once, it does outside the graph
        self._stream.synchronize()
        if frugal:  # a graph cannot use the memory of that call
            torch.cuda.empty_cache()
        graph, last, self._last = torch.cuda.CUDAGraph(), self._last, None
        with _capturing(graph, last.pool() if last else torch.cuda.graph_pool_handle()):
            for call in calls:
                call()
        self._last = graph
        return graph


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Capture the block. If that fails, raise the first error, and leave torch usable."""

    def end() -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            compat.forget_failed_capture(pool)
            raise

    # An engine's other threads, such as NCCL's watchdog, may use the GPU meanwhile.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    except BaseException:
        with suppress(RuntimeError):
            end()
        raise
    end()


def _replay(
    warm_up: Sequence[torch.cuda.CUDAGraph],
    turns: Sequence[torch.cuda.CUDAGraph],
    between: Callable[[], object],
) -> list[float]:
    """Return the microseconds of each turn. The warm-up lets the host run ahead of the GPU."""
    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in turns]
    for graph in warm_up:
        between()
        graph.replay()
    for graph, (start, end) in zip(turns, marks, strict=True):
        between()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in marks]


class ColdTimer:
    """Evicts the GPU's last-level cache before each replay, by reading a larger buffer.

    Writing it would leave dirty lines, to be written back during the replay. The buffer is given
    back after each use, to make room for the next contender's self-check.
    """

    def __init__(self, where: torch.device) -> None:
        self._where, self._bytes = where, cache_bytes(where) * 3 // 2
        held: list[torch.Tensor] = []  # no cycle through `self`, which would keep the graphs alive
        self._held, self._evict = held, lambda: held[0].max()
        self._timer = GraphTimer(self._evict)

    def __call__(self, contenders: Sequence[Calls], brief: bool = False) -> list[list[float]]:
        with self._with_buffer():
            return self._timer(contenders, self._evictions(HEAD_START_US), brief)

    def round_us(self, contenders: Sequence[Calls]) -> float:
        return self._timer.round_us(contenders)

    def in_turns(
        self, contenders: Sequence[Calls], release: Callable[[], None]
    ) -> list[list[float]]:
        """See `GraphTimer.in_turns`. Batches so large evict their own weights."""
        return self._timer.in_turns(contenders, release)

    def forget(self) -> None:
        self._timer.forget()

    def slowdown(self) -> float:
        """Return how much other processes slow a long run of evictions."""
        with self._with_buffer():
            count = max(self._evictions(PROBE_US), MIN_PROBE_CALLS)
            return self._timer.slowdown(self._evict, count)

    def _evictions(self, us: float) -> int:
        """Return how many evictions last this long. Bandwidths differ thirtyfold among GPUs."""
        return min(math.ceil(us / self._eviction_us), MAX_PROBE_CALLS)

    @functools.cached_property
    def _eviction_us(self) -> float:
        return min(self._timer([[self._evict]])[0])

    @contextmanager
    def _with_buffer(self) -> Iterator[None]:
        self._held.append(torch.empty(self._bytes // 4, dtype=torch.int32, device=self._where))
        try:
            yield
        finally:
            self._held.clear()
            torch.cuda.empty_cache()


def as_compiled(call: Callable[[], object]) -> Callable[[], object]:
    """Return the ops of a call with no Python between them, as a compiled graph would launch them.

    Allocations and views are left out, since they cost such a graph next to nothing.
    """
    with _Recorder() as recorder:
        call()
    return lambda: [op() for op in recorder.ops]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Callable[[], object]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(op, *args, **kwargs or {})
        if not (op.is_view or "empty" in op.__name__):
            self.ops.append(call)
        return call()
