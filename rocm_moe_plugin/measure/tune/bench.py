"""One problem's kernels on the GPU, for the contest: ours, the vendors' and the engine's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch

from ...aiter_tables.installed import installed_tables
from ...formats.spec import LAYOUTS, PLAIN
from ...planning.choose import choose
from ...planning.operator import Context, Operator
from ...planning.selection import ANY_SIZE, ENGINE, EngineKernel, Host, Plan, Step
from ...planning.timed_case import Run, TunedCase
from ..timer import Timer, host_us
from .contest import ENGINE_ALONE, Candidate, CannotRunError

T = TypeVar("T")


class Worker(Protocol):
    """The process that runs the kernels, any of which may kill it."""

    where: torch.device
    host: Host
    timer: Timer

    def announce(self, what: str, culprit: Candidate) -> None:
        """Say what runs next, and whom to blame if the process dies."""

    def raise_if_faulted(self) -> None:
        """Raise if the GPU is in an error state, from which only a new process can go on."""

    def compile(
        self, variants: Mapping[Candidate, tuple[str, int]], deadline: float
    ) -> set[Candidate]:
        """Compile each for a layout and a batch size, and return those not reached in time."""

    def engine_builder(self) -> Callable[..., Any] | None:
        """Return the function that builds the engine's own kernel, if it has one. It may raise."""


class KernelBench:
    """A `contest.Bench` that runs real kernels, for any operator."""

    def __init__(
        self,
        operator: Operator[Any],
        problem: Any,
        env: Worker,
        expected: EngineKernel | None,
        engine: str | None,
    ) -> None:
        """`engine` names the engine whose kernel is to be built, in place of the `expected` one."""
        self._operator, self._problem, self._env = operator, problem, env
        self._title, self.engine_kernel = operator.title(problem), expected
        engines_layout = self.engine_kernel and self.engine_kernel.weights.layout
        own = self._operator.layouts(self._problem)
        self._layouts = tuple(dict.fromkeys((*own, engines_layout or own[0])))
        case = operator.checks.timed_case()
        assert issubclass(case, TunedCase), f"{operator.name} is only raced"
        self._case = case(problem, self._layouts, env.where)
        self.spans: Sequence[range] = self._operator.checks.spans(self._problem)
        self.notes: list[str] = []
        self._engine_runs: list[Run] = []
        self._engine_forms = 1
        if engine:
            self._build_engine_kernel(engine)

    def _build_engine_kernel(self, engine: str) -> None:
        self._env.announce(f"{engine}'s {self._title}", ENGINE_ALONE)
        try:
            if (build := self._env.engine_builder()) is None:
                self.notes.append(f"{engine}'s own kernel runs only in a server")
                return
            operands = self._problem, *self._case.engine_operands
            copies = [build(*operands) for _ in range(self._case.copies)]
        except Exception as error:
            self._env.raise_if_faulted()
            self.notes.append(f"{engine}'s own kernel was not timed: {error!r:.200}")
            return
        self.engine_kernel, self._engine_runs = copies[0].kernel, [copy.run for copy in copies]
        self._engine_forms = self._case.forms if copies[0].takes_every_form else 1

    def _candidate(self, backend: str, layout: str) -> Candidate:
        """Return a candidate, in a group with the backends that may share its layer."""
        engine = self.engine_kernel or EngineKernel("")
        if backend == ENGINE:
            group = engine.weights.layout or (PLAIN if engine.weights.takes_plain else None)
            return Candidate(ENGINE, group) if group else ENGINE_ALONE
        mixes = self._operator.owns_layout or layout == engine.weights.layout
        return Candidate(backend, layout if mixes else backend)

    def layout(self, candidate: Candidate) -> str:
        return candidate.group if candidate.group in LAYOUTS else PLAIN

    def entrants(self) -> list[Candidate]:
        shared = self.engine_kernel and self.engine_kernel.weights.layout
        ours = [
            self._candidate(backend, layout)
            for layout in self._layouts
            for backend in self._operator.order(self._problem)
            if not self._operator.unable(backend, self._problem, layout, self._context({}))
            and (layout in self._operator.layouts(self._problem) or layout == shared)
        ]
        return [*ours, self._candidate(ENGINE, PLAIN)] if self._engine_runs else ours

    def _context(self, failed: Mapping[str, str]) -> Context:
        return Context(self._env.host, installed_tables(), self.engine_kernel, failed=failed)

    def default(self, span: range, failed: Mapping[str, str]) -> Candidate:
        plan = choose(self._operator, self._problem, self._context(failed))
        return self._candidate(plan.at(span[-1]).backend, plan.layout)

    def variants(self, entrant: Candidate, span: range) -> list[Candidate]:
        where = self._problem, self.layout(entrant), span[-1], self._context({})
        launches = self._operator.search.vendor_launches(entrant.backend, *where)
        return [replace(entrant, launch=launch) for launch in launches]

    def neighbours(self, candidate: Candidate, span: range) -> list[Candidate]:
        problem, tokens, gpu = self._problem, span[-1], self._env.host.device
        rules = self._operator.checks.rule_launches(problem, self.layout(candidate), tokens, gpu)[
            :1
        ]
        return [
            replace(candidate, launch=launch)
            for rule in rules
            for launch in self._operator.search.nearby_launches(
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
        return self._env.compile({c: (self.layout(c), m) for c, m in work}, deadline)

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

    def host_us(self, candidates: Sequence[Candidate], tokens: int) -> list[float]:
        if self._env.where.type != "cuda":  # the interpreter has no launch apart from its work
            return [0.0] * len(candidates)
        return host_us([self._case.calls(self._runs(c, tokens), tokens, 0)[:1] for c in candidates])

    def _guarded(self, candidate: Candidate, tokens: int, run: Callable[[], T]) -> T:
        self._env.announce(f"{candidate} for {self._title} at M={tokens}", candidate)
        try:
            return run()
        except Exception as error:
            self._env.raise_if_faulted()
            raise CannotRunError(f"it raised {error!r:.200} at M={tokens}") from None
