"""Timing races on one rank's loaded layers, within a budget."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import median

import torch

from ...planning.report import RaceCost
from ...planning.tuning import Measurement, TimedStep
from ...runtime.libraries import installed_versions
from .. import timer
from ..verdict import BUSY_SLOWDOWN, HOPELESS, Timing, is_disturbed, rounded
from .cache import RaceCache
from .entrant import DECODE_TOKENS, Call, Entrant
from .race import GIVEN_UP
from .referee import Referee

logger = logging.getLogger(__name__)

TIMING_SECONDS = 30.0
COMPILING_SECONDS = 120.0  # self-checks included. A compilation that has begun is not cut off
GRAPH_TOKENS = 512  # by default, an engine captures no graph for a longer batch
MAX_CALLS = 64  # in a replay
TOKENS_PER_REPLAY = 1 << 14
MAX_DISTURBED = 3  # races in a row on a busy GPU, after which no other is tried
_BUSY = "the GPU is busy"


class _OutOfTimeError(Exception):
    """No more can be timed at this start. The message says why."""


class _DisturbedError(Exception):
    """The samples of one race are too noisy, or another process is using the GPU."""


class Heats:
    def __init__(
        self,
        referee: Referee,
        cache: RaceCache,
        cost: RaceCost,
        budget: float,  # the share of the time limits that `cost` may reach
        graph_tokens: int,  # for longer batches, the host's time counts
    ) -> None:
        self._graph_tokens = graph_tokens
        self._limits = TIMING_SECONDS * budget, COMPILING_SECONDS * budget
        self._referee, self._cache, self._cost = referee, cache, cost
        self._versions = installed_versions()
        self._behind: set[tuple[str, int]] = set()  # races far behind in their last heat
        self._longest = 0.0  # timing, in seconds
        self._probing = 0.0  # seconds that the last look for other processes took
        self._disturbed = 0  # races in a row
        self._stopped: str | None = None  # why no more is timed

    @functools.cached_property
    def _timer(self) -> timer.ColdTimer:
        return timer.cold_timer(self._referee.where)

    @functools.cached_property
    def _rng(self) -> torch.Generator:
        return torch.Generator(self._referee.where).manual_seed(0)  # not the engine's own

    def run(self, entrants: Sequence[Entrant]) -> None:
        """Race in order, first decode batches and then longer ones, and remember the results."""
        for decode_only in (True, False):
            for entrant in entrants:
                if not self._stopped and entrant.next_heat(decode_only):
                    self._advance(entrant, decode_only)
        for entrant in entrants if self._stopped else ():
            entrant.postpone(str(self._stopped))

    def _advance(self, entrant: Entrant, decode_only: bool) -> None:
        before = list(entrant.results)
        with self._referee.judging(entrant):
            try:
                with self._gpu_to_itself(entrant):
                    while heat := entrant.next_heat(decode_only):
                        self._heat(entrant, *heat)
            except _DisturbedError:
                entrant.postpone(_BUSY)
                self._disturbed += 1
                self._stopped = _BUSY if self._disturbed == MAX_DISTURBED else None
            except _OutOfTimeError as reason:
                self._stopped = str(reason)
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
        except (_OutOfTimeError, _DisturbedError):  # what was timed until then is kept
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
            logger.debug("racing %s at M=%d", race.operator.label(backend, race.problem), top)
            with self._spending(timing=False):
                self._referee.require_sound(entrant, backend, span)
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
        if behind and (entrant.key, form) in self._behind:
            step = replace(step, tokens=GIVEN_UP)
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
            complete=step.tokens == GIVEN_UP or race.pending(earlier) == [span],
            versions=self._versions,
        )

    def _time(self, entrant: Entrant, backend: str, tokens: int, form: int) -> list[Timing]:
        """Return the times of the contender and of the baseline, once their outputs agree."""
        race, referee = entrant.race, self._referee
        count = min(MAX_CALLS, max(2, TOKENS_PER_REPLAY // tokens))
        inputs = race.operator.checks.timed_case().inputs(race.problem, tokens, form, self._rng)
        runs = [layer.timed(*next(inputs)) for layer in list(entrant.layers.values())[:count]]
        ours, theirs = pair = [
            [Call(referee.plans, entrant.key, plan, tokens, form, run) for run in runs]
            for plan in map(race.plan_on, (backend, race.baseline))
        ]
        # The baseline may build or abort, as it would without us: that counts against no contender.
        self._require_time()
        referee.prepare(entrant, form)
        theirs[0]()
        with self._spending(timing=False):
            referee.require_agreement(entrant, ours[0].plan, tokens, form)
        with self._spending(timing=True), referee.running(entrant, backend):
            for call in (*ours, *theirs[1:]):  # no layer may set itself up inside a graph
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
            raise _OutOfTimeError(f"the {TIMING_SECONDS:g} s for timing are spent")
        if self._cost.compiling_seconds >= self._limits[1]:
            raise _OutOfTimeError(f"the {COMPILING_SECONDS:g} s for compiling are spent")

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
