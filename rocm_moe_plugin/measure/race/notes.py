"""What the report says of a race. Needs no torch."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import groupby

from ...planning.report import PLUGIN, Batches, Entry, Swap, batch_sizes, batches_of
from ...planning.selection import ENGINE, Plan
from ..verdict import DECISIVE, MARGIN
from .race import Race, Results, in_mode

_TOO_LARGE = "not raced: that would take over 1 GiB"


def amend(
    race: Race,
    entry: Entry,
    results: Results,
    unfinished: str | None,
    barred: Mapping[str, str] | None = None,
) -> Entry:
    """Return a layer's report entry after the race. `unfinished` says why it stopped early."""
    barred = barred or {}
    if not (race.plan.contenders or barred):
        return entry
    plan = race.outcome(results, barred)
    captured, eager = (_Mode(race, plan, results, barred, eager=each) for each in (False, True))
    lost = f"in the race it was not {MARGIN:.0%} faster than {captured.rival}"
    lost = lost if any(results) else "it has not been raced yet"
    losers = race.plan.contenders if race.pending(None) else ()
    reasons = dict(entry.passed_over) | dict.fromkeys(losers, lost) | dict(barred)
    if plan.backends != {ENGINE}:
        reasons.pop(PLUGIN, None)

    by_rule = race.operator.engine_note.format(race.engine.name)
    stale = race.plan.notes if barred and plan.backend != race.plan.backend else ()
    notes = [note for note in entry.notes if note not in (by_rule, race.engine.caveat, *stale)]
    if plan.backends == {ENGINE}:
        notes.append(by_rule)
    elif race.engine.caveat:
        notes.append(race.engine.caveat)
    if captured.swaps or eager.swaps:
        notes += captured.notes()
        notes += (f"in eager calls, {note}" for note in eager.notes())
    if unfinished and unfinished not in barred.values():
        notes.append(unfinished)
    elif race.plan.contenders and not (any(results) or race.pending(None)):
        notes.append(_TOO_LARGE)
    return replace(
        entry,
        backend=plan.backend,
        passed_over=tuple(item for item in reasons.items() if item[0] not in plan.backends),
        notes=tuple(notes),
        swaps=captured.swaps,
        batches=captured.batches,
        eager_swaps=eager.swaps,
        eager_batches=eager.batches,
    )


class _Mode:
    """The outcome for eager calls, or for captured ones."""

    def __init__(
        self, race: Race, plan: Plan, results: Results, barred: Collection[str], *, eager: bool
    ) -> None:
        self._race, self._eager = race, eager
        self.rival = race.engine.name if race.plan.engine_layout else race.baseline
        by_form = zip(race.operator.input_forms, in_mode(results, eager=eager), strict=False)
        self._results = {form: result for form, result in by_form if result}
        self.swaps = tuple(
            Swap(
                sizes[0], sizes[-1], form, step.backend, step.us, race.baseline, step.default_us,
                step.host_us, step.default_host_us,
            )
            for form, result in self._results.items()
            for sizes, step in result.spans()
            if step.backend not in (race.baseline, *barred)
        )  # fmt: skip
        forms, limit = race.operator.input_forms, race.problem.max_tokens
        each_form = batches_of(plan.in_mode(eager=eager), forms, limit)
        self.batches = tuple(each for each in each_form if each.input in self._results)

    def notes(self) -> Iterator[str]:
        for (form, backend), won in groupby(self.swaps, lambda swap: (swap.input, swap.backend)):
            yield f"{backend} beat {self.rival}{self._on(form)} at M={self._times(list(won))}"
        for form in self._results:
            own = (b for b in self.batches if (b.input, b.backend) == (form, self._race.baseline))
            if kept := batch_sizes(map(_sizes, own)):
                yield f"{self.rival} keeps M={kept}{self._on(form)}"
        for first, last, form, backend in self.batches:
            raced = self._results[form].steps[-1].tokens
            if backend in self._race.plan.contenders and last > raced:
                sizes = batch_sizes([range(max(first, raced + 1), last + 1)])
                yield (
                    f"{backend} also takes M={sizes}{self._on(form)}, too large to race: "
                    f"it won the last range by {DECISIVE:.0%} or more"
                )

    def _times(self, won: list[Swap]) -> str:
        if not self._eager:
            return ", ".join(f"{batch_sizes([_sizes(s)])} ({_vs(s.us, s.default_us)})" for s in won)
        last = won[-1]  # the host's time hardly depends on the batch
        gpu, host = _vs(last.us, last.default_us), _vs(last.host_us, last.default_host_us)
        return f"{batch_sizes(map(_sizes, won))} (at {last.last}: GPU {gpu}, host {host})"

    def _on(self, form: str) -> str:
        return f" on {form} input" if len(self._race.operator.input_forms) > 1 else ""


def _sizes(each: Swap | Batches) -> range:
    return range(each.first, each.last + 1)


def _vs(us: float | None, default_us: float | None) -> str:
    return f"{_short(us)} vs {_short(default_us)} us"


def _short(us: float | None) -> str:
    return "?" if us is None else f"{float(f'{us:.3g}'):g}"
