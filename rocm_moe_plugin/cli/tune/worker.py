"""The child's side of `tune`: one problem in, its measurement out."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from ...forecast.deployment import Deployment, Work
from ...measure.timer import GraphTimer, Timer, wall_timer
from ...measure.tune.bench import KernelBench
from ...measure.tune.contest import ENGINE_ALONE, Candidate, Contest, NoBaselineError, Tuned, Winner
from ...measure.verdict import rounded
from ...planning.selection import ENGINE, EngineKernel, Host
from ...planning.tuning import Measurement, TimedStep, primary_backend
from ...runtime.libraries import installed_versions
from ..child import announce
from ..compilers import Compilers, compile_job, rule_jobs
from ..machine import local_device, local_host, raise_if_the_gpu_faulted


@functools.cache
def _compilers(jobs: int, host: Host) -> Compilers:
    return Compilers(jobs if host.device.is_gpu else 1)


@functools.cache
def _timer(where: torch.device) -> Timer:
    return GraphTimer() if where.type == "cuda" else wall_timer


def _standalone(deployment: Deployment) -> ModuleType:
    return import_module(f"...engines.{deployment.engine}.standalone", __package__)


class Worker:
    """This process, as the search for one problem's kernels needs it."""

    raise_if_faulted = staticmethod(raise_if_the_gpu_faulted)

    def __init__(self, deployment: Deployment, jobs: int, work: Work) -> None:
        self._deployment, self._work = deployment, work
        self.where, self.host = local_device(), local_host(deployment.aiter_off)
        self.timer, self._compilers = _timer(self.where), _compilers(jobs, self.host)

    def announce(self, what: str, culprit: Candidate) -> None:
        announce(what, culprit)

    def compile(
        self, variants: Mapping[Candidate, tuple[str, int]], deadline: float
    ) -> set[Candidate]:
        jobs = {c: compile_job(self._work, at[0], c.launch, at[1]) for c, at in variants.items()}
        for job in jobs.values():
            self._compilers.begin(job, deadline)
        missed = self._compilers.finish()
        return {candidate for candidate, job in jobs.items() if not missed.isdisjoint(job)}

    def engine_builder(self) -> Callable[..., Any] | None:
        return getattr(_standalone(self._deployment), self._work.operator_name, None)

    def bench(self, *, with_engine: bool) -> KernelBench:
        deployment, work = self._deployment, self._work
        expected = deployment.engine_kernel(work, self.host) if deployment.engine else None
        kernel = expected if isinstance(expected, EngineKernel) else None
        engine = deployment.policy.name if deployment.engine and with_engine else None
        return KernelBench(work.operator, work.problem, self, kernel, engine)


def prepare(deployment: Deployment, jobs: int, works: list[Work]) -> None:
    """Compile our default kernels in other processes, while this one imports the engine."""
    host = local_host(deployment.aiter_off)
    compilers = _compilers(jobs, host)
    for work in works:
        compilers.begin(rule_jobs(work, work.operator.layouts(work.problem), host.device))
    announce("importing aiter")
    host.aiter_refusal()
    if deployment.engine:
        announce(f"importing {deployment.policy.name}", ENGINE_ALONE)
        with suppress(Exception):  # it is reported in each problem's notes
            _standalone(deployment)
    compilers.finish()


@torch.no_grad()
def tune(
    deployment: Deployment, jobs: int, work: Work, seconds: float, barred: Mapping[Candidate, str]
) -> Tuned:
    """Search for `seconds`. The `barred` candidates have crashed a process, and are not run."""
    env = Worker(deployment, jobs, work)
    if env.where.type == "cuda":
        gc.collect()  # the last problem's weights
        torch.cuda.empty_cache()
    announce(f"preparing {work}")
    bench = env.bench(with_engine=all(c.backend != ENGINE for c in barred))
    try:
        result = Contest(bench, seconds, barred).run()
    except NoBaselineError as error:
        return Tuned(None, notes=[*bench.notes, f"the default could not be timed: {error}"])
    steps, eager_steps = (
        tuple(map(_timed_step, bench.spans, winners))
        for winners in (result.winners, result.eager_winners)
    )
    timed = any(c.backend == ENGINE and c not in result.wrong for c in bench.entrants())
    measurement = Measurement(
        operator=work.operator_name,
        problem=work.operator.tuning_key(work.problem),
        device=env.host.device,
        layout=bench.layout(result.winners[0].candidate),
        steps=steps,
        default=primary_backend(default.backend for default in result.defaults),
        engine_kernel=bench.engine_kernel.name if bench.engine_kernel and timed else None,
        complete=result.complete,
        versions=installed_versions(),
        eager_steps=() if eager_steps == steps else eager_steps,
    )
    wrong = {candidate: why for candidate, why in result.wrong.items() if candidate not in barred}
    return Tuned(measurement, result.timed, wrong, bench.notes)


def _timed_step(span: range, won: Winner) -> TimedStep:
    launch = won.candidate.launch and asdict(won.candidate.launch)
    gpu = rounded(won.us), rounded(won.default_us)
    host = rounded(won.host_us) or None, rounded(won.default_host_us) or None
    return TimedStep(span[-1], won.candidate.backend, launch, *gpu, *host)
