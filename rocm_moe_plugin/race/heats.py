"""Timing races on one rank's loaded layers, within a budget."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch

from ..report import Entry, RaceCost
from ..selection import Plan
from ..tuning.measured import Measurement, TimedStep
from ..versions import installed_versions
from . import timer
from .cache import RaceCache
from .race import Race
from .verdict import BUSY_SLOWDOWN, HOPELESS, Timing, is_disturbed, rounded

logger = logging.getLogger(__name__)

TIMING_SECONDS = 30.0
COMPILING_SECONDS = 120.0  # self-checks included. A compilation that has begun is not cut off
DECODE_TOKENS = 128  # most is gained up to here, so these batches are raced first
GRAPH_TOKENS = 512  # by default, an engine captures no graph for a longer batch
MAX_CALLS = 64  # in a replay
TOKENS_PER_REPLAY = 1 << 14
MAX_DISTURBED = 3  # races in a row on a busy GPU, after which no other is tried
_BUSY = "the GPU is busy"

# From one call's inputs, a call that runs a layer as serving does: by its plan in `plans`.
Bind = Callable[..., Callable[[], Any]]
Check = Callable[[Race, str, range], "str | None"]  # a backend's fault at these batch sizes


@dataclass
class Entrant:
    """A race, the layers that it runs on, and its results so far."""

    key: str  # of its plan
    race: Race
    forms: int  # of input that the engine's hook takes
    layers: dict[str, Bind] = field(default_factory=dict)
    results: list[Measurement | None] = field(default_factory=list)
    unfinished: str | None = None  # why it stopped early
    fault: str | None = None  # if that was a wrong result or an error

    def pending(self) -> list[tuple[int, range]]:
        """Return each form of input and range of batch sizes that is left, shortest first."""
        results = enumerate(self.results[: self.forms])
        heats = [(form, span) for form, result in results for span in self.race.pending(result)]
        return sorted(heats, key=lambda heat: heat[1].start)

    def next_heat(self, decode_only: bool) -> tuple[int, range] | None:
        """Return the first of `pending`, unless the race has stopped or it is not yet due."""
        due = (h for h in self.pending() if not decode_only or h[1].start <= DECODE_TOKENS)
        return None if self.fault or self.unfinished else next(due, None)

    def postpone(self, reason: str) -> None:
        """Leave what is still to be raced for the next start."""
        if (pending := self.pending()) and not self.unfinished:
            self.unfinished = f"M={pending[0][1].start} and up wait for the next start: {reason}"

    def expected_gain(self) -> tuple[float, int]:
        """Return a sort key that grows with the layers' share of a step."""
        operator = self.race.operator
        return len(self.layers) * operator.tuning_share, operator.tuning_priority(self.race.problem)

    def label(self, backend: str) -> str:
        return f"{backend} for {self.race.title}"

    def amend(self, entry: Entry) -> Entry:
        """Return a layer's report entry after the race."""
        failed = self.fault and f"the race does not count: {self.fault}"
        return self.race.amend(entry, self.results, failed or self.unfinished)


@dataclass(frozen=True)
class Call:
    """One layer's call on one backend."""

    plans: MutableMapping[str, Plan]
    key: str
    plan: Plan
    tokens: int
    form: int
    run: Callable[[], Any]

    def __call__(self) -> Any:
        served, self.plans[self.key] = self.plans[self.key], self.plan
        try:
            return self.run()
        finally:
            self.plans[self.key] = served


class _NoVerdictError(Exception):
    """No more can be timed at this start. The message says why."""


class _DisturbedError(Exception):
    """The samples of one race are too noisy, or another process is using the GPU."""


class _FaultError(Exception):
    """A contender is wrong."""


class Heats:
    def __init__(
        self,
        where: torch.device,
        cache: RaceCache,
        plans: MutableMapping[str, Plan],
        check: Check,
        cost: RaceCost,
        budget: float,  # the share of the time limits that `cost` may reach
        graph_tokens: int,  # for longer batches, the host's time counts
    ) -> None:
        self._graph_tokens = graph_tokens
        self._limits = TIMING_SECONDS * budget, COMPILING_SECONDS * budget
        self._cache, self._plans, self._check, self._cost = cache, plans, check, cost
        self._timer, self._versions = timer.cold_timer(where), installed_versions()
        self._rng = torch.Generator(where).manual_seed(0)  # the engine's own seed is left alone
        self._behind: set[tuple[str, int]] = set()  # races far behind in their last heat
        self._longest = 0.0  # timing, in seconds
        self._probing = 0.0  # seconds that the last look for other processes took
        self._disturbed = 0  # races in a row

    def run(self, entrants: Sequence[Entrant]) -> None:
        """Race in order, first decode batches and then longer ones, and remember the results."""
        try:
            for decode_only in (True, False):
                for entrant in entrants:
                    self._advance(entrant, decode_only)
        except _NoVerdictError as reason:
            for entrant in entrants:
                entrant.postpone(str(reason))

    def _advance(self, entrant: Entrant, decode_only: bool) -> None:
        before = list(entrant.results)
        if not (heat := entrant.next_heat(decode_only)):
            return
        try:
            with self._gpu_to_itself(entrant):
                while heat:
                    self._heat(entrant, *heat)
                    heat = entrant.next_heat(decode_only)
        except _DisturbedError:
            entrant.postpone(_BUSY)
            self._disturbed += 1
            if self._disturbed == MAX_DISTURBED:
                raise _NoVerdictError(_BUSY) from None
        except _NoVerdictError:
            raise
        except Exception as error:
            logger.debug("the race raised", exc_info=True)
            fault = error if isinstance(error, _FaultError) else f"the race raised {error!r:.300}"
            entrant.results, entrant.fault = before, str(fault)
        finally:
            for old, new in zip(before, entrant.results, strict=True):
                if new and new is not old:
                    self._cache.remember(new)

    @contextmanager
    def _gpu_to_itself(self, entrant: Entrant) -> Iterator[None]:
        """Look for another process's load before and after, and keep no result that it touched."""
        before = list(entrant.results)

        def confirm() -> None:
            raced, entrant.results = entrant.results, before
            if raced != before:
                self._require_idle()
            entrant.results = raced

        self._require_time()
        self._require_idle()
        try:
            yield
        except (_NoVerdictError, _DisturbedError):  # what was timed until then is kept
            confirm()
            raise
        confirm()

    def _require_idle(self) -> None:
        start = time.monotonic()
        slowdown = self._timer.slowdown()
        self._probing = time.monotonic() - start
        self._cost.timing_seconds += self._probing
        logger.debug("a long run is %.2f times as slow as a single call", slowdown)
        if slowdown > BUSY_SLOWDOWN:
            raise _DisturbedError

    def _heat(self, entrant: Entrant, form: int, span: range) -> None:
        race, top = entrant.race, span[-1]
        step, best_ratio = None, HOPELESS
        for backend in race.plan.contenders:
            logger.debug("racing %s at M=%d", entrant.label(backend), top)
            with self._cache.running(entrant.label(backend)):
                with self._spending(timing=False):
                    if fault := self._check(race, backend, span):
                        raise _FaultError(f"{backend} {fault}")
                ours, theirs = self._time(entrant, backend, top, form)
                us, default_us = rounded(median(ours.total)), rounded(median(theirs.total))
                step = step or TimedStep(top, race.baseline, None, default_us, default_us)
                best_ratio = min(best_ratio, us / default_us)
                wins = ours.beats(theirs) and us < step.us
                if wins and top > span[0]:
                    ours, theirs = self._time(entrant, backend, span[0], form)
                    wins = not ours.loses_to(theirs)
                if wins:
                    step = TimedStep(top, backend, None, us, default_us)
        assert step is not None

        # Twice far behind at large batches, a kernel is not compiled for still larger ones.
        behind = best_ratio >= HOPELESS and top >= DECODE_TOKENS // 2
        gives_up = behind and (entrant.key, form) in self._behind
        (self._behind.add if behind else self._behind.discard)((entrant.key, form))
        earlier = entrant.results[form]
        entrant.results[form] = Measurement(
            operator=race.operator.name,
            problem=race.key(form),
            device=self._cache.device,
            layout=race.plan.layout,
            steps=(*(earlier.steps if earlier else ()), step),
            default=race.baseline,
            engine_kernel=race.engine.name,
            complete=gives_up or race.pending(earlier) == [span],
            versions=self._versions,
        )

    def _time(self, entrant: Entrant, backend: str, tokens: int, form: int) -> list[Timing]:
        """Return the times of the contender and of the baseline, once their outputs agree."""
        race = entrant.race
        case = race.operator.timed_case()
        count = min(MAX_CALLS, max(2, TOKENS_PER_REPLAY // tokens))
        inputs = case.inputs(race.problem, tokens, form, self._rng)
        runs = [bind(*next(inputs)) for bind in list(entrant.layers.values())[:count]]
        ours, theirs = pair = [
            [Call(self._plans, entrant.key, race.plan_on(name), tokens, form, run) for run in runs]
            for name in (backend, race.baseline)
        ]
        with self._spending(timing=False):
            if fault := case.disagreement(ours[0], theirs[0]):
                raise _FaultError(f"{backend} differs from {race.rival} at M={tokens}: {fault}")
        with self._spending(timing=True):
            for call in (*ours[1:], *theirs[1:]):  # no layer may set itself up inside a graph
                call()
            for _ in range(2):
                samples = self._timer(pair)
                if not any(is_disturbed(each, len(runs)) for each in samples):
                    self._disturbed = 0
                    host = timer.host_us(pair) if tokens > self._graph_tokens else (0, 0)
                    return list(map(Timing, samples, host))
        raise _DisturbedError

    def _require_time(self) -> None:
        # The next batch is twice as long as the last, at most.
        if self._cost.timing_seconds + 2 * self._longest + self._probing >= self._limits[0]:
            raise _NoVerdictError(f"the {TIMING_SECONDS:g} s for timing are spent")
        if self._cost.compiling_seconds >= self._limits[1]:
            raise _NoVerdictError(f"the {COMPILING_SECONDS:g} s for compiling are spent")

    @contextmanager
    def _spending(self, *, timing: bool) -> Iterator[None]:
        self._require_time()
        start = time.monotonic()
        try:
            yield
        finally:
            elapsed = time.monotonic() - start
            if timing:
                self._cost.timing_seconds += elapsed
                self._longest = max(self._longest, elapsed)
            else:
                self._cost.compiling_seconds += elapsed
