"""From the two sides' measurements to a verdict: speed, noise, agreement and changed kernels."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean, median, stdev
from typing import Any, Literal

from ...selection import ENGINE
from ..output import counted
from .client import Answer, Round
from .dialects import Step

Change = Literal["faster", "slower", "same"]
Finding = Literal["faster", "slower", "mixed", "same", "disagree"]
MEASURES = {  # the fields of a Round
    "tpot_ms": "time per output token",
    "ttft_ms": "time to first token",
    "tokens_per_s": "throughput",
}
LEAST_CHANGE = 0.02  # two starts of one server may differ by this, however steady each one is
COMPARED_TOKENS = 5
# In the engine tests, FP8 rounding gives gaps under 0.2, and a misread weight gives over 1.
LARGEST_GAP, LEAST_SAME_TOKEN = 0.5, 0.5


@dataclass
class Side:
    """All that was measured with the plugin off, or with it on."""

    rounds: dict[int, list[Round]] = field(default_factory=lambda: defaultdict(list))
    answers: list[Answer] = field(default_factory=list)


@dataclass(frozen=True)
class Figure:
    median: float
    noise: float  # the rounds' standard deviation, as a share of the median
    rounds: list[float]

    @classmethod
    def of(cls, rounds: list[float]) -> Figure:
        return cls(median(rounds), stdev(rounds) / median(rounds), rounds)


@dataclass(frozen=True)
class Cell:
    concurrency: int
    measure: str
    off: Figure
    on: Figure

    @property
    def speedup(self) -> float:
        """The plugin's gain: above 1 is better, for a time and for a rate."""
        ratio = self.on.median / self.off.median
        return ratio if self.measure == "tokens_per_s" else 1 / ratio

    @property
    def change(self) -> Change:
        least = max(LEAST_CHANGE, 2 * math.hypot(self.off.noise, self.on.noise))
        if abs(math.log(self.speedup)) <= least:
            return "same"
        return "faster" if self.speedup > 1 else "slower"


@dataclass(frozen=True)
class Agreement:
    steps: int
    same_token: float  # the share of steps at which both chose the same token
    gap: float | None  # mean absolute difference of log-probabilities; None if any is NaN

    @classmethod
    def of(cls, off: Sequence[Answer], on: Sequence[Answer]) -> Agreement:
        """Compare answers up to the first token that differs: later steps have other inputs."""
        same, gaps = [], []
        for a, b in zip(off, on, strict=True):
            for token, other, step, other_step in zip(
                a.tokens, b.tokens, a.steps, b.steps, strict=False
            ):
                same.append(token == other)
                gaps.append(_gap(step, other_step))
                if token != other:
                    break
        gap = fmean(gaps)
        return cls(len(same), fmean(same), gap if math.isfinite(gap) else None)

    @property
    def agrees(self) -> bool:
        close = self.gap is not None and self.gap <= LARGEST_GAP
        return close and self.same_token >= LEAST_SAME_TOKEN

    def __str__(self) -> str:
        gap = "are not all numbers" if self.gap is None else f"differ by {self.gap:.3f} on average"
        return (
            f"log-probabilities {gap}, and {self.same_token:.0%} of {self.steps} greedy tokens "
            "are the same"
        )


def _gap(off: Step, on: Step) -> float:
    """Return the mean difference over `off`'s likeliest tokens.

    A token that `on` does not list is no likelier than the last one that it does.
    """
    if any(p is None or math.isnan(p) for p in (*off.values(), *on.values())):
        return math.nan
    likeliest, last = sorted(off, key=off.__getitem__)[-COMPARED_TOKENS:], min(on.values())
    return fmean(abs(off[token] - on.get(token, min(last, off[token]))) for token in likeliest)


@dataclass(frozen=True)
class Comparison:
    cells: list[Cell]
    agreement: Agreement
    entries: list[dict[str, Any]]  # the start-up report's

    @classmethod
    def of(cls, off: Side, on: Side, entries: list[dict[str, Any]]) -> Comparison:
        def figure(side: Side, concurrency: int, measure: str) -> Figure:
            return Figure.of([getattr(one, measure) for one in side.rounds[concurrency]])

        cells = [
            Cell(concurrency, name, figure(off, concurrency, name), figure(on, concurrency, name))
            for name in MEASURES
            for concurrency in off.rounds
        ]
        return cls(cells, Agreement.of(off.answers, on.answers), entries)

    @property
    def changed(self) -> list[dict[str, Any]]:
        """The report's entries that the plugin runs, for some batch sizes or for all."""
        return [entry for entry in self.entries if entry["backend"] != ENGINE]

    def verdict(self) -> tuple[Finding, str]:
        """Return the finding, and one line that says it."""
        if not self.agreement.agrees:
            return "disagree", f"the outputs disagree, so do not use the plugin: {self.agreement}"
        if not self.changed:  # then any difference is the machine's
            return "same", "no measurable difference: the plugin changed no kernel"
        faster = [cell for cell in self.cells if cell.change == "faster"]
        slower = [cell for cell in self.cells if cell.change == "slower"]
        if faster and slower:
            return "mixed", f"mixed: {_extreme(faster, 'faster')}, but {_extreme(slower, 'slower')}"
        if faster or slower:
            change, other = ("faster", "slower") if faster else ("slower", "faster")
            count = f"{len(faster or slower)} of {counted(len(self.cells), 'measure')}"
            return (
                "faster" if faster else "slower",
                f"{change} with the plugin in {count} and {other} in none; "
                f"{_extreme(faster or slower, change)}",
            )
        return "same", "no measurable difference"

    def as_json(self) -> dict[str, Any]:
        finding, text = self.verdict()
        return {
            "verdict": {"finding": finding, "text": text},
            "speed": [
                asdict(cell) | {"speedup": cell.speedup, "change": cell.change}
                for cell in self.cells
            ],
            "agreement": asdict(self.agreement) | {"agrees": self.agreement.agrees},
            "changed_kernels": self.changed,
        }


def _extreme(cells: Sequence[Cell], change: str) -> str:
    """Describe the largest change of the first measure that has one."""
    first = [cell for cell in cells if cell.measure == cells[0].measure]
    cell = max(first, key=lambda cell: abs(math.log(cell.speedup)))
    factor = max(cell.speedup, 1 / cell.speedup)
    return f"{MEASURES[cell.measure]} is {factor:.2f}x {change} at concurrency {cell.concurrency}"
