"""Sharing the races out among ranks, so that all that have the same layer end with the same plan.

Every rank gathers three times, whatever it has to race and whatever fails on it. A race is timed
on one rank only, and each rank checks the outcome on its own GPU and its own weights.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ...planning.selection import Plan
from ...planning.tuning import Measurement
from .entrant import Entrant

Gather = Callable[[Any], Sequence[Any]]  # an all-gather over the ranks that share tokens
Failed = Mapping[str, Mapping[str, str]]  # by key and backend, why a rank has ruled it out already


class _Offer(NamedTuple):
    """What a rank knows of one race before any is run."""

    plan: Plan
    results: list[Measurement | None]
    is_pending: bool

    def matches(self, other: _Offer) -> bool:
        return (self.plan, len(self.results)) == (other.plan, len(other.results))


class _Rank(NamedTuple):
    token: bytes
    card: Hashable  # the same for partitions of one GPU
    offers: dict[str, _Offer]  # by key, the largest expected gain first
    failed: Failed


def settle(
    entrants: Sequence[Entrant],
    gather: Gather,
    card: Hashable | None,
    failed: Failed,
    run: Callable[[list[Entrant]], None],
    verify: Callable[[Entrant], None],
) -> bool:
    """Complete each entrant's results, from another rank's cache or by a `run` on one rank.

    Neither `run` nor `verify` may raise. Returns whether any rank has timed something.
    """
    by_key = {e.key: e for e in sorted(entrants, key=Entrant.expected_gain, reverse=True)}
    offers = {key: _Offer(e.race.plan, e.results, bool(e.pending())) for key, e in by_key.items()}
    token = os.urandom(8)
    ranks: Sequence[_Rank] = gather(_Rank(token, card or token, offers, failed))
    peers = {key: _peers(ranks, key, offer) for key, offer in offers.items()}
    for key, entrant in by_key.items():
        _pool(entrant, [ranks[at].offers[key] for at in peers[key]], len(ranks))
        for backend, reason in (
            item for rank in ranks for item in rank.failed.get(key, {}).items()
        ):
            if backend in entrant.race.backends and entrant.race.engine_can_run:
                entrant.barred[backend] = f"on another rank, {reason}"

    mine = [by_key[key] for key, at in _deal(ranks) if ranks[at].token == token]
    before = [list(entrant.results) for entrant in mine]
    run(mine)
    timed = before != [entrant.results for entrant in mine]
    heard = gather((timed, {e.key: (e.results, _findings(e)) for e in mine}))
    for key, entrant in by_key.items():
        for results, findings in filter(None, (heard[at][1].get(key) for at in peers[key])):
            entrant.results = results
            _adopt(entrant, *findings)

    for entrant in by_key.values():
        verify(entrant)
    verified = gather({key: _findings(entrant) for key, entrant in by_key.items()})
    for key, entrant in by_key.items():
        for at in peers[key]:
            _adopt(entrant, *verified[at][key])
    return any(timed for timed, _ in heard)


def _peers(ranks: Sequence[_Rank], key: str, offer: _Offer) -> list[int]:
    """Return the ranks that have the same race. Uneven expert parallelism gives two groups."""
    offers = enumerate(rank.offers.get(key) for rank in ranks)
    return [at for at, other in offers if other and other.matches(offer)]


def _pool(entrant: Entrant, offers: Sequence[_Offer], ranks: int) -> None:
    """Take the furthest results that any rank has."""
    if len(offers) < ranks and entrant.race.operator.ranks_must_agree:
        entrant.stand_down("the ranks differ in their layers or switches")
        return
    by_form = zip(*(offer.results for offer in offers), strict=True)
    entrant.results = [
        max(filter(None, found), key=lambda result: result.steps[-1].tokens, default=None)
        for found in by_form
    ]


def _deal(ranks: Sequence[_Rank]) -> list[tuple[str, int]]:
    """Return each unfinished race's key, and the rank that runs it.

    Partitions of one GPU share its memory and last-level cache, so only the first of them times.
    """
    cards = [rank.card for rank in ranks]
    load: Counter[int] = Counter()
    dealt = []
    for at, rank in enumerate(ranks):
        for key, offer in rank.offers.items():
            peers = _peers(ranks, key, offer)
            if peers[0] == at and all(ranks[peer].offers[key].is_pending for peer in peers):
                runner = min(peers, key=lambda peer: (cards.index(cards[peer]) < peer, load[peer]))
                load[runner] += 1
                dealt.append((key, runner))
    return dealt


def _findings(entrant: Entrant) -> tuple[dict[str, str], dict[str, str], str | None]:
    return dict(entrant.barred), dict(entrant.faults), entrant.unfinished


def _adopt(
    entrant: Entrant, barred: Mapping[str, str], faults: Mapping[str, str], unfinished: str | None
) -> None:
    entrant.barred.update(barred)
    entrant.faults.update(faults)
    entrant.unfinished = unfinished or entrant.unfinished
