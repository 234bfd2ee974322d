"""Planning a model at load: choose, check on the GPU, choose again if that fails, and race."""

from __future__ import annotations

import functools
import gc
import hashlib
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch

from ..aiter_tables.installed import installed_tables
from ..measure import timer
from ..measure.race import fingerprint
from ..measure.race.cache import RaceCache, cache_name
from ..measure.race.crashes import Crashes
from ..measure.race.entrant import Bind, Entrant, LoadedLayer
from ..measure.race.heats import Heats
from ..measure.race.race import Race
from ..measure.race.ranks import Gather, settle
from ..measure.race.referee import Referee
from ..measure.tuning_file import load_tuning
from ..operators import OPERATORS
from ..planning.choose import choose, conclude
from ..planning.operator import Context, Operator, P, Trial
from ..planning.report import PROGRESS, Entry, RaceCost, Report
from ..planning.selection import ENGINE, REFERENCE, EngineKernel, Host, Plan
from ..planning.self_check import SelfCheck
from ..planning.timed_case import Margin
from ..planning.tuning import TUNING, Tuning
from ..runtime import device
from ..runtime.libraries import installed_versions
from ..settings import Settings
from .mxfp4_scales import SCALES
from .plans import PLANS, capture_phase

logger = logging.getLogger(__name__)

T = TypeVar("T")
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
    race: Race | None = None  # unless the engine keeps every batch, whatever is found later


class Planner:
    """One process's decisions. Each check runs once, so a reloaded weight keeps its plan."""

    def __init__(
        self,
        settings: Settings,
        engine: str,
        aiter_off: str | None,
        package: str = "engine",
        guest: str | None = None,
    ) -> None:
        """`engine` is its name and version for the report, and `package` names its races' cache.

        In a release that we do not know, `guest` is the report's note on that.
        """
        self.settings, self.is_guest = settings, bool(guest)
        self._package = cache_name(package, self.is_guest)
        self.tuning = load_tuning(settings.tuning)
        self.report = Report(engine, guest=guest)
        SCALES.reset()
        self.missing_hooks: dict[str, str] = {}  # by operator, why the engine could not be hooked
        self.aiter_off_for: dict[str, str | None] = {}  # by operator, a switch for it alone
        self.host = functools.cache(functools.partial(self._host, aiter_off))
        self.warn_passed_over = functools.cache(self._warn_passed_over)
        self._warn_once = functools.cache(functools.partial(logger.warning, "%s"))
        self._crashes = functools.cache(self._crashes_on)
        self._failures = functools.cache(self._check_plan)
        self._passed: set[tuple[Any, str, Trial]] = set()
        self._entrants: dict[str, Entrant] = {}
        self._ruled_out: dict[str, Failures] = {}  # by key, for other ranks to hear
        self._raced: dict[str, Entrant] = {}  # their plans never change again
        self.started = False  # `publish` has ended start-up
        self._where = torch.device("cpu")  # of the entrants
        # For races on sample layers: the ranks that take part, or why none can, and the verdicts.
        self.loading_ranks: Gather | str = alone
        self.sampled: dict[tuple[Any, EngineKernel], EngineKernel] = {}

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

    def _crashes_on(self, where: torch.device) -> Crashes:
        return Crashes(self.settings.cache, fingerprint.software(self.host(where).device))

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
        host = self.host(where).without_aiter(self.aiter_off_for.get(operator.name))
        context = Context(host, installed_tables(), engine, prefer, {}, self.tuning, races)
        intended = choose(operator, problem, context)
        crashed = self._sitting_out(operator, problem, intended, where)
        context = replace(context, engine_layout=intended.engine_layout, crashed=crashed)
        plan = choose(operator, problem, context) if crashed else intended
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
            plan = choose(operator, problem, context)

        self._require_named_backend(operator, problem, plan, context)
        plan, entry = conclude(operator, problem, plan, context)
        digest = hashlib.sha256(repr((problem, engine)).encode()).hexdigest()
        key = f"{operator.name}-{digest[:16]}"
        if raced := self._raced.get(key):
            plan, entry = raced.plan, raced.amend(entry)
        PLANS[key], self._where, self._ruled_out[key] = plan, where, {**context.failed, **crashed}
        race = Race(
            operator, problem, plan, engine, operator.engine_can_run(problem, plan, context)
        )
        return Decision(key, intended, plan, entry, race if race.backends else None)

    def _sitting_out(
        self, operator: Operator[P], problem: P, plan: Plan, where: torch.device
    ) -> Failures:
        """Return the backends that have ended an earlier start, and say so."""
        if plan.contenders:
            with suppress(OSError):  # the cache warns about this folder
                os.makedirs(os.path.expanduser(self.settings.cache), exist_ok=True)
        crashed = {}
        for name in operator.backends.by_name:
            if reason := self._crashes(where).bar(label := operator.label(name, problem)):
                crashed[name] = reason
                self._warn_once(f"passing over {label}: {reason}")
        return crashed

    def enter(
        self,
        decision: Decision,
        layer: str,
        bind: Bind,
        forms: int = 1,
        *,
        compared: Bind | None = None,
        margin: Margin | None = None,
        stock: Bind | None = None,
        stock_on_host: Bind | None = None,
        settled: Callable[[], None] = lambda: None,
    ) -> None:
        """Offer a loaded layer, to be compared with the engine's and raced. See `LoadedLayer`.

        `forms` is how many forms of input it may be given. `settled` follows the race.
        """
        if decision.race and decision.key not in self._raced:
            entrant = self._entrants.setdefault(decision.key, Entrant(decision.key, decision.race))
            entrant.forms = max(entrant.forms, forms)
            entrant.layers[layer] = LoadedLayer(
                bind, compared or bind, margin, stock, stock_on_host, settled
            )
        else:
            settled()

    def withdraw(self, layer: str) -> None:
        """Take a layer out of the race again."""
        for key, entrant in [*self._entrants.items()]:
            if entrant.layers.pop(layer, None) and not entrant.layers:
                del self._entrants[key]

    def stand_down(self) -> None:
        """Give the engine every batch of a guest's layers. Its kernels can always take them."""
        for key in self._ruled_out:
            PLANS[key] = replace(PLANS[key], backend=ENGINE, steps=(), fp8_steps=(), eager=None)

    def race(self, gather: Gather = alone, release: Callable[[], None] = lambda: None) -> None:
        """Compare and race the layers that were entered, and put the outcome into their plans.

        Every rank that `gather` reaches must make this call, also one with nothing to race.
        `release` frees the workspace that the engine's kernels keep from call to call.
        """
        entrants, self._entrants = [*self._entrants.values()], {}
        self._race(entrants, gather, release, 1.0)

    def race_now(
        self, entrant: Entrant, where: torch.device, gather: Gather, release: Callable[[], None]
    ) -> None:
        """Race one entrant ahead of the others, as `race` does, and leave them some of the time.

        The engine's kernel would not have run on its weights without us, so it too may sit out.
        """
        race, crashes = entrant.race, self._crashes(where)
        PLANS[entrant.key], self._where = race.plan, where
        crashed = self._sitting_out(race.operator, race.problem, race.plan, where)
        if reason := crashes.bar(label := f"the race for {race.title}"):
            self._warn_once(f"passing over {label}: {reason}")
            crashed |= dict.fromkeys(race.backends, reason)
        entrant.barred |= crashed
        with crashes.running(label):
            self._race([entrant], gather, release, FIRST_ROUND)

    def _race(
        self, entrants: list[Entrant], gather: Gather, release: Callable[[], None], budget: float
    ) -> None:
        last = [entrant for entrant in entrants if entrant.race.operator.races_last]
        first = [entrant for entrant in entrants if not entrant.race.operator.races_last]
        where = self._where
        host = self.host(where) if entrants else Host.assumed(device.describe(where))
        cache = RaceCache(self.settings.cache, host, self._package)
        crashes = self._crashes(where) if entrants else Crashes(self.settings.cache, "")
        check: Callable[..., str | None] = self._check_contender
        if self.settings.warming:
            check = functools.partial(_with_progress, check, entrants)
        referee = Referee(where, host.device, PLANS, check, crashes, release, capture_phase)
        remembered = cache.read() if any(e.race.plan.contenders for e in entrants) else Tuning()
        if self._round(first, remembered, gather, referee, cache, FIRST_ROUND if last else budget):
            remembered = Tuning()  # the second round's baselines may have changed
        self._round(last, remembered, gather, referee, cache, budget)
        for entrant in entrants:  # only now, since in strict mode this raises
            for culprit, fault in entrant.faults.items():
                self.warn_passed_over(culprit, entrant.race.title, fault)

    def _round(
        self,
        entrants: list[Entrant],
        remembered: Tuning,
        gather: Gather,
        referee: Referee,
        cache: RaceCache,
        budget: float,
    ) -> bool:
        """Settle some entrants' plans, and return whether any rank has timed something."""
        start, cost = time.perf_counter(), self.report.race or RaceCost(str(cache.path))
        for entrant in entrants:
            entrant.results = entrant.race.recall(remembered, cache.device)[: entrant.forms]
        heats = Heats(referee, cache, cost, math.inf if self.settings.warming else budget)
        card = timer.card(referee.where)
        timed = settle(entrants, gather, card, self._ruled_out, heats.run, referee.verify)
        cost.seconds += time.perf_counter() - start
        for entrant in entrants:
            PLANS[entrant.key], self._raced[entrant.key] = entrant.plan, replace(entrant, layers={})
            for layer in entrant.layers.values():
                layer.settled()
            for name in entrant.layers.keys() & self.report.layers.keys():
                self.report.layers[name] = entrant.amend(self.report.layers[name])
            if entrant.race.plan.contenders:
                self.report.race = cost
            if entrant.unfinished and entrant.pending():
                cost.unfinished = f"{entrant.race.title}: {entrant.unfinished}"
        return timed

    def _check_plan(
        self, operator: Operator[Any], problem: Any, plan: Plan, where: torch.device
    ) -> Failures:
        gpu = self.host(where).device
        trials = [t for mode in plan.modes() for t in operator.checks.trials(problem, mode, gpu)]
        build = functools.partial(operator.checks.self_check, problem, plan.layout, where)
        for backend, fault in self._faults(operator, problem, plan.layout, trials, build, where):
            # A tuning file's settings may be wrong where the backend's own are right.
            return {TUNING: f"{backend} {fault}"} if plan.tuned else {backend: fault}
        return {}

    def _check_contender(self, race: Race, backend: str, sizes: range) -> str | None:
        if backend == race.plan.backend:
            return None  # it was checked with the plan
        operator, gpu = race.operator, self.host(self._where).device
        shorter = replace(race.problem, max_tokens=sizes[-1])
        trials = [
            t
            for t in operator.checks.trials(shorter, race.plan_on(backend), gpu)
            if t.tokens in sizes
        ]
        problem, layout = race.problem, race.plan.layout
        build = functools.partial(operator.checks.compact_check, problem, layout, self._where)
        faults = self._faults(operator, problem, layout, trials, build, self._where)
        _, fault = next(faults, (None, None))
        torch.cuda.empty_cache()  # the timer's memory comes next
        return fault

    def _faults(
        self,
        operator: Operator[Any],
        problem: Any,
        layout: str,
        trials: Sequence[Trial],
        build: Callable[[], SelfCheck],
        where: torch.device,
    ) -> Iterator[tuple[str, str]]:
        """Run the trials that have not passed yet, and yield each failure's backend and fault."""
        operands = functools.cache(build)

        def find_fault(trial: Trial) -> str | None:
            check, backend = operands(), trial.step.backend
            with self._crashes(where).running(operator.label(backend, problem)):
                return check.fault(backend, trial.tokens, trial.step.launch)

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
        self.started = SCALES.in_use = True
        if (self.report.checked_kernels or self.report.race) and torch.cuda.is_initialized():
            gc.collect()  # the engine sizes its KV cache next
            torch.cuda.empty_cache()
        logger.log(logging.INFO if log else logging.DEBUG, "%s", self.report.text())
        if self.settings.report:
            try:
                self.report.write(self.settings.report)
            except (OSError, ValueError) as error:
                logger.warning("cannot write ROCM_MOE_REPORT=%s: %s", self.settings.report, error)


def _with_progress(check: Callable[..., T], entrants: Sequence[Entrant], *arguments: Any) -> T:
    """Log how many races are done, and run the check that comes before each."""
    total = sum(entrant.forms * len(entrant.race.pending(None)) for entrant in entrants)
    # An entrant has no results until its round begins.
    left = (e.pending() if e.results else e.forms * e.race.pending(None) for e in entrants)
    logger.info(PROGRESS, total - sum(map(len, left)), total)
    return check(*arguments)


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
