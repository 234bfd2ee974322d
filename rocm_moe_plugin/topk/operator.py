"""The router as an operator. Needs no torch."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from ..formats.spec import PLAIN
from ..planning.operator import Checks, Context, Operator, Trial, spans_up_to
from ..planning.selection import Host, Plan
from ..planning.tuning import Measurement, Tuning
from ..runtime.device import Device
from .problem import BACKENDS, RouterProblem, contract_refusal

if TYPE_CHECKING:
    import torch

    from .case import RouterCheck, TimedRouter


class RouterChecks(Checks[RouterProblem]):
    def trials(self, problem: RouterProblem, plan: Plan, device: Device) -> list[Trial]:
        return [Trial(step, sizes[-1]) for sizes, step in plan.spans(problem.max_tokens)]

    def self_check(self, problem: RouterProblem, layout: str, where: torch.device) -> RouterCheck:
        from .case import RouterCheck

        return RouterCheck(problem, where)

    def spans(self, problem: RouterProblem) -> list[range]:
        limit = problem.max_tokens
        return spans_up_to(1, min(64, limit), min(1024, limit), limit)

    def timed_case(self) -> type[TimedRouter]:
        from .case import TimedRouter

        return TimedRouter


class RouterOperator(Operator[RouterProblem]):
    name = "router"
    backends = BACKENDS
    checks = RouterChecks()
    # Backends break near-ties differently. Ranks that sent a token to different experts would
    # add up parts of different answers.
    ranks_must_agree = True
    tuning_share = 0.2
    engine_note = "runs {}'s own router"

    def refusal(self, backend: str, problem: RouterProblem, layout: str, host: Host) -> str | None:
        return BACKENDS.refusal(backend, problem.routing, layout, host)

    def unable(
        self, backend: str, problem: RouterProblem, layout: str, context: Context
    ) -> str | None:
        """Also refuse a vendor's router, unless it is named or the engine would run it anyway."""
        allowed = context.prefer, context.engine and context.engine.vendor
        reason = super().unable(backend, problem, layout, context)
        return reason or (None if backend in allowed else contract_refusal(backend))

    def rule(self, backend: str, problem: RouterProblem, context: Context) -> str | None:
        stays = None if backend == "aiter" else context.engine_stays(backend)
        if reason := stays or self.unable(backend, problem, PLAIN, context):
            return reason
        if problem.routing.shared_experts and backend not in ("triton", context.prefer):
            return "the shared experts' columns would take more launches"
        return None

    def tuning_key(self, problem: RouterProblem) -> dict[str, Any]:
        names = "experts", "top_k", "num_groups", "topk_groups", "renormalize", "scoring"
        shared = ["shared_experts"] if problem.routing.shared_experts else []
        return {name: getattr(problem.routing, name) for name in (*names, "has_bias", *shared)}

    def measurement(
        self, problem: RouterProblem, tuning: Tuning, device: Device
    ) -> Measurement | None:
        """Return the problem's own entry, or else the one for its routed experts alone."""
        routed = replace(problem, routing=replace(problem.routing, shared_experts=0))
        find = super().measurement
        return find(problem, tuning, device) or find(routed, tuning, device)

    def as_json(self, problem: RouterProblem) -> dict[str, Any]:
        return asdict(problem.routing)


ROUTER = RouterOperator()
