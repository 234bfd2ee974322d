"""The least difference between two servers' rounds that noise does not explain.

It is Student's t-test on the rounds' logarithms, with Bonferroni's correction for the number of
measures, which holds however they are correlated.
"""

from __future__ import annotations

import functools
import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, median

Key = tuple[str, int]  # a measure and a concurrency
Rounds = Sequence[float]  # one server's figures for a key, start after start

# The share of runs in which identical servers may be called different. We promise 5%, and keep
# the rest for noise that is not normal.
FALSE_ALARMS = 0.03
# One server's rounds are not independent: a slow spell lasts, and so does a start's luck. So
# they are taken to share an error with this much of their variance, which no more rounds remove.
SHARED_VARIANCE = 0.2
# One stalled round spoils a concurrency's first token and throughput, but not its other measure.
MAX_BORROWED_VARIANCE = 0.05**2


def margins(pairs: Mapping[Key, tuple[Rounds, Rounds]], starts: int) -> dict[Key, float]:
    """Return how far each `log_ratio` may be from 0 by chance, given the rounds off and on."""
    chance = FALSE_ALARMS / len(pairs)
    within = _at_least_typical({key: _within(pair, starts) for key, pair in pairs.items()})
    between = _at_least_typical({key: _between(pair, starts) for key, pair in pairs.items()})
    result = {}
    for key, (off, _) in pairs.items():
        # Variances of one side's mean: from its rounds, and from starts that differ beyond that.
        own, shared = within[key] / len(off), within[key] * SHARED_VARIANCE
        squared = critical_t(chance, 2 * (len(off) - starts)) ** 2 * (own + shared)
        if (added := (between[key] - shared) / starts - own) > 0:
            squared += critical_t(chance, 2 * (starts - 1)) ** 2 * added
        result[key] = math.sqrt(2 * squared)
    return result


def log_ratio(off: Rounds, on: Rounds) -> float:
    """Return the logarithm of the ratio of the geometric means, on over off."""
    return fmean(map(math.log, on)) - fmean(map(math.log, off))


def _at_least_typical(variances: dict[Key, float]) -> dict[Key, float]:
    """Raise each variance to the median of its measure's, and to that of its concurrency's.

    Three rounds often lie close by luck, above all where a server has two speeds.
    """
    peers: dict[str | int, list[float]] = defaultdict(list)
    for key, value in variances.items():
        for part in key:
            peers[part].append(value)
    typical = {part: median(values) for part, values in peers.items()}
    return {
        (measure, size): max(value, typical[measure], min(typical[size], MAX_BORROWED_VARIANCE))
        for (measure, size), value in variances.items()
    }


def _within(sides: Sequence[Rounds], starts: int) -> float:
    """Return the variance of the logarithms within a start."""
    return fmean([_variance(logs) for side in sides for logs in _logs_by_start(side, starts)])


def _between(sides: Sequence[Rounds], starts: int) -> float:
    """Return the variance of the starts' mean logarithms."""
    if starts == 1:
        return 0.0
    return fmean([_variance([*map(fmean, _logs_by_start(side, starts))]) for side in sides])


def _logs_by_start(rounds: Rounds, starts: int) -> list[list[float]]:
    size = len(rounds) // starts
    return [[*map(math.log, rounds[at * size : (at + 1) * size])] for at in range(starts)]


def _variance(values: Sequence[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values) / (len(values) - 1)


@functools.cache
def critical_t(chance: float, freedom: int) -> float:
    """Return the |t| that is exceeded with this chance. The degrees of freedom must be even."""
    steps = 1 << 30

    def probability(step: int) -> float:  # of a smaller |t|, which is a finite series in this angle
        angle = step / steps * math.pi / 2
        total = term = 1.0
        for k in range(2, freedom, 2):
            term *= math.cos(angle) ** 2 * (k - 1) / k
            total += term
        return math.sin(angle) * total

    step = bisect(range(steps), 1 - chance, key=probability)
    return math.sqrt(freedom) * math.tan(step / steps * math.pi / 2)
