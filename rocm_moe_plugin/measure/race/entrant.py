"""One problem at start-up: its race, its loaded layers, and what has been found so far."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...planning.report import Entry
from ...planning.selection import Plan
from ...planning.tuning import Measurement
from .notes import amend
from .race import Race

DECODE_TOKENS = 128  # most is gained up to here, so these batches are raced first

# From one call's inputs, a call that runs a layer by the plan that it has when the call is made.
Bind = Callable[..., Callable[[], Any]]


class LoadedLayer(NamedTuple):
    """The ways to call one of an engine's layers."""

    timed: Bind  # as serving calls it
    compared: Bind  # under a plan on the engine, this must be the engine's own untouched code
    # For a layer that routes: by how much each row of an input wins its picks.
    margin: Callable[[torch.Tensor], torch.Tensor] | None = None
    stock: Bind | None = None  # the engine's own call, which `timed` makes through our wrapper
    stock_on_host: Bind | None = None  # that call at its cost to the host, if a compiler lowers it
    settled: Callable[[], None] = lambda: None  # unwraps the layer, if no batch is ours


@dataclass(frozen=True)
class Call:
    """One layer's call under a plan other than the one that it serves with."""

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


@dataclass
class Entrant:
    key: str  # of its plan
    race: Race
    forms: int = 1  # of input that the engine's hook takes
    layers: dict[str, LoadedLayer] = field(default_factory=dict)
    results: list[Measurement | None] = field(default_factory=list)  # by form
    barred: dict[str, str] = field(default_factory=dict)  # by backend, why it serves no batch
    faults: dict[str, str] = field(default_factory=dict)  # by culprit, what deserves a warning
    unfinished: str | None = None  # why the race stopped early

    @property
    def plan(self) -> Plan:
        """The plan to serve with, on what has been found so far."""
        return self.race.outcome(self.results, self.barred)

    def pending(self) -> list[tuple[int, range]]:
        """Return each form of input and range of batch sizes that is left, shortest first."""
        results = enumerate(self.results)
        heats = [(form, span) for form, result in results for span in self.race.pending(result)]
        return sorted(heats, key=lambda heat: heat[1].start)

    def next_heat(self, decode_only: bool) -> tuple[int, range] | None:
        """Return the first of `pending`, unless the race has stopped or it is not yet due."""
        due = (h for h in self.pending() if not decode_only or h[1].start <= DECODE_TOKENS)
        return None if self.barred or self.unfinished else next(due, None)

    def postpone(self, reason: str) -> None:
        """Leave what is still to be raced for the next start."""
        if (pending := self.pending()) and not (self.unfinished or self.barred):
            self.unfinished = f"M={pending[0][1].start} and up wait for the next start: {reason}"

    def bar(self, backend: str, fault: str) -> None:
        """Keep a backend that is wrong from every batch."""
        self.barred[backend] = self.faults[backend] = fault

    def stand_down(self, reason: str) -> None:
        """Leave every batch to the engine, if it can take them, for want of a verdict."""
        self.results, self.unfinished = [None] * self.forms, reason
        if self.race.engine_can_run:
            self.barred = dict.fromkeys(self.race.backends, reason) | self.barred

    def fail(self, error: Exception) -> None:
        """Stand down after an error that is no backend's fault."""
        self.faults["the race"] = f"it raised {error!r:.300}"
        self.stand_down(f"the race raised {error!r:.300}")

    def expected_gain(self) -> tuple[float, int]:
        """Return a sort key that grows with the layers' share of a step."""
        operator = self.race.operator
        return len(self.layers) * operator.tuning_share, operator.tuning_priority(self.race.problem)

    def amend(self, entry: Entry) -> Entry:
        """Return a layer's report entry after the race."""
        return amend(self.race, entry, self.results, self.unfinished, self.barred)
