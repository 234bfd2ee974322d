"""The child's side of `tune`: one problem in, its measurement out."""

from __future__ import annotations

import functools
import gc
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict

import torch

from ...forecast.deployment import Deployment, Work
from ...measure.timer import GraphTimer, wall_timer
from ...measure.tune.bench import BenchEnv, KernelBench
from ...measure.tune.contest import ENGINE_ALONE, Candidate, Contest, NoBaselineError, Tuned
from ...measure.verdict import rounded
from ...planning.selection import ENGINE
from ...planning.tuning import Measurement, TimedStep, primary_backend
from ...runtime.libraries import installed_versions
from ..child import announce
from ..compilers import Compilers, rule_jobs
from ..machine import local_device, local_host


@functools.cache
def _env(deployment: Deployment, jobs: int) -> BenchEnv:
    where, host = local_device(), local_host(deployment.aiter_off)
    timer = GraphTimer() if where.type == "cuda" else wall_timer
    return BenchEnv(deployment, where, host, timer, Compilers(jobs if host.device.is_gpu else 1))


def prepare(deployment: Deployment, jobs: int, works: list[Work]) -> None:
    """Compile our default kernels in other processes, while this one imports the engine."""
    env = _env(deployment, jobs)
    for work in works:
        env.compilers.begin(rule_jobs(work, work.operator.layouts(work.problem), env.host.device))
    announce("importing aiter")
    env.host.aiter_refusal()
    if deployment.engine:
        announce(f"importing {deployment.policy.name}", ENGINE_ALONE)
        with suppress(Exception):  # it is reported in each problem's notes
            env.standalone()
    env.compilers.finish()


@torch.no_grad()
def tune(
    deployment: Deployment, jobs: int, work: Work, seconds: float, barred: Mapping[Candidate, str]
) -> Tuned:
    """Search for `seconds`. The `barred` candidates have crashed a process, and are not run."""
    env = _env(deployment, jobs)
    if env.where.type == "cuda":
        gc.collect()  # the last problem's weights
        torch.cuda.empty_cache()
    announce(f"preparing {work}")
    bench = KernelBench(work, env, with_engine=all(c.backend != ENGINE for c in barred))
    try:
        result = Contest(bench, seconds, barred).run()
    except NoBaselineError as error:
        return Tuned(None, notes=[*bench.notes, f"the default could not be timed: {error}"])
    steps = tuple(
        TimedStep(
            span[-1], c.backend, c.launch and asdict(c.launch), rounded(us), rounded(default_us)
        )
        for span, (c, us, default_us) in zip(bench.spans, result.winners, strict=True)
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
    )
    wrong = {candidate: why for candidate, why in result.wrong.items() if candidate not in barred}
    return Tuned(measurement, result.timed, wrong, bench.notes)
