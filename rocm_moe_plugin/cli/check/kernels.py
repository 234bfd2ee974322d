"""The child's side of `check`: serving's self-check, for every backend that can run here."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from ...aiter_tables.installed import installed_tables
from ...forecast.deployment import Deployment, Work
from ...formats.spec import PLAIN
from ...planning.operator import Context, Trial
from ...planning.selection import ENGINE, Plan
from ...runtime import libraries
from ..child import announce
from ..compilers import Compilers, rule_jobs
from ..machine import local_device, local_host, raise_if_the_gpu_faulted
from .case import Case, Verdict

DECODE_SIZES = (1, 16)


def cases(works: list[Work], deployment: Deployment) -> dict[Case, str | None]:
    """Return every backend for every problem, with the reason for each that cannot run here."""
    announce("importing Triton" if deployment.aiter_off else "importing aiter and Triton")
    return dict(case for work in works for case in _cases(work, deployment))


def _cases(work: Work, deployment: Deployment) -> Iterator[tuple[Case, str | None]]:
    operator, host = work.operator, local_host(deployment.aiter_off)
    context = Context(host, installed_tables())
    served = None if operator.owns_layout else deployment.before_race(work, host, context.tables)[0]
    for backend, reader in operator.backends.by_name.items():
        layouts = operator.layouts_to_check(backend, work.problem, context)
        if served and served.layout in reader.layouts:  # as the engine will have laid them out
            layouts = (served.layout,)
        for layout in layouts:
            case = Case(work, backend, layout)
            reason = operator.refusal(backend, work.problem, layout, host)
            if not reason and not _trials(case, deployment)[1]:
                reason = "it has no tuned kernel for this shape, so serving would not call it"
            yield case, reason
    if operator.search.launch_types and _trials(tuned := Case(work, None), deployment)[1]:
        yield tuned, None


def _trials(case: Case, deployment: Deployment) -> tuple[str, list[Trial]]:
    """Return the weight's layout, and serving's own trials with the decode sizes added."""
    operator, problem = case.work.operator, case.work.problem
    host, tables = local_host(deployment.aiter_off), installed_tables()
    if case.backend is None:
        plan = deployment.forecast(case.work, host, tables)[0] or Plan(ENGINE)
        wanted = plan.backends - {ENGINE} if plan.tuned else set()
    else:
        plan, wanted = Plan(case.backend, layout=case.layout or PLAIN), {case.backend}
        # The engines call aiter's plain GEMM even where it is untuned.
        plan = operator.complete(plan, problem, Context(host, tables), forced=plan.layout == PLAIN)
    trials = {m: Trial(plan.at(m), m) for m in DECODE_SIZES if m <= problem.max_tokens}
    trials |= {trial.tokens: trial for trial in operator.checks.trials(problem, plan, host.device)}
    return plan.layout, [trials[m] for m in sorted(trials) if trials[m].step.backend in wanted]


def compile_in_parallel(usable: list[Case], jobs: int) -> None:
    gpu = local_host().device
    with Compilers(jobs if gpu.is_gpu else 1) as compilers:
        for case in usable:
            if case.backend == "triton":
                compilers.begin(rule_jobs(case.work, [case.layout or PLAIN], gpu))
        compilers.finish()


@torch.no_grad()
def run(case: Case, deployment: Deployment) -> Verdict:
    """Check one case, up to its first fault."""
    announce(f"preparing {case.work}")
    (layout, trials), verdict = _trials(case, deployment), Verdict()
    check = case.work.operator.checks.self_check(case.work.problem, layout, local_device())
    for step, tokens, _ in trials:
        announce(f"{case.runs} for {case.work} at M={tokens}")
        verdict.tokens.append(tokens)
        try:
            verdict.fault = check.fault(step.backend, tokens, step.launch)
        except Exception as error:
            raise_if_the_gpu_faulted()
            verdict.fault = f"it raised {error!r:.300} at M={tokens}"
        if verdict.fault:
            break
    verdict.worst_error = check.worst_error if math.isfinite(check.worst_error) else None
    return verdict


def library_faults() -> list[str]:
    """Return the libraries that failed to import, and the faults in our kernels' AMD assembly."""
    faults = list(libraries.import_failures.values())
    if not libraries.missing("triton"):
        from ...kernels.jit import lint_amd_builds

        faults += lint_amd_builds()
    return faults
