"""One problem's race: what is left to time, and the plan that its results give. Needs no torch."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, ClassVar

from ...planning.operator import Operator
from ...planning.selection import ANY_SIZE, ENGINE, REFERENCE, EngineKernel, Plan, Step
from ...planning.tuning import Measurement, TimedStep, Tuning, primary_backend
from ...runtime.device import Device
from ..verdict import DECISIVE, MARGIN

# A race takes under 1 GiB. Small batches are timed side by side, and their memory stays with the
# graphs. Beside it, the 384 MiB that evict the cache take turns with a contender's self-check.
# Larger batches have all of it, one side or check at a time. The rest is for comparing outputs.
SIDE_BY_SIDE_BYTES = 512 << 20
MAX_BYTES = 896 << 20
GIVEN_UP = 1 << 30  # as the last step's `tokens`: the baseline takes all longer batches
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
    held: int = 0  # bytes of weights that are built for it, and so count against its memory
    keeps_every_time: ClassVar[bool] = False  # its results have no winners, but a contender's times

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
            known = {self.baseline, *self.plan.contenders}.issuperset(result.both_modes().backends)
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
        return max(self._bytes(tokens)) <= MAX_BYTES - self.held

    def fits_side_by_side(self, tokens: int) -> bool:
        """Return whether both sides' graphs fit at once, and a self-check beside them."""
        one_side, check = self._bytes(tokens)
        return 2 * one_side <= min(SIDE_BY_SIDE_BYTES, MAX_BYTES - check) - self.held

    def _bytes(self, tokens: int) -> tuple[int, int]:
        checks, unchecked = self.operator.checks, set(self.plan.contenders) - {self.plan.backend}
        check = checks.compact_check_bytes(self.problem, tokens) if unchecked else 0
        return tokens * checks.bytes_per_token(self.problem), check

    def in_mode(self, *, eager: bool) -> Race:
        return replace(self, plan=self.plan.in_mode(eager=eager))

    def outcome(self, results: Results, barred: Collection[str] = ()) -> Plan:
        """Return the plan that gives each range of batch sizes to its winner, or the baseline."""
        if not (self.plan.contenders or barred):
            return self.plan
        captured, eager = (
            self.in_mode(eager=eager)._outcome(results, barred, eager=eager)
            for eager in (False, True)
        )
        plan = captured.with_eager(eager)
        return replace(plan, backend=primary_backend(plan.backends))

    def _outcome(self, results: Results, barred: Collection[str], *, eager: bool) -> Plan:
        steps, *fp8_steps = (
            self._steps(result, barred, eager=eager) for result in in_mode(results, eager=eager)
        )
        return replace(self.plan, steps=steps, fp8_steps=next(iter(fp8_steps), ()), contenders=())

    def _steps(
        self, result: Measurement | None, barred: Collection[str], *, eager: bool
    ) -> tuple[Step, ...]:
        winners = [(sizes, step.backend) for sizes, step in result.spans()] if result else []
        raced = result.steps[-1].tokens if result else 0
        winners.append((range(raced + 1, ANY_SIZE + 1), self._beyond(result, eager=eager)))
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

    def _beyond(self, result: Measurement | None, *, eager: bool) -> str:
        """Return the backend for the batches past those that have a result."""
        if self.pending(result):
            return self.baseline
        if result is None:
            return self.plan.backend  # no race can run at all
        last = result.steps[-1]
        goes_on = _is_decisive(last, eager=eager) or last.tokens >= self.problem.max_tokens
        return last.backend if goes_on else self.baseline


def _is_decisive(won: TimedStep, *, eager: bool) -> bool:
    """Return whether a win speaks for longer batches, in which the GPU's time counts for more.

    An eager call takes the longer of its two times, and must have won on the GPU as well.
    """
    if won.us <= won.default_us * (1 - DECISIVE):
        return True
    pace, rivals = max(won.us, won.host_us or 0), max(won.default_us, won.default_host_us or 0)
    return eager and pace <= rivals * (1 - DECISIVE) and won.us <= won.default_us * (1 - MARGIN)


def in_mode(results: Results, *, eager: bool) -> Results:
    return [result and result.in_mode(eager=eager) for result in results]
