"""`norm_quant` as an operator. Needs no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..formats.spec import PLAIN
from ..gemm.linear.operator import linear_spans
from ..planning.operator import Checks, Context, Operator, Trial
from ..planning.selection import Plan
from ..runtime.device import Device
from .launch import DECODE_TOKENS
from .problem import BACKENDS, NormQuantProblem

if TYPE_CHECKING:
    import torch

    from ..planning.timed_case import TimedCase
    from .case import NormQuantCheck


class NormQuantChecks(Checks[NormQuantProblem]):
    def trials(self, problem: NormQuantProblem, plan: Plan, device: Device) -> list[Trial]:
        """Return a batch for the decode build and one for the prefill build, in each step."""
        trials = []
        for sizes, step in plan.spans(problem.max_tokens):
            if sizes[0] <= DECODE_TOKENS:
                trials.append(Trial(step, min(sizes[-1], DECODE_TOKENS), "decode"))
            if sizes[-1] > DECODE_TOKENS:
                trials.append(Trial(step, max(sizes[0], DECODE_TOKENS + 1), "prefill"))
        return trials

    def self_check(
        self, problem: NormQuantProblem, layout: str, where: torch.device
    ) -> NormQuantCheck:
        from .case import NormQuantCheck

        return NormQuantCheck(problem, where)

    def spans(self, problem: NormQuantProblem) -> list[range]:
        return linear_spans(problem.max_tokens)

    def bytes_per_token(self, problem: NormQuantProblem) -> int:
        return 10 * problem.hidden + 4 * problem.n

    def timed_case(self) -> type[TimedCase]:
        from .case import TimedNormQuant

        return TimedNormQuant


class NormQuantOperator(Operator[NormQuantProblem]):
    name = "norm_quant"
    backends = BACKENDS
    checks = NormQuantChecks()
    races_last = True
    tuning_share = 0.1

    def rule(self, backend: str, problem: NormQuantProblem, context: Context) -> str | None:
        return context.engine_stays(backend) or self.unable(backend, problem, PLAIN, context)

    def tuning_key(self, problem: NormQuantProblem) -> dict[str, Any]:
        names = "hidden", "n", "fp8", "dtype", "has_residual"
        return {name: getattr(problem, name) for name in names}


NORM_QUANT = NormQuantOperator()
