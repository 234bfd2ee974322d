"""Sharing the races out among ranks, so that all of them end with the same plans.

Every rank gathers three times, whatever it has to race and whatever fails on it. A race is timed
on one rank only, and counts only if every rank has entered it.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..selection import Plan
from ..tuning.measured import Measurement, Tuning
from .cache import RaceCache
from .heats import Check, Entrant

logger = logging.getLogger(__name__)

Gather = Callable[[Any], Sequence[Any]]  # an all-gather over the ranks that share tokens


class _Offer(NamedTuple):
    """What a rank knows of one race before any is run."""

    plan: Plan
    forms: int
    results: list[Measurement | None]
    crashes: dict[str, str]  # by contender, the marker that a dead process left


def settle(
    entrants: Sequence[Entrant],
    gather: Gather,
    run: Callable[[list[Entrant]], None],
    check: Check,
    cache: RaceCache,
) -> None:
    """Fill in each entrant's results: from any rank's cache, or else by a `run` on one rank."""
    remembered = cache.read() if entrants else Tuning()
    offers, token = {}, os.urandom(8)
    for entrant in sorted(entrants, key=Entrant.expected_gain, reverse=True):
        race = entrant.race
        markers = {name: cache.died_running(entrant.label(name)) for name in race.plan.contenders}
        crashes = {name: str(marker) for name, marker in markers.items() if marker}
        offers[entrant.key] = _Offer(
            race.plan, entrant.forms, race.recall(remembered, cache.device), crashes
        )
    tokens, everyones = zip(*gather((token, offers)), strict=True)

    by_key = {entrant.key: entrant for entrant in entrants}
    for key, entrant in by_key.items():
        _pool(entrant, [each.get(key) for each in everyones])
    in_order = [by_key[key] for key in everyones[0] if key in by_key]
    todo = [entrant for entrant in in_order if entrant.race.plan.contenders and entrant.pending()]
    mine = todo[tokens.index(token) :: len(tokens)]
    try:
        if mine:
            run(mine)
    except Exception as error:
        logger.debug("the race raised", exc_info=True)
        for entrant in mine:
            entrant.fault = f"the race raised {error!r:.300}"
    for raced in gather({e.key: (e.results, e.unfinished, e.fault) for e in mine}):
        for key, (results, unfinished, fault) in raced.items():
            entrant = by_key[key]
            entrant.results, entrant.fault = results, fault
            entrant.unfinished = unfinished or entrant.unfinished

    for faults in gather({e.key: e.fault or _winners_fault(e, check, cache) for e in in_order}):
        for key in filter(faults.get, faults.keys() & by_key.keys()):
            entrant = by_key[key]
            entrant.results, entrant.fault = [None] * len(entrant.results), faults[key]


def _pool(entrant: Entrant, offers: Sequence[_Offer | None]) -> None:
    """Take the furthest results that any rank has, and drop contenders that any saw crash."""
    race, same = entrant.race, [offer for offer in offers if offer]
    entrant.results = [None] * len(race.operator.input_forms)
    if [offer[:2] for offer in same] != [(race.plan, entrant.forms)] * len(offers):
        entrant.race = replace(race, plan=replace(race.plan, contenders=()))
        entrant.unfinished = "not raced: the ranks differ in their layers or switches"
        return
    crashes = {name: marker for offer in same for name, marker in offer.crashes.items()}
    if crashes:
        contenders = tuple(name for name in race.plan.contenders if name not in crashes)
        entrant.race = replace(race, plan=replace(race.plan, contenders=contenders))
        entrant.unfinished = "; ".join(
            f"{name} is not raced: an earlier start died while it ran (delete {marker} to retry)"
            for name, marker in crashes.items()
        )
        logger.warning("%s: %s", race.title, entrant.unfinished)
    for form in range(entrant.forms):
        found = (offer.results[form] for offer in same)
        sound = (
            result for result in found if result and crashes.keys().isdisjoint(result.backends)
        )
        entrant.results[form] = max(sound, key=lambda r: r.steps[-1].tokens, default=None)


def _winners_fault(entrant: Entrant, check: Check, cache: RaceCache) -> str | None:
    """Self-check every winner on this rank's GPU, and return the first fault."""
    race = entrant.race
    plan = race.outcome(entrant.results)
    for quantized in (False, True):
        for sizes, step in plan.spans(race.problem.max_tokens, quantized=quantized):
            if step.backend in race.plan.contenders:
                with cache.running(entrant.label(step.backend)):
                    if fault := check(race, step.backend, sizes):
                        return f"{step.backend} {fault}"
    return None
