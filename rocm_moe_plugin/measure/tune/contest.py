"""The search for one shape's fastest kernels. It knows no operator and no GPU: a `Bench` does.

There are three stages. Every backend is checked and timed, and so are a vendor's other kernels.
Our Triton launches then climb from their defaults, a neighbourhood at a time. Last, since the best
of many noisy times is too low, each would-be winner is checked, raced afresh against the default,
and timed again for the record.
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ...planning.selection import ENGINE, REFERENCE
from ...planning.tuning import Measurement
from ..verdict import HOPELESS, MARGIN, Timing, beats, loses

ROUNDS = 3
FINALISTS = 3
COMPILING = 0.6  # of the time that is left for a round. The rest is for timing what was compiled


@dataclass(frozen=True)
class Candidate:
    backend: str
    group: str  # a shape may change candidates with the batch size, but only within a group
    launch: Any = None

    def __str__(self) -> str:
        group = "" if self.group == self.backend else f" ({self.group})"
        return f"{self.backend}{group}" + (f" with {self.launch}" if self.launch else "")


ENGINE_ALONE = Candidate(ENGINE, ENGINE)


class Bench(Protocol):
    """One shape on one GPU. A span is a range of batch sizes that share a candidate."""

    spans: Sequence[range]

    def entrants(self) -> list[Candidate]:
        """Return every backend and layout that may serve, with default launches."""

    def default(self, span: range, failed: Mapping[str, str]) -> Candidate:
        """Return what serving would run with no tuning file, without the `failed` backends."""

    def variants(self, entrant: Candidate, span: range) -> list[Candidate]:
        """Return a vendor's other kernels for this entrant's weight. None needs compiling."""

    def neighbours(self, candidate: Candidate, span: range) -> list[Candidate]:
        """Return launches that differ a little from this one, the likeliest first."""

    def compile(self, work: Sequence[tuple[Candidate, int]], deadline: float) -> set[Candidate]:
        """Compile side by side, and return those that were not reached in time."""

    def fault(self, candidate: Candidate, tokens: int) -> str | None:
        """Describe what the candidate gets wrong, or return None."""

    def time(self, candidates: Sequence[Candidate], tokens: int, form: int) -> list[list[float]]:
        """Return samples in microseconds, taken alternately. Form 0 is the usual input.

        Raises `CannotRunError` for settings that the GPU has no room for.
        """

    def host_us(self, candidates: Sequence[Candidate], tokens: int) -> list[float]:
        """Return the host's time to launch each."""

    def forms(self, candidate: Candidate) -> int:
        """Return the number of input forms, such as 16-bit and FP8, that it may be given."""


class Winner(NamedTuple):
    candidate: Candidate
    us: float
    default_us: float
    host_us: float = 0.0
    default_host_us: float = 0.0

    @property
    def loses_eagerly(self) -> bool:
        default = Timing([self.default_us], self.default_host_us)
        return Timing([self.us], self.host_us).loses_to(default, eager=True)

    def conceded(self, default: Candidate) -> Winner:
        """Return the default in this winner's place."""
        gpu, host = self.default_us, self.default_host_us
        return Winner(default, gpu, gpu, host, host)


@dataclass
class Result:
    winners: list[Winner]  # by span
    defaults: list[Candidate]
    complete: bool
    timed: int
    wrong: dict[Candidate, str] = field(default_factory=dict)

    @property
    def eager_winners(self) -> list[Winner]:
        """The winners, or the default where they cost an eager call too much of the host's time."""
        pairs = zip(self.winners, self.defaults, strict=True)
        return [won.conceded(default) if won.loses_eagerly else won for won, default in pairs]


@dataclass
class Tuned:
    """What the child process reports of one problem."""

    measurement: Measurement | None
    timed: int = 0  # pairs of a candidate and a batch size
    wrong: dict[Candidate, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class NoBaselineError(Exception):
    """The default cannot be timed, so nothing can be shown to beat it."""


class CannotRunError(Exception):
    """The candidate failed to compile or launch, as opposed to giving a wrong result."""


class Contest:
    def __init__(
        self, bench: Bench, seconds: float, barred: Mapping[Candidate, str] | None = None
    ) -> None:
        """The launch search may take `seconds`. `barred` candidates are never run."""
        self._bench, self._seconds = bench, seconds
        self._wrong = dict(barred or {})
        self._times: dict[range, dict[Candidate, float]] = {span: {} for span in bench.spans}
        self._unfit: set[Candidate] = set()
        self._complete = True

    def run(self) -> Result:
        self._admit()
        self._climb(time.monotonic() + self._seconds)
        winners, timed = self._winners(), sum(map(len, self._times.values()))
        return Result(winners, list(self._defaults.values()), self._complete, timed, self._wrong)

    def _admit(self) -> None:
        """Check and time each entrant, smallest batches first, dropping groups far behind."""
        entrants = self._bench.entrants()
        self._defaults = self._sound_defaults(entrants)
        for span, default in self._defaults.items():
            times = self._times[span]
            self._time(default, span)
            for entrant in entrants:
                if self._is_new(entrant, span) and self._passes_check(entrant, span):
                    self._time(entrant, span)
                for variant in (
                    self._bench.variants(entrant, span) if entrant not in self._wrong else ()
                ):
                    self._try(variant, span)
            still_in = {
                candidate.group
                for candidate, us in times.items()
                if us
                <= times[default] * (HOPELESS if candidate.backend == "triton" else 1 + MARGIN)
            }
            entrants = [entrant for entrant in entrants if entrant.group in still_in]

    def _sound_defaults(self, entrants: list[Candidate]) -> dict[range, Candidate]:
        """Return each span's default. As at load, one wrong result bars a whole backend."""
        spans, failed = self._bench.spans, dict[str, str]()

        @functools.cache
        def is_sound(candidate: Candidate) -> bool:
            available = candidate in entrants and candidate not in self._wrong
            return available and all(self._passes_check(candidate, span) for span in spans)

        while True:
            defaults = {span: self._bench.default(span, failed) for span in spans}
            absent = next((c for c in defaults.values() if not is_sound(c)), None)
            if absent is None:
                return defaults
            reasons = failed | {absent.backend: self._wrong.get(absent, "it is not available")}
            if absent.backend in (ENGINE, REFERENCE, *failed):
                raise NoBaselineError("; ".join(f"{name}: {why}" for name, why in reasons.items()))
            failed = reasons

    def _passes_check(self, candidate: Candidate, span: range) -> bool:
        for tokens in _ends(span):
            if fault := self._bench.fault(candidate, tokens):
                self._wrong[candidate] = fault
                return False
        return True

    def _time(self, candidate: Candidate, span: range) -> None:
        [samples] = self._bench.time([candidate], span[-1], 0)
        self._times[span][candidate] = statistics.median(samples)

    def _groups(self) -> list[str]:
        """Return the groups, the default's first."""
        groups = [c.group for c in (*self._defaults.values(), *self._times[self._bench.spans[0]])]
        return list(dict.fromkeys(groups))

    def _ranked(self, group: str, span: range) -> list[Candidate]:
        times = self._times[span]
        members = [c for c in times if c.group == group and c not in self._wrong]
        return sorted(members, key=times.__getitem__)

    def _within_reach(self, group: str, slack: float) -> bool:
        """Return whether the group is within `slack` of the default at every size."""
        return all(
            any(times[c] <= times[self._defaults[span]] * slack for c in self._ranked(group, span))
            for span, times in self._times.items()
        )

    def _climb(self, deadline: float) -> None:
        explored: set[tuple[Candidate, range]] = set()
        for round_ in range(ROUNDS):
            slack = 1 + (HOPELESS - 1) / (1 + round_)
            queues = [
                [(c, span) for c in self._bench.neighbours(leader, span) if self._is_new(c, span)]
                for group in self._groups()
                if self._within_reach(group, slack)
                for span in self._bench.spans
                if (leader := self._leader(group, span, slack, explored))
            ]
            # A first neighbour for every span, then a second: a deadline costs all spans alike.
            depth = max(map(len, queues), default=0)
            work = [queue[at] for at in range(depth) for queue in queues if at < len(queue)]
            last_start = deadline - (deadline - time.monotonic()) * (1 - COMPILING)
            late = self._bench.compile([(c, span[-1]) for c, span in work], last_start)
            self._complete &= not late
            for candidate, span in work:
                if time.monotonic() > deadline:
                    self._complete = False
                    return
                if candidate not in late:
                    self._try(candidate, span)

    def _try(self, candidate: Candidate, span: range) -> None:
        """Time a launch that may not run at all. It is checked only if it could win."""
        if self._is_new(candidate, span) and candidate not in self._unfit:
            try:
                self._time(candidate, span)
            except CannotRunError:
                self._unfit.add(candidate)

    def _is_new(self, candidate: Candidate, span: range) -> bool:
        return candidate not in self._times[span] and candidate not in self._wrong

    def _leader(
        self, group: str, span: range, slack: float, explored: set[tuple[Candidate, range]]
    ) -> Candidate | None:
        """Return the group's best Triton launch, if its neighbours are still worth trying."""
        times, ranked = self._times[span], self._ranked(group, span)
        ours = [candidate for candidate in ranked if candidate.backend == "triton"]
        if not ours or times[ours[0]] > times[ranked[0]] * slack:
            return None
        # Skip a wrong launch, and do not search around it.
        if ours[0].launch and not self._passes_check(ours[0], span):
            return self._leader(group, span, slack, explored)
        if any(times[c] * (1 - MARGIN) < times[ours[0]] for c in ours if (c, span) in explored):
            return None
        explored.add((ours[0], span))
        return ours[0]

    def _winners(self) -> list[Winner]:
        """Return the default group's winners, unless another is ahead and nowhere behind."""
        home, *rivals = (won for group in self._groups() if (won := self._best_per_span(group)))
        bar = _gain(home) * (1 - MARGIN)
        for rival in sorted((rival for rival in rivals if _gain(rival) < bar), key=_gain):
            record = list(map(self._retime, rival, self._bench.spans))
            if all(won.us <= won.default_us and not won.loses_eagerly for won in record):
                return record
        record = list(map(self._retime, home, self._bench.spans))
        return [
            won if won.us <= won.default_us else won.conceded(default)
            for won, default in zip(record, self._defaults.values(), strict=True)
        ]

    def _best_per_span(self, group: str) -> list[Winner] | None:
        """Return the group's winner by span, or None if it is slower than the default in any."""
        if not self._within_reach(group, 1 + MARGIN):
            return None
        winners = []
        for span in self._bench.spans:
            if (won := self._final(group, span)) is None:
                return None
            winners.append(won)
        return winners

    def _final(self, group: str, span: range) -> Winner | None:
        default, times = self._defaults[span], self._times[span]
        at_home = default.group == group
        bar = times[default] * (1 - MARGIN if at_home else 1 + MARGIN)
        for candidate in [c for c in self._ranked(group, span) if times[c] < bar][:FINALISTS]:
            sound = candidate.launch is None or self._passes_check(candidate, span)
            if sound and (won := self._race(candidate, span, must_gain=at_home)):
                return won
        return Winner(default, times[default], times[default]) if at_home else None

    def _race(self, candidate: Candidate, span: range, *, must_gain: bool) -> Winner | None:
        """Return a timing, unless the default is faster at either end or on any input form."""
        pair, won = [candidate, self._defaults[span]], None
        for form in range(min(map(self._bench.forms, pair))):
            for tokens in _ends(span):
                ours, theirs = self._bench.time(pair, tokens, form)
                if loses(ours, theirs) or (won is None and must_gain and not beats(ours, theirs)):
                    return None
                won = won or Winner(candidate, statistics.median(ours), statistics.median(theirs))
        return won

    def _retime(self, won: Winner, span: range) -> Winner:
        """Time a winner again, since the samples that picked it are biased low."""
        if won.candidate == self._defaults[span]:
            return won
        pair = [won.candidate, self._defaults[span]]
        gpu = map(statistics.median, self._bench.time(pair, span[-1], 0))
        return Winner(won.candidate, *gpu, *self._bench.host_us(pair, span[-1]))


def _ends(span: range) -> list[int]:
    return list(dict.fromkeys((span[-1], span[0])))


def _gain(winners: Sequence[Winner]) -> float:
    """Return the time as a share of the default's: lower is better."""
    return statistics.geometric_mean(won.us / won.default_us for won in winners)
