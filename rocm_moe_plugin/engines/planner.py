"""Planning a model at load: choose, check on the GPU, choose again if that fails, and race."""

from __future__ import annotations

import functools
import gc
import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from .. import device
from ..moe.operator import MOE
from ..operator_base import Context, Operator, P, Trial
from ..operators import OPERATORS
from ..race import timer
from ..race.cache import RaceCache
from ..race.heats import GRAPH_TOKENS, Bind, Entrant, Heats
from ..race.race import Race
from ..race.ranks import Gather, settle
from ..report import Entry, RaceCost, Report
from ..selection import ENGINE, REFERENCE, EngineKernel, Host, Plan
from ..self_check import SelfCheck
from ..settings import Settings
from ..triton_cache import prime_triton_hashes
from ..tuning.aiter_tables import installed_tables
from ..tuning.following import TUNING
from ..tuning.tuning_file import load_tuning
from ..versions import installed_versions
from .block_policy import Block

logger = logging.getLogger(__name__)

# By `Decision.key`. A compiled graph holds only the key, and its custom op looks the plan up
# here, so a cached graph is right whatever this start's self-check finds.
PLANS: dict[str, Plan] = {}

FIRST_ROUND = 0.8  # of the race's time, if a second round needs the rest
Failures = dict[str, str]  # by backend, why it is ruled out


class Vote(NamedTuple):
    """What one rank tells the ranks that share its tokens."""

    backend: str
    failures: Failures


def alone(own: Any) -> list[Any]:
    """The `Gather` of a rank that shares its tokens with no other."""
    return [own]


class StrictModeError(RuntimeError):
    """Raised in place of a warning when ROCM_MOE_STRICT=1."""


def warn_or_raise(settings: Settings, message: str) -> None:
    if settings.strict:
        raise StrictModeError(f"{message}. Unset ROCM_MOE_STRICT to start all the same.")
    logger.warning("%s", message)


@dataclass(frozen=True)
class Decision:
    key: str
    intended: Plan  # before the self-check. A compiled graph may depend on this, never on `plan`
    plan: Plan
    entry: Entry
    race: Race | None = None  # if the plan has contenders


class Planner:
    """One process's decisions. Each check runs once, so a reloaded weight keeps its plan."""

    def __init__(
        self,
        settings: Settings,
        engine: str,
        aiter_off: str | None,
        package: str = "engine",
        graph_tokens: int = GRAPH_TOKENS,
    ) -> None:
        """`engine` is its name and version for the report, and `package` names its races' cache.

        Batches over `graph_tokens` are raced as the eager calls that they usually are.
        """
        self.settings, self._package, self.graph_tokens = settings, package, graph_tokens
        self.tuning = load_tuning(settings.tuning)
        self.report = Report(engine)
        self.missing_hooks: dict[str, str] = {}  # by operator, why the engine could not be hooked
        self.host = functools.cache(functools.partial(self._host, aiter_off))
        self.warn_passed_over = functools.cache(self._warn_passed_over)
        self._failures = functools.cache(self._check_plan)
        self._passed: set[tuple[Any, str, Trial]] = set()
        self._entrants: dict[str, Entrant] = {}
        self._raced: dict[str, Entrant] = {}  # their plans never change again
        self._where = torch.device("cpu")  # of the entrants

    def _host(self, aiter_off: str | None, where: torch.device) -> Host:
        host = Host.local(device.describe(where), aiter_off)
        self.report.device = host.device
        if self.tuning.measurements:
            for warning in self.tuning.warnings(host.device, installed_versions(), OPERATORS):
                logger.warning("ROCM_MOE_TUNING=%s: %s", self.settings.tuning, warning)
        # On other GPUs the flag only turns on the engine's own use of aiter's Triton kernels.
        asked_for = host.device.facts.has_aiter and not aiter_off
        if asked_for and self.settings.strict and (reason := host.aiter_refusal()):
            warn_or_raise(self.settings, f"aiter is switched on but unusable: {reason}")
        return host

    def plan(
        self,
        operator: Operator[P],
        problem: P,
        engine: EngineKernel,
        where: torch.device,
        gather: Gather = alone,
    ) -> Decision:
        """Return the best plan that passes its self-check on `where`.

        If the operator's ranks must agree, every rank that `gather` reaches must make this call.
        """
        prefer = self.settings.preferred(operator.name)
        races = self.settings.autotune and timer.can_time(where)
        host = self.host(where)
        context = Context(host, installed_tables(), engine, prefer, {}, self.tuning, races)
        intended = plan = operator.choose(problem, context)
        context = replace(context, shared=intended.shared)
        while True:
            own = self._failures(operator, problem, plan, where)
            if operator.ranks_must_agree:
                own = _with_other_ranks(
                    own | _refusals(operator, problem, plan, context), plan, gather
                )
            new = {name: why for name, why in own.items() if name not in context.failed}
            if not new:  # ranks have heard the same, so they all leave the loop together
                break
            for name in new.keys() & {plan.backend, *plan.backends, TUNING}:
                self.warn_passed_over(name, operator.title(problem), new[name])
            context = replace(context, failed={**context.failed, **new})
            plan = operator.choose(problem, context)

        self._require_named_backend(operator, problem, plan, context)
        plan, entry = operator.conclude(problem, plan, context)
        digest = hashlib.sha256(repr((problem, engine)).encode()).hexdigest()
        key = f"{operator.name}-{digest[:16]}"
        if raced := self._raced.get(key):
            plan, entry = raced.race.outcome(raced.results), raced.amend(entry)
        if plan.contenders:
            self._where = where
        PLANS[key] = plan
        race = Race(operator, problem, plan, engine) if plan.contenders else None
        return Decision(key, intended, plan, entry, race)

    def plan_block(self, posed: Block | str, where: torch.device, gather: Gather) -> Decision | str:
        """Plan a fused block, or return why this rank or another cannot fuse it."""
        reasons = gather(posed if isinstance(posed, str) else None)
        if isinstance(posed, str):
            return posed
        if reason := next(filter(None, reasons), None):
            return f"on another rank, {reason}"
        return self.plan(MOE, posed.problem, posed.kernel, where, gather)

    def enter(self, decision: Decision, layer: str, bind: Bind, forms: int = 1) -> None:
        """Offer a loaded layer to the race. `forms` is how many forms of input `bind` takes."""
        if decision.race and decision.key not in self._raced:
            entrant = Entrant(decision.key, decision.race, forms)
            self._entrants.setdefault(decision.key, entrant).layers[layer] = bind

    def race(self, gather: Gather = alone) -> None:
        """Race the layers that were entered, and put the winners into their plans.

        Every rank that `gather` reaches must make this call, also one with nothing to race.
        """
        entrants, self._entrants = self._entrants.values(), {}
        last = [entrant for entrant in entrants if entrant.race.operator.races_last]
        first = [entrant for entrant in entrants if not entrant.race.operator.races_last]
        self._race(first, gather, FIRST_ROUND if last else 1.0)
        self._race(last, gather, 1.0)

    def _race(self, entrants: list[Entrant], gather: Gather, budget: float) -> None:
        start, where = time.perf_counter(), self._where
        host = self.host(where) if entrants else Host.assumed(device.describe(where))
        cache = RaceCache(self.settings.cache, host, self._package)
        cost = self.report.race or RaceCost(str(cache.path))

        def run(mine: list[Entrant]) -> None:
            with torch.no_grad():
                check = self._check_contender
                Heats(where, cache, PLANS, check, cost, budget, self.graph_tokens).run(mine)

        settle(entrants, gather, run, self._check_contender, cache)
        cost.seconds += time.perf_counter() - start
        for entrant in entrants:
            PLANS[entrant.key] = entrant.race.outcome(entrant.results)
            for name in entrant.layers.keys() & self.report.layers.keys():
                self.report.layers[name] = entrant.amend(self.report.layers[name])
            self._raced[entrant.key], self.report.race = replace(entrant, layers={}), cost
        for entrant in entrants:
            if entrant.fault:
                self.warn_passed_over("the race", entrant.race.title, entrant.fault)

    def _check_plan(
        self, operator: Operator[Any], problem: Any, plan: Plan, where: torch.device
    ) -> Failures:
        trials = operator.trials(problem, plan, self.host(where).device)
        build = functools.partial(operator.self_check, problem, plan.layout, where)
        for backend, fault in self._faults(operator, problem, plan.layout, trials, build):
            # A tuning file's settings may be wrong where the backend's own are right.
            return {TUNING: f"{backend} {fault}"} if plan.tuned else {backend: fault}
        return {}

    def _check_contender(self, race: Race, backend: str, sizes: range) -> str | None:
        if backend == race.plan.backend:
            return None  # it was checked with the plan
        operator, gpu = race.operator, self.host(self._where).device
        shorter = replace(race.problem, max_tokens=sizes[-1])
        trials = [
            t for t in operator.trials(shorter, race.plan_on(backend), gpu) if t.tokens in sizes
        ]
        problem, layout = race.problem, race.plan.layout
        build = functools.partial(operator.compact_check, problem, layout, self._where)
        _, fault = next(self._faults(operator, problem, layout, trials, build), (None, None))
        torch.cuda.empty_cache()  # the timer's memory comes next
        return fault

    def _faults(
        self,
        operator: Operator[Any],
        problem: Any,
        layout: str,
        trials: Sequence[Trial],
        build: Callable[[], SelfCheck],
    ) -> Iterator[tuple[str, str]]:
        """Run the trials that have not passed yet, and yield each failure's backend and fault."""
        operands = functools.cache(build)

        def find_fault(trial: Trial) -> str | None:
            return operands().fault(trial.step.backend, trial.tokens, trial.step.launch)

        for trial in trials:
            backend = trial.step.backend
            if backend == ENGINE or (problem, layout, trial) in self._passed:
                continue
            what = f"{operator.title(problem)} at M={trial.tokens} ({trial.kernel})"
            if fault := self.run_check(backend, what, functools.partial(find_fault, trial)):
                yield backend, fault
            else:
                self._passed.add((problem, layout, trial))

    def run_check(
        self, backend: str, what: str, find_fault: Callable[[], str | None]
    ) -> str | None:
        """Run one check and return its fault. It is logged first, since a kernel may abort."""
        level = logging.DEBUG if backend in ("triton", REFERENCE) else logging.INFO
        logger.log(level, "self-check: calling %s for %s", backend, what)
        start = time.perf_counter()
        try:
            if backend == "triton":
                prime_triton_hashes()
            fault = find_fault()
        except Exception as error:
            logger.debug("self-check: %s raised", backend, exc_info=True)
            fault = f"it raised {error!r:.300}"
        self.report.checked_kernels += 1
        self.report.check_seconds += time.perf_counter() - start
        return fault and f"failed the self-check: {fault}"

    def _warn_passed_over(self, backend: str, what: str, reason: str) -> None:
        warn_or_raise(self.settings, f"passing over {backend} for {what}: {reason}")

    def _require_named_backend(
        self, operator: Operator[P], problem: P, plan: Plan, context: Context
    ) -> None:
        named, engine = context.prefer, context.engine
        if not (self.settings.strict and named) or named == plan.backend:
            return
        if named == "aiter" and named not in operator.order(problem) and engine and engine.is_aiter:
            return  # the engine runs it
        switch, reason = f"ROCM_MOE_{operator.name.upper()}={named}", dict(plan.passed_over)[named]
        warn_or_raise(self.settings, f"{switch} cannot serve {problem}: {reason}")

    def publish(self, *, log: bool) -> None:
        """End start-up: give back the memory it took, log the report, and write ROCM_MOE_REPORT."""
        if (self.report.checked_kernels or self.report.race) and torch.cuda.is_initialized():
            gc.collect()  # the engine sizes its KV cache next
            torch.cuda.empty_cache()
        logger.log(logging.INFO if log else logging.DEBUG, "%s", self.report.text())
        if self.settings.report:
            try:
                self.report.write(self.settings.report)
            except (OSError, ValueError) as error:
                logger.warning("cannot write ROCM_MOE_REPORT=%s: %s", self.settings.report, error)


def _refusals(operator: Operator[P], problem: P, plan: Plan, context: Context) -> Failures:
    """Return the passed-over backends that cannot run on this rank, not those that lost."""
    reasons = {
        name: operator.refusal(name, problem, plan.layout, context.host)
        for name, _ in plan.passed_over
    }
    return {name: reason for name, reason in reasons.items() if reason}


def _with_other_ranks(own: Failures, plan: Plan, gather: Gather) -> Failures:
    """Return what any rank rules out. If sound ranks still differ, their choices are ruled out."""
    votes = gather(Vote(plan.backend, own))
    heard = {
        name: f"on another rank, {why}" for vote in votes for name, why in vote.failures.items()
    }
    chosen = {vote.backend for vote in votes}
    if len(chosen) > 1 and chosen.isdisjoint(heard) and TUNING not in heard:
        reason = "the ranks chose differently; give them the same switches and tuning file"
        heard |= dict.fromkeys(chosen - {ENGINE}, reason)
    return heard | own
