"""From the two sides' measurements to a verdict: speed, noise, agreement and changed kernels."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import median, stdev
from typing import Any, Literal

from ...planning.report import counted
from ...planning.selection import ENGINE
from .agreement import Agreement
from .client import Answer, Round
from .noise import log_ratio, margins

Change = Literal["faster", "slower", "same"]
Finding = Literal["faster", "slower", "mixed", "same", "disagree"]
MEASURES = {  # the fields of a Round
    "tpot_ms": "time per output token",
    "ttft_ms": "time to first token",
    "tokens_per_s": "throughput",
}
LEAST_CHANGE = 0.02  # two starts of one server may differ by this, however steady each one is


@dataclass
class Side:
    """All that was measured with the plugin off, or with it on."""

    rounds: dict[int, list[Round]] = field(default_factory=lambda: defaultdict(list))
    answers: list[Answer] = field(default_factory=list)
    starts: int = 1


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
    margin: float  # the logarithm of the largest ratio that noise explains

    @property
    def speedup(self) -> float:
        """The plugin's gain: above 1 is better, for a time and for a rate."""
        ratio = self.on.median / self.off.median
        return ratio if self.measure == "tokens_per_s" else 1 / ratio

    @property
    def change(self) -> Change:
        medians = math.log(self.on.median / self.off.median)
        means = log_ratio(self.off.rounds, self.on.rounds)
        if abs(medians) <= LEAST_CHANGE or abs(means) <= self.margin or medians * means < 0:
            return "same"
        return "faster" if self.speedup > 1 else "slower"


def speed_cells(off: Side, on: Side) -> list[Cell]:
    """Return each measure at each concurrency."""

    def rounds(side: Side, measure: str, concurrency: int) -> list[float]:
        return [getattr(one, measure) for one in side.rounds[concurrency]]

    keys = [(measure, concurrency) for measure in MEASURES for concurrency in off.rounds]
    pairs = {key: (rounds(off, *key), rounds(on, *key)) for key in keys}
    noise = margins(pairs, off.starts)
    return [
        Cell(concurrency, measure, Figure.of(a), Figure.of(b), noise[measure, concurrency])
        for (measure, concurrency), (a, b) in pairs.items()
    ]


@dataclass(frozen=True)
class Comparison:
    cells: list[Cell]
    agreement: Agreement
    entries: list[dict[str, Any]]  # the start-up report's

    @classmethod
    def of(cls, off: Side, on: Side, entries: list[dict[str, Any]]) -> Comparison:
        return cls(speed_cells(off, on), Agreement.of(off.answers, on.answers), entries)

    @property
    def changed(self) -> list[dict[str, Any]]:
        """The report's entries that the plugin runs, for some batch sizes or for all."""
        return [entry for entry in self.entries if entry["backend"] != ENGINE]

    def verdict(self) -> tuple[Finding, str]:
        """Return the finding, and one line that says it."""
        if not self.agreement.agrees:
            fault = self.agreement.faults[0]
            return "disagree", f"the outputs disagree, so do not use the plugin: {fault}"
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
