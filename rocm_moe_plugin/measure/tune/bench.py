"""One problem's kernels on the GPU, for the contest: ours, the vendors' and the engine's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType
from typing import TypeVar

import torch

from ...aiter_tables.installed import installed_tables
from ...cli.child import announce
from ...cli.compilers import Compilers, compile_job
from ...cli.machine import raise_if_the_gpu_faulted
from ...forecast.deployment import Deployment, Work
from ...formats.spec import LAYOUTS, PLAIN
from ...planning.operator import Context
from ...planning.selection import ANY_SIZE, ENGINE, EngineKernel, Host, Plan, Step
from ...planning.timed_case import Calls, Run
from .contest import ENGINE_ALONE, Candidate, CannotRunError

T = TypeVar("T")


@dataclass(frozen=True)
class BenchEnv:
    deployment: Deployment
    where: torch.device
    host: Host
    timer: Callable[[Sequence[Calls]], list[list[float]]]
    compilers: Compilers

    def standalone(self) -> ModuleType:
        """Import the module that builds the engine's own kernels. This may raise."""
        return import_module(f"rocm_moe_plugin.engines.{self.deployment.engine}.standalone")


class KernelBench:
    """A `contest.Bench` that runs real kernels, for any operator."""

    def __init__(self, work: Work, env: BenchEnv, *, with_engine: bool) -> None:
        self._work, self._env = work, env
        self._operator, self._problem = work.operator, work.problem
        expected = env.deployment.engine_kernel(work, env.host) if env.deployment.engine else None
        self.engine_kernel = expected if isinstance(expected, EngineKernel) else None
        engines_layout = self.engine_kernel and self.engine_kernel.layout
        own = self._operator.layouts(self._problem)
        self._layouts = tuple(dict.fromkeys((*own, engines_layout or own[0])))
        self._case = self._operator.timed_case()(self._problem, self._layouts, env.where)
        self.spans: Sequence[range] = self._operator.spans(self._problem)
        self.notes: list[str] = []
        self._engine_runs: list[Run] = []
        self._engine_forms = 1
        if env.deployment.engine and with_engine:
            self._build_engine_kernel(env.deployment.policy.name)

    def _build_engine_kernel(self, engine: str) -> None:
        announce(f"{engine}'s {self._work}", ENGINE_ALONE)
        try:
            if (build := getattr(self._env.standalone(), self._operator.name, None)) is None:
                self.notes.append(f"{engine}'s own kernel runs only in a server")
                return
            operands = self._problem, *self._case.engine_operands
            copies = [build(*operands) for _ in range(self._case.copies)]
        except Exception as error:
            raise_if_the_gpu_faulted()
            self.notes.append(f"{engine}'s own kernel was not timed: {error!r:.200}")
            return
        self.engine_kernel, self._engine_runs = copies[0].kernel, [copy.run for copy in copies]
        self._engine_forms = self._case.forms if copies[0].takes_every_form else 1

    def _candidate(self, backend: str, layout: str) -> Candidate:
        """Return a candidate, in a group with the backends that may share its layer."""
        engine = self.engine_kernel or EngineKernel("")
        if backend == ENGINE:
            group = engine.layout or (PLAIN if engine.accepts_plain_weight else None)
            return Candidate(ENGINE, group) if group else ENGINE_ALONE
        mixes = self._operator.owns_layout or layout == engine.layout
        return Candidate(backend, layout if mixes else backend)

    def layout(self, candidate: Candidate) -> str:
        return candidate.group if candidate.group in LAYOUTS else PLAIN

    def entrants(self) -> list[Candidate]:
        shared = self.engine_kernel and self.engine_kernel.layout
        ours = [
            self._candidate(backend, layout)
            for layout in self._layouts
            for backend in self._operator.order(self._problem)
            if not self._operator.refusal(backend, self._problem, layout, self._env.host)
            and (layout in self._operator.layouts(self._problem) or layout == shared)
        ]
        return [*ours, self._candidate(ENGINE, PLAIN)] if self._engine_runs else ours

    def _context(self, failed: Mapping[str, str]) -> Context:
        return Context(self._env.host, installed_tables(), self.engine_kernel, failed=failed)

    def default(self, span: range, failed: Mapping[str, str]) -> Candidate:
        plan = self._operator.choose(self._problem, self._context(failed))
        return self._candidate(plan.at(span[-1]).backend, plan.layout)

    def variants(self, entrant: Candidate, span: range) -> list[Candidate]:
        where = self._problem, self.layout(entrant), span[-1], self._context({})
        launches = self._operator.vendor_launches(entrant.backend, *where)
        return [replace(entrant, launch=launch) for launch in launches]

    def neighbours(self, candidate: Candidate, span: range) -> list[Candidate]:
        problem, tokens, gpu = self._problem, span[-1], self._env.host.device
        rules = self._operator.rule_launches(problem, self.layout(candidate), tokens, gpu)[:1]
        return [
            replace(candidate, launch=launch)
            for rule in rules
            for launch in self._operator.nearby_launches(
                candidate.launch or rule, tokens, problem, gpu
            )
            if launch != rule
        ]

    def forms(self, candidate: Candidate) -> int:
        return self._engine_forms if candidate.backend == ENGINE else self._case.forms

    def _runs(self, candidate: Candidate, tokens: int) -> list[Run]:
        if candidate.backend == ENGINE:
            return self._engine_runs
        step = Step(ANY_SIZE, candidate.backend, candidate.launch)
        plan = Plan(candidate.backend, layout=self.layout(candidate), steps=(step,))
        plan = self._operator.complete(plan, self._problem, self._context({}), forced=True)
        return self._case.runs(plan.at(tokens), plan.layout)

    def compile(self, work: Sequence[tuple[Candidate, int]], deadline: float) -> set[Candidate]:
        jobs = {c: compile_job(self._work, self.layout(c), c.launch, m) for c, m in work}
        for job in jobs.values():
            self._env.compilers.begin(job, deadline)
        missed = self._env.compilers.finish()
        return {candidate for candidate, job in jobs.items() if not missed.isdisjoint(job)}

    def fault(self, candidate: Candidate, tokens: int) -> str | None:
        run, forms = self._runs(candidate, tokens)[0], self.forms(candidate)
        ours = candidate.backend != ENGINE
        try:
            return self._guarded(
                candidate, tokens, lambda: self._case.fault(run, tokens, forms, ours=ours)
            )
        except CannotRunError as error:
            return str(error)

    def time(self, candidates: Sequence[Candidate], tokens: int, form: int) -> list[list[float]]:
        contenders = [self._case.calls(self._runs(c, tokens), tokens, form) for c in candidates]
        for candidate, calls in reversed(list(zip(candidates, contenders, strict=True))):
            self._guarded(candidate, tokens, calls[0])  # a crash is blamed on the first
        return self._env.timer(contenders)

    def _guarded(self, candidate: Candidate, tokens: int, run: Callable[[], T]) -> T:
        announce(f"{candidate} for {self._work} at M={tokens}", candidate)
        try:
            return run()
        except Exception as error:
            raise_if_the_gpu_faulted()
            raise CannotRunError(f"it raised {error!r:.200} at M={tokens}") from None
