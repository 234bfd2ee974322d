"""Deciding whether a backend may serve a loaded layer: it must pass both checks, and not crash."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from ...planning.selection import ENGINE, REFERENCE, Plan
from ...runtime.device import Device
from .agreement import Agreement, NoVerdictError, Run
from .crashes import Crashes
from .entrant import Call, Entrant
from .race import Race

logger = logging.getLogger(__name__)

SelfCheck = Callable[[Race, str, range], "str | None"]  # a backend's fault at these batch sizes


class BarredError(Exception):
    """A backend has been found wrong, and its entrant says so."""


class Referee:
    def __init__(
        self,
        where: torch.device,
        gpu: Device,
        plans: MutableMapping[str, Plan],
        self_check: SelfCheck,
        crashes: Crashes,
        release: Callable[[], None],  # frees the engine's workspace
        capture_phase: Callable[[], AbstractContextManager[None]],  # see `plans.capture_phase`
    ) -> None:
        self.where, self.plans, self.release = where, plans, release
        self.capture_phase = capture_phase
        self._gpu, self._self_check, self._crashes = gpu, self_check, crashes
        self._agreements: dict[tuple[str, int], Agreement] = {}

    @contextmanager
    def judging(self, entrant: Entrant) -> Iterator[None]:
        """Record on the entrant whatever ends this block early. No error gets out."""
        try:
            with torch.no_grad():
                yield
        except BarredError:
            pass
        except NoVerdictError as reason:
            entrant.stand_down(f"it cannot be compared with {entrant.race.engine.name}: {reason}")
        except Exception as error:
            logger.debug("the race raised", exc_info=True)
            entrant.fail(error)

    def running(self, entrant: Entrant, backend: str) -> AbstractContextManager[None]:
        """Mark a backend as running, in case the process dies."""
        return self._crashes.running(entrant.race.operator.label(backend, entrant.race.problem))

    def make_room(self, race: Race, tokens: int) -> None:
        """Free all that earlier calls have left, before one that needs the whole memory limit."""
        if not race.fits_side_by_side(tokens):
            self.release()
            torch.cuda.empty_cache()

    def prepare(self, entrant: Entrant, form: int) -> Agreement:
        """Get the engine's answers. Its first call may build its kernel, which is not our cost."""
        if (entrant.key, form) not in self._agreements:
            race, run = entrant.race, functools.partial(self._runner, entrant, form)
            case, layer = race.operator.checks.timed_case(), next(iter(entrant.layers.values()))
            rng = torch.Generator(self.where).manual_seed(0)  # the engine's own seed is left alone
            probe = case.probe(race.problem, form, rng, layer.margin)
            reference = run(race.plan_on(REFERENCE))
            engine = run(race.plan_on(ENGINE)) if race.engine_can_run else None
            agreement = Agreement(case, race.problem, probe, reference, engine)
            self._agreements[entrant.key, form] = agreement
        return self._agreements[entrant.key, form]

    def require_sound(self, entrant: Entrant, backend: str, sizes: range) -> None:
        """Bar a contender, and raise, unless it passes its self-check at these batch sizes."""
        self.make_room(entrant.race, sizes[-1])
        if fault := self._self_check(entrant.race, backend, sizes):
            entrant.bar(backend, fault)
            raise BarredError

    def require_agreement(self, entrant: Entrant, plan: Plan, tokens: int, form: int) -> None:
        """Bar a plan's backend, and raise, unless it agrees with the engine at this batch size."""
        race, agreement = entrant.race, self.prepare(entrant, form)
        backend = plan.at(tokens, bool(form)).backend
        ours = backend != ENGINE
        backend = backend if ours else plan.backend  # which made it a mixed layer
        self.make_room(race, tokens)
        try:
            with self.running(entrant, backend):
                fault = agreement.fault(self._runner(entrant, form, plan), tokens, ours=ours)
        except Exception as error:
            logger.debug("%s raised", backend, exc_info=True)
            fault = f"it raised {error!r:.300}"
        if fault:
            rival = race.engine.name if race.engine_can_run else "the reference"
            entrant.bar(backend, f"{backend} differs from {rival} at M={tokens}: {fault}")
            raise BarredError

    def verify(self, entrant: Entrant) -> None:
        """Check all that is to serve on this rank, however it was chosen."""
        checked = None
        while (plan := entrant.plan) != checked and plan.backends - {ENGINE, REFERENCE}:
            checked = plan
            with self.judging(entrant):
                for eager, form in product(range(len(plan.modes())), range(entrant.forms)):
                    self._verify(entrant, plan, form, eager=bool(eager))

    def _verify(self, entrant: Entrant, plan: Plan, form: int, *, eager: bool) -> None:
        race, plan = entrant.race.in_mode(eager=eager), plan.in_mode(eager=eager)
        for sizes, step in plan.spans(race.problem.max_tokens, bool(form)):
            if step.backend in race.plan.contenders:
                self.require_sound(entrant, step.backend, sizes)
            shorter = replace(race.problem, max_tokens=sizes[-1])
            ours = step.backend != ENGINE
            trials = (
                race.operator.checks.trials(shorter, race.plan_on(step.backend), self._gpu) * ours
            )
            batches = {t.tokens for t in trials if t.tokens in sizes and race.fits(t.tokens)}
            for tokens in sorted(batches) or [sizes[0]]:
                if tokens == 1 or race.fits(tokens):
                    self.require_agreement(entrant, plan, tokens, form)

    def _runner(self, entrant: Entrant, form: int, plan: Plan) -> Run:
        bind = next(iter(entrant.layers.values())).compared

        def run(*batch: Any) -> Any:
            return Call(self.plans, entrant.key, plan, len(batch[0]), form, bind(*batch))()

        return run
