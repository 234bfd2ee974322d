"""One problem's race: what is left to time, and the plan that its results give. Needs no torch."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from ...planning.operator import Operator
from ...planning.report import PLUGIN, Batches, Entry, Swap, batch_sizes, joined
from ...planning.selection import ANY_SIZE, ENGINE, REFERENCE, EngineKernel, Plan, Step
from ...planning.tuning import Measurement, Tuning, primary_backend
from ...runtime.device import Device
from ..verdict import DECISIVE, MARGIN

# A race takes under 1 GiB. A batch's memory stays with the graphs. Beside it, the 384 MiB that
# evict the cache take turns with a contender's self-check. The rest is for comparing outputs.
MAX_BATCH_BYTES = 512 << 20
MAX_BATCH_AND_CHECK_BYTES = 896 << 20
GIVEN_UP = 1 << 30  # as the last step's `tokens`: the baseline takes all longer batches
_TOO_LARGE = "not raced: that would take over 1 GiB"
Results = Sequence[Measurement | None]  # by form of input


@dataclass(frozen=True)
class Race:
    """A plan's contenders against its baseline, for each range of batch sizes.

    With no contenders there is nothing to time, but the plan is still compared with the engine.
    """

    operator: Operator[Any]
    problem: Any
    plan: Plan  # by name, by the tuning file, or by the rules, which hold only if no race can run
    engine: EngineKernel
    engine_can_run: bool = True  # on the weights as the plan lays them out, and it is sound

    @property
    def backends(self) -> list[str]:
        """Those that may come to serve, but for the engine."""
        return sorted({*self.plan.backends, *self.plan.contenders} - {ENGINE})

    @property
    def baseline(self) -> str:
        """The backend that stays unless it is beaten."""
        return ENGINE if self.plan.engine_layout else self.plan.backend

    @property
    def title(self) -> str:
        return self.operator.title(self.problem)

    def plan_on(self, backend: str) -> Plan:
        """Return the plan that gives every batch to one backend."""
        if backend == self.plan.backend and backend != ENGINE:
            return self.plan
        return Plan(backend, layout=self.plan.layout, engine_layout=self.plan.engine_layout)

    def key(self, form: int) -> dict[str, Any]:
        """Return what identifies the problem in the cache, for one form of input."""
        key = self.operator.race_key(self.problem)
        if self.engine.is_tuned:
            key["engine_is_tuned"] = True
        return key | {"input": self.operator.input_forms[form]} if form else key

    def recall(self, remembered: Tuning, device: Device) -> list[Measurement | None]:
        """Return the remembered results that were raced between these same kernels."""

        def holds(result: Measurement) -> bool:
            rival = result.layout, result.default, self.engine.is_called(result.engine_kernel)
            known = {self.baseline, *self.plan.contenders}.issuperset(result.backends)
            return known and rival == (self.plan.layout, self.baseline, True)

        keys = map(self.key, range(len(self.operator.input_forms)))
        found = (remembered.find(self.operator.name, key, device) for key in keys)
        return [result if result and holds(result) else None for result in found]

    def pending(self, result: Measurement | None) -> list[range]:
        """Return the ranges of batch sizes that are still to be raced."""
        if not self.plan.contenders:
            return []
        done = result.steps[-1].tokens if result else 0
        spans = (s for s in self.operator.checks.spans(self.problem) if done < s[-1])
        return [range(max(s.start, done + 1), s.stop) for s in spans if self.fits(s[-1])]

    def fits(self, tokens: int) -> bool:
        """Return whether a batch can be raced within the memory limit."""
        batch = tokens * self.operator.checks.bytes_per_token(self.problem)
        unchecked = set(self.plan.contenders) - {self.plan.backend}
        check = self.operator.checks.compact_check_bytes(self.problem, tokens) if unchecked else 0
        return batch <= MAX_BATCH_BYTES and batch + check <= MAX_BATCH_AND_CHECK_BYTES

    def outcome(self, results: Results, barred: Collection[str] = ()) -> Plan:
        """Return the plan that gives each range of batch sizes to its winner, or the baseline."""
        if not (self.plan.contenders or barred):
            return self.plan
        steps, *fp8_steps = (self._steps(result, barred) for result in results)
        plan = replace(self.plan, steps=steps, fp8_steps=next(iter(fp8_steps), ()), contenders=())
        return replace(plan, backend=primary_backend(plan.backends))

    def _steps(self, result: Measurement | None, barred: Collection[str]) -> tuple[Step, ...]:
        winners = [(sizes, step.backend) for sizes, step in result.spans()] if result else []
        raced = result.steps[-1].tokens if result else 0
        winners.append((range(raced + 1, ANY_SIZE + 1), self._beyond(result)))
        last_resort = ENGINE if self.engine_can_run else REFERENCE
        steps = [
            Step(own[-1], last_resort) if step.backend in barred else step._replace(tokens=own[-1])
            for sizes, winner in winners
            for own, step in self._plan_for(winner, barred).spans(sizes[-1])
            if own[-1] >= sizes.start
        ]
        return tuple(max(run) for _, run in groupby(steps, lambda step: step[1:]))

    def _plan_for(self, winner: str, barred: Collection[str]) -> Plan:
        return self.plan_on(self.baseline if winner in barred else winner)

    def _beyond(self, result: Measurement | None) -> str:
        """Return the backend for the batches past those that have a result."""
        if self.pending(result):
            return self.baseline
        if result is None:
            return self.plan.backend  # no race can run at all
        last = result.steps[-1]
        is_decisive = last.us <= last.default_us * (1 - DECISIVE)
        goes_on = is_decisive or last.tokens >= self.problem.max_tokens
        return last.backend if goes_on else self.baseline

    def amend(
        self,
        entry: Entry,
        results: Results,
        unfinished: str | None,
        barred: Mapping[str, str] | None = None,
    ) -> Entry:
        """Return a layer's report entry after the race. `unfinished` says why it stopped early."""
        barred, forms = barred or {}, self.operator.input_forms
        if not (self.plan.contenders or barred):
            return entry
        plan = self.outcome(results, barred)
        lost = self._lost() if any(results) else "it has not been raced yet"
        losers = self.plan.contenders if self.pending(None) else ()
        reasons = dict(entry.passed_over) | dict.fromkeys(losers, lost) | dict(barred)
        if plan.backends != {ENGINE}:
            reasons.pop(PLUGIN, None)
        by_rule = self.operator.engine_note.format(self.engine.name)
        stale = self.plan.notes if barred and plan.backend != self.plan.backend else ()
        notes = [note for note in entry.notes if note not in (by_rule, *stale)]
        if plan.backends == {ENGINE}:
            notes.append(by_rule)
        swaps = tuple(
            Swap(sizes[0], sizes[-1], form, step.backend, step.us, self.baseline, step.default_us)
            for form, result in zip(forms, results, strict=False)
            for sizes, step in (result.spans() if result else ())
            if step.backend not in (self.baseline, *barred)
        )
        notes += self._swap_notes(swaps)
        if len(plan.backends) > 1 and swaps:
            notes += self._baseline_notes(plan, len(results))
        batches = tuple(self._batches(plan, results))
        notes += self._beyond_notes(batches, results)
        if unfinished and unfinished not in barred.values():
            notes.append(unfinished)
        elif self.plan.contenders and not (any(results) or self.pending(None)):
            notes.append(_TOO_LARGE)
        return replace(
            entry,
            backend=plan.backend,
            passed_over=tuple(item for item in reasons.items() if item[0] not in plan.backends),
            notes=tuple(notes),
            swaps=swaps,
            batches=batches,
        )

    def _batches(self, plan: Plan, results: Results) -> Iterator[Batches]:
        for index, form in enumerate(self.operator.input_forms[: len(results)]):
            spans = plan.spans(self.problem.max_tokens, bool(index)) if results[index] else ()
            for backend, own in groupby(spans, lambda span: span[1].backend):
                [(first, last)] = joined(sizes for sizes, _ in own)
                yield Batches(first, last, form, backend)

    @property
    def rival(self) -> str:
        """The baseline's name in the report."""
        return self.engine.name if self.plan.engine_layout else self.baseline

    def _lost(self) -> str:
        return f"in the race it was not {MARGIN:.0%} faster than {self.rival}"

    def _on(self, form: str) -> str:
        return f" on {form} input" if len(self.operator.input_forms) > 1 else ""

    def _swap_notes(self, swaps: Sequence[Swap]) -> Iterator[str]:
        for (form, backend), won in groupby(swaps, lambda swap: (swap.input, swap.backend)):
            times = ", ".join(
                f"{batch_sizes([range(s.first, s.last + 1)])} ({s.us:.3g} vs {s.default_us:.3g} us)"
                for s in won
            )
            yield f"{backend} beat {self.rival}{self._on(form)} at M={times}"

    def _baseline_notes(self, plan: Plan, forms: int) -> Iterator[str]:
        for index, form in enumerate(self.operator.input_forms[:forms]):
            spans = plan.spans(self.problem.max_tokens, quantized=bool(index))
            if kept := batch_sizes(m for m, step in spans if step.backend == self.baseline):
                yield f"{self.rival} keeps M={kept}{self._on(form)}"

    def _beyond_notes(self, batches: Sequence[Batches], results: Results) -> Iterator[str]:
        """Yield a note on the batches that leave the baseline with no race of their own."""
        ends = (result.steps[-1].tokens if result else ANY_SIZE for result in results)
        raced = dict(zip(self.operator.input_forms, ends, strict=False))
        for first, last, form, backend in batches:
            if backend in self.plan.contenders and last > raced[form]:
                sizes = batch_sizes([range(max(first, raced[form] + 1), last + 1)])
                yield (
                    f"{backend} also takes M={sizes}{self._on(form)}, too large to race: "
                    f"it won the last range by {DECISIVE:.0%} or more"
                )
