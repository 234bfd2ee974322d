"""Elapsed GPU time from a profile: from the start of the first kernel to the end of the last.

A sum of kernel times is no measure of a step. It counts overlapping kernels twice (vLLM runs the
shared expert on a second stream), and leaves out the gaps between kernels.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch


class Kernel(NamedTuple):
    start_ns: int
    end_ns: int
    launch: int  # the host's call; all the kernels of one graph replay share it


def profile_kernels(run: Callable[[], object]) -> list[Kernel]:
    """Return every kernel and copy that `run` puts on the GPU, on any stream."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return [
        Kernel(event.start_ns(), event.start_ns() + event.duration_ns(), event.correlation_id())
        for event in profile.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA
    ]


def span_us(kernels: Sequence[Kernel]) -> float:
    """Return the time from the earliest start to the latest end."""
    return (max(k.end_ns for k in kernels) - min(k.start_ns for k in kernels)) / 1e3


def step_replays(kernels: Sequence[Kernel], steps: int) -> list[list[Kernel]]:
    """Return the kernels of each decode step, which must be one replay of the largest graph.

    Smaller graphs (the pieces of a prefill) and eager kernels (sampling) are left out.
    """
    launches = defaultdict(list)
    for kernel in kernels:
        launches[kernel.launch].append(kernel)
    largest = max(map(len, launches.values()), default=0)
    replays = [launch for launch in launches.values() if 2 * len(launch) > largest]
    if len(replays) != steps:
        raise ValueError(
            f"expected one graph replay for each of {steps} decode steps; the profile has "
            f"{len(replays)} launches of about {largest} kernels"
        )
    return replays
