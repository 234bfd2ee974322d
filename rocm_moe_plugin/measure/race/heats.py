"""Timing races on one rank's loaded layers, within a budget."""

from __future__ import annotations

import functools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import median
from typing import Any

import torch

from ...planning.report import RaceCost
from ...planning.selection import ENGINE
from ...planning.tuning import Measurement, TimedStep
from ...runtime.libraries import installed_versions
from .. import timer
from ..verdict import BUSY_SLOWDOWN, HOPELESS, Timing, is_disturbed, rounded
from .cache import RaceCache
from .entrant import DECODE_TOKENS, Call, Entrant, LoadedLayer
from .race import GIVEN_UP
from .referee import Referee

logger = logging.getLogger(__name__)

TIMING_SECONDS = 30.0
COMPILING_SECONDS = 120.0  # self-checks included. A compilation that has begun is not cut off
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
    ) -> None:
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
        race, earlier = entrant.race, entrant.results[form]
        found = (self._times if race.keeps_every_time else self._winners)(entrant, form, span)
        steps, eager_steps = (
            (*(earlier.in_mode(eager=eager).steps if earlier else ()), found[eager])
            for eager in (False, True)
        )
        entrant.results[form] = Measurement(
            operator=race.operator.name,
            problem=race.key(form),
            device=self._cache.device,
            layout=race.plan.layout,
            steps=steps,
            default=race.baseline,
            engine_kernel=race.engine.name,
            complete=steps[-1].tokens == GIVEN_UP or race.pending(earlier) == [span],
            versions=self._versions,
            eager_steps=eager_steps,
        )

    def _times(self, entrant: Entrant, form: int, span: range) -> dict[bool, TimedStep]:
        """Return the one contender's times at the top of a range, for either kind of call."""
        [backend], top = entrant.race.plan.contenders, span[-1]
        if not entrant.race.fits_side_by_side(top):
            self._timer.forget()
        step = _timed_step(top, backend, *self._time(entrant, backend, form, top))
        return {False: step, True: step}

    def _winners(self, entrant: Entrant, form: int, span: range) -> dict[bool, TimedStep]:
        """Return a range's winners, by whether calls are eager."""
        race, top = entrant.race, span[-1]
        winners: dict[bool, TimedStep] = {}
        best_ratio = HOPELESS
        for backend in race.plan.contenders:
            logger.debug("racing %s at M=%d", race.operator.label(backend, race.problem), top)
            if not race.fits_side_by_side(top):
                self._timer.forget()
            with self._spending(timing=False):
                self._referee.require_sound(entrant, backend, span)
            time_at = functools.cache(functools.partial(self._time, entrant, backend, form))
            ours, theirs = time_at(top)
            step = _timed_step(top, backend, ours, theirs)
            best_ratio = min(best_ratio, step.us / step.default_us)
            for eager in False, True:
                best = winners.setdefault(eager, _timed_step(top, race.baseline, theirs, theirs))
                leads = best.backend == race.baseline or step.us < best.us
                if leads and ours.beats(theirs, eager=eager):
                    at_bottom, rival = time_at(span[0])
                    winners[eager] = best if at_bottom.loses_to(rival, eager=eager) else step

        # Twice far behind at large batches, a kernel is not compiled for still larger ones.
        behind = best_ratio >= HOPELESS and top >= DECODE_TOKENS // 2
        behind &= winners[True].backend == race.baseline
        if behind and (entrant.key, form) in self._behind:
            winners = {eager: replace(step, tokens=GIVEN_UP) for eager, step in winners.items()}
        (self._behind.add if behind else self._behind.discard)((entrant.key, form))
        return winners

    def _time(self, entrant: Entrant, backend: str, form: int, tokens: int) -> list[Timing]:
        """Return the times of the contender and of the baseline, once their outputs agree."""
        race, referee = entrant.race, self._referee
        # The baseline may build or abort, as it would without us: that counts against no contender.
        self._require_time()
        referee.prepare(entrant, form)
        referee.make_room(race, tokens)
        [baseline] = self._calls(entrant, backend, form, tokens, 1)[1]
        baseline()
        if race.operator.races_last:  # the layers inside it may have two winners
            with referee.capture_phase():
                baseline()
        del baseline
        with self._spending(timing=False):
            referee.require_agreement(entrant, race.plan_on(backend), tokens, form)
        with self._spending(timing=True), referee.running(entrant, backend):
            with referee.capture_phase():  # or a warm-up might run other kernels than its graph
                samples = self._gpu_us(entrant, backend, form, tokens)
            host = self._host_us(entrant, backend, form, tokens, sum(map(median, samples)))
        return list(map(Timing, samples, host))

    def _gpu_us(self, entrant: Entrant, backend: str, form: int, tokens: int) -> list[list[float]]:
        """Return both sides' samples from graph replays, taken again if they are too noisy."""
        side_by_side = entrant.race.fits_side_by_side(tokens)
        calls = functools.partial(self._calls, entrant, backend, form, tokens)
        round_us = self._timer.round_us(calls(1)) if side_by_side else math.inf
        pair = calls(_replay_length(tokens, round_us))
        for call in (*pair[0][1:], *pair[1][1:]):
            call()  # no layer may set itself up inside a graph; the timer calls the first
        for _ in range(2):
            samples = (
                self._timer(pair, round_us > timer.ROUND_US)
                if side_by_side
                else self._timer.in_turns(pair, self._referee.release)
            )
            if not any(is_disturbed(each, len(pair[0])) for each in samples):
                self._disturbed = 0
                return samples
        raise _DisturbedError

    def _host_us(
        self, entrant: Entrant, backend: str, form: int, tokens: int, gpu_us: float
    ) -> list[float]:
        """Return both sides' host times, on a smaller batch if the two cannot alternate."""
        self._referee.make_room(entrant.race, tokens)
        while tokens > 1 and not entrant.race.fits_side_by_side(tokens):
            tokens //= 2
        return timer.host_us(self._calls(entrant, backend, form, tokens, 1, on_host=True), gpu_us)

    def _calls(
        self,
        entrant: Entrant,
        backend: str,
        form: int,
        tokens: int,
        count: int,
        *,
        on_host: bool = False,
    ) -> list[list[Call]]:
        """Return the contender's calls and the baseline's, on `count` layers."""
        race, layers = entrant.race, list(entrant.layers.values())[:count]
        inputs = race.operator.checks.timed_case().inputs(race.problem, tokens, form, self._rng)
        batches = list(zip(layers, inputs, strict=False))

        def call(name: str, layer: LoadedLayer, batch: tuple[Any, ...]) -> Call:
            stock = (on_host and layer.stock_on_host) or layer.stock
            run = ((name == ENGINE and stock) or layer.timed)(*batch)
            return Call(self._referee.plans, entrant.key, race.plan_on(name), tokens, form, run)

        return [[call(name, *each) for each in batches] for name in (backend, race.baseline)]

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


def _replay_length(tokens: int, round_us: float) -> int:
    """Return the calls in a replay, given how long one of each side takes. GPUs differ widely."""
    most = min(MAX_CALLS, max(2, TOKENS_PER_REPLAY // tokens))
    return min(most, max(1, int(timer.ROUND_US / max(round_us, 1))))


def _timed_step(tokens: int, backend: str, ours: Timing, theirs: Timing) -> TimedStep:
    gpu = (rounded(median(each.gpu)) for each in (ours, theirs))
    host = (rounded(each.host) or None for each in (ours, theirs))
    return TimedStep(tokens, backend, None, *gpu, *host)
