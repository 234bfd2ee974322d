"""One problem's race: what is left to time, and the plan that its results give. Needs no torch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from ..device import Device
from ..operator_base import Operator
from ..report import PLUGIN, Batches, Entry, Swap, batch_sizes, joined
from ..selection import ANY_SIZE, ENGINE, EngineKernel, Plan, Step
from ..tuning.measured import Measurement, Tuning, primary_backend
from .verdict import MARGIN

# A race takes under 1 GiB. A batch's memory stays with the graphs. Beside it, the 384 MiB that
# evict the cache take turns with a contender's self-check. The rest is for comparing outputs.
MAX_BATCH_BYTES = 512 << 20
MAX_BATCH_AND_CHECK_BYTES = 896 << 20
_TOO_LARGE = "not raced: that would take over 1 GiB"
Results = Sequence[Measurement | None]  # by form of input


@dataclass(frozen=True)
class Race:
    """A plan's contenders against its baseline, for each range of batch sizes."""

    operator: Operator[Any]
    problem: Any
    plan: Plan  # by the rules, which hold wherever there is no result
    engine: EngineKernel

    @property
    def baseline(self) -> str:
        """The backend that stays unless it is beaten."""
        return ENGINE if self.plan.shared else self.plan.backend

    @property
    def title(self) -> str:
        return self.operator.title(self.problem)

    def plan_on(self, backend: str) -> Plan:
        """Return the plan that gives every batch to one backend."""
        if backend == self.plan.backend:
            return self.plan
        return Plan(backend, layout=self.plan.layout, shared=self.plan.shared)

    def key(self, form: int) -> dict[str, Any]:
        """Return what identifies the problem in the cache, for one form of input."""
        key = self.operator.tuning_key(self.problem)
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
        if result and result.complete and result.steps[-1].backend == self.baseline:
            return []  # longer batches are the baseline's too
        done = result.steps[-1].tokens if result else 0
        spans = (s for s in self.operator.spans(self.problem) if done < s[-1])
        return [range(max(s.start, done + 1), s.stop) for s in spans if self._fits(s[-1])]

    def _fits(self, tokens: int) -> bool:
        batch = tokens * self.operator.bytes_per_token(self.problem)
        unchecked = set(self.plan.contenders) - {self.plan.backend}
        check = self.operator.compact_check_bytes(self.problem, tokens) if unchecked else 0
        return batch <= MAX_BATCH_BYTES and batch + check <= MAX_BATCH_AND_CHECK_BYTES

    def outcome(self, results: Results) -> Plan:
        """Return the plan that serves each range of batch sizes with its winner."""
        steps, *fp8_steps = (self._steps(result) for result in results)
        plan = replace(self.plan, steps=steps, fp8_steps=next(iter(fp8_steps), ()), contenders=())
        return replace(plan, backend=primary_backend(plan.backends))

    def _steps(self, result: Measurement | None) -> tuple[Step, ...]:
        if result is None:
            return self.plan.steps
        last = result.steps[-1]
        beyond = self.baseline if result.complete and last.backend == self.baseline else None
        winners = [(sizes, step.backend) for sizes, step in result.spans()]
        winners.append((range(last.tokens + 1, ANY_SIZE + 1), beyond or self.plan.backend))
        steps = [
            step._replace(tokens=own[-1])
            for sizes, backend in winners
            for own, step in self.plan_on(backend).spans(sizes[-1])
            if own[-1] >= sizes.start
        ]
        return tuple(max(run) for _, run in groupby(steps, lambda step: step[1:]))

    def amend(self, entry: Entry, results: Results, unfinished: str | None) -> Entry:
        """Return a layer's report entry after the race. `unfinished` says why it stopped early."""
        plan, forms = self.outcome(results), self.operator.input_forms
        lost = {} if not any(results) else dict.fromkeys(self.plan.contenders, self._lost())
        reasons = dict(entry.passed_over) | lost
        if plan.backends != {ENGINE}:
            reasons.pop(PLUGIN, None)
        by_rule = self.operator.engine_note.format(self.engine.name)
        notes = [note for note in entry.notes if note != by_rule]
        if plan.backends == {ENGINE}:
            notes.append(by_rule)
        swaps = tuple(
            Swap(sizes[0], sizes[-1], form, step.backend, step.us, self.baseline, step.default_us)
            for form, result in zip(forms, results, strict=True)
            for sizes, step in (result.spans() if result else ())
            if step.backend != self.baseline
        )
        notes += self._swap_notes(swaps)
        if len(plan.backends) > 1 and swaps:
            notes += self._baseline_notes(plan)
        batches = tuple(self._batches(plan, results))
        notes += self._rule_notes(batches, results)
        if unfinished:
            notes.append(unfinished)
        elif not (any(results) or self.pending(None)):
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
        for index, form in enumerate(self.operator.input_forms):
            spans = plan.spans(self.problem.max_tokens, bool(index)) if results[index] else ()
            for backend, own in groupby(spans, lambda span: span[1].backend):
                [(first, last)] = joined(sizes for sizes, _ in own)
                yield Batches(first, last, form, backend)

    @property
    def rival(self) -> str:
        """The baseline's name in the report."""
        return self.engine.name if self.plan.shared else self.baseline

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

    def _baseline_notes(self, plan: Plan) -> Iterator[str]:
        for index, form in enumerate(self.operator.input_forms):
            spans = plan.spans(self.problem.max_tokens, quantized=bool(index))
            if kept := batch_sizes(m for m, step in spans if step.backend == self.baseline):
                yield f"{self.rival} keeps M={kept}{self._on(form)}"

    def _rule_notes(self, batches: Sequence[Batches], results: Results) -> Iterator[str]:
        """Name the batches that leave the baseline with no race to show for it."""
        ends = (result.steps[-1].tokens if result else ANY_SIZE for result in results)
        raced = dict(zip(self.operator.input_forms, ends, strict=True))
        for first, last, form, backend in batches:
            if backend != self.baseline and last > raced[form]:
                sizes = batch_sizes([range(max(first, raced[form] + 1), last + 1)])
                yield f"{backend} takes M={sizes}{self._on(form)} by the rules, with no race"
