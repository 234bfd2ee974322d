"""Filling Triton's disk cache from several processes, since one compiles a kernel at a time."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from ..forecast.deployment import Work
from ..runtime.device import Device
from .child import Child, ChildFailedError, announce
from .machine import local_device, raise_if_the_gpu_faulted

Jobs = Mapping[Hashable, Callable[[], object]]  # by kernel variant, a call that compiles it
TIMEOUT = 120.0


def compile_job(work: Work, layout: str, launch: object, tokens: int) -> Jobs:
    """Return the job that compiles one Triton variant."""
    return {
        (work.problem, layout, launch): functools.partial(_launch, work, layout, launch, tokens)
    }


def rule_jobs(work: Work, layouts: Iterable[str], gpu: Device) -> Jobs:
    """Return a job for every launch that our rules give this problem, the slowest first."""
    return {
        variant: job
        for layout in layouts
        for span in reversed(work.operator.checks.spans(work.problem))
        for launch in work.operator.checks.rule_launches(work.problem, layout, span[-1], gpu)
        for variant, job in compile_job(work, layout, launch, span[-1]).items()
    }


def _launch(work: Work, layout: str, launch: object, tokens: int) -> None:
    import torch

    try:
        work.operator.checks.timed_case().compile(
            work.problem, layout, launch, tokens, local_device()
        )
    finally:
        torch.cuda.empty_cache()


class Compilers:
    """A pool of compiling processes. With fewer than two, kernels compile when first run."""

    def __init__(self, processes: int) -> None:
        self._threads = ThreadPoolExecutor(processes) if processes > 1 else None
        self._children: dict[int, Child] = {}  # each thread waits on a process of its own
        self._begun: dict[Hashable, Future[bool]] = {}

    def __enter__(self) -> Compilers:
        return self

    def __exit__(self, *_: object) -> None:
        if self._threads:
            self._threads.shutdown(cancel_futures=True)
        for child in self._children.values():
            child.stop()

    def begin(self, jobs: Jobs, deadline: float = math.inf) -> None:
        """Queue jobs to run in the background. None starts after the `deadline`."""
        for variant, call in jobs.items():
            if self._threads and variant not in self._begun:
                self._begun[variant] = self._threads.submit(self._compile, call, deadline)

    def finish(self) -> set[Hashable]:
        """Wait for all jobs, and return the variants that were too late or crashed.

        The jobs launch kernels, so none may be running during a timing.
        """
        missed = set()
        for variant, future in list(self._begun.items()):
            if not future.done():
                announce("compiling Triton kernels")
            if not future.result():
                missed.add(variant)
                del self._begun[variant]
        return missed

    def _compile(self, call: Callable[[], object], deadline: float) -> bool:
        if time.monotonic() > deadline:
            return False
        try:
            self._children.setdefault(threading.get_ident(), Child(TIMEOUT)).call(_run, call)
        except ChildFailedError:
            return False
        return True


def _run(call: Callable[[], object]) -> None:
    with suppress(Exception):  # it will fail again, where that is reported
        call()
    raise_if_the_gpu_faulted()
