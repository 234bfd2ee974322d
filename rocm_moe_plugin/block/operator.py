"""The whole MoE block as an operator. Needs no torch.

It reads the weights as the engine, or the linear and experts operators, have laid them out. A
plan's layout is that of the routed experts.
"""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from ..experts.operator import EXPERTS, FEW_TOKENS
from ..experts.problem import format_refusal
from ..experts.tuned import longest_launch
from ..formats.spec import PLAIN
from ..planning.operator import Checks, Context, Operator, Trial
from ..planning.selection import Host, Plan
from ..runtime.device import Device
from ..topk.operator import ROUTER
from ..topk.problem import RouterProblem
from .launch import MoeLaunch, norm_tokens, rule
from .problem import BACKENDS, MoeProblem

if TYPE_CHECKING:
    import torch

    from .case import MoeCheck, TimedMoe


class MoeChecks(Checks[MoeProblem]):
    def trials(self, problem: MoeProblem, plan: Plan, device: Device) -> list[Trial]:
        limit = longest_launch(problem.all_experts)
        ends = {span[-1] for span in self.spans(problem)}
        ends |= {span[-1] for span, _ in plan.spans(limit)}
        largest = {}  # by kernel, the longest batch that reaches it
        for tokens in sorted(ends):
            step = plan.at(tokens)
            if step.backend == "triton":
                joined = ", with its norm" * (tokens <= norm_tokens(problem, device))
                largest[f"{rule(problem, tokens, device, plan.layout)}{joined}"] = step, tokens
            else:
                largest.setdefault(step.backend, (step, min(limit, FEW_TOKENS)))
        return [Trial(step, tokens, kernel) for kernel, (step, tokens) in largest.items()]

    def self_check(self, problem: MoeProblem, layout: str, where: torch.device) -> MoeCheck:
        from .case import MoeCheck

        return MoeCheck(problem, where, layout)

    def compact_check(self, problem: MoeProblem, layout: str, where: torch.device) -> MoeCheck:
        from .case import MoeCheck

        return MoeCheck(problem, where, layout, compact=True)

    def compact_check_bytes(self, problem: MoeProblem, tokens: int) -> int:
        p = problem.all_experts
        gate = (16 * p.hidden + 8 * tokens) * problem.routing.experts  # the reference's is fp64
        shared = 6 * p.hidden * p.width if problem.shared_layouts else 0
        return EXPERTS.checks.compact_check_bytes(p, tokens) + gate + shared

    def spans(self, problem: MoeProblem) -> list[range]:
        return EXPERTS.checks.spans(problem.all_experts)

    def bytes_per_token(self, problem: MoeProblem) -> int:
        return EXPERTS.checks.bytes_per_token(problem.all_experts) + 8 * problem.routing.experts

    def timed_case(self) -> type[TimedMoe]:
        from .case import TimedMoe

        return TimedMoe

    def rule_launches(
        self, problem: MoeProblem, layout: str, tokens: int, device: Device
    ) -> list[MoeLaunch]:
        return [rule(problem, tokens, device, layout)]


class MoeOperator(Operator[MoeProblem]):
    name = "block"
    backends = BACKENDS
    checks = MoeChecks()
    ranks_must_agree = True  # it routes, and on fp32 logits where an engine may round them
    races_last = True
    tuning_share = 4.0
    engine_note = "runs {}, on the kernels that are listed for its layers"

    def rule(self, backend: str, problem: MoeProblem, context: Context) -> str | None:
        return context.engine_stays(backend) or self.unable(backend, problem, PLAIN, context)

    def refusal(self, backend: str, problem: MoeProblem, layout: str, host: Host) -> str | None:
        reason = super().refusal(backend, problem, layout, host)
        return reason or format_refusal(problem.experts, layout)

    def complete(self, plan: Plan, problem: MoeProblem, context: Context, *, forced: bool) -> Plan:
        if not (tokens := norm_tokens(problem, context.host.device)):
            return plan
        note = f"where it is ours, the norm before it joins the gate's launch up to M={tokens}"
        return replace(plan, notes=(*plan.notes, note))

    def tuning_key(self, problem: MoeProblem) -> dict[str, Any]:
        router = ROUTER.tuning_key(RouterProblem(routing=problem.routing))
        router["routed_experts"] = router.pop("experts")
        own = {"shared": "/".join(problem.shared_layouts or ()), "gate_dtype": problem.gate_dtype}
        more = {name: True for name, has in vars(problem).items() if has is True}
        return router | EXPERTS.tuning_key(problem.experts) | own | more

    def as_json(self, problem: MoeProblem) -> dict[str, Any]:
        return asdict(problem) | {"experts": EXPERTS.as_json(problem.experts)}


MOE = MoeOperator()
