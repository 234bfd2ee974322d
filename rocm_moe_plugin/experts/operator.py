"""The routed experts as an operator. Needs no torch.

In serving, their weights stay as the engine lays them out, since it also exports, reloads and
rebalances them. So aiter's experts, which need shuffled weights, are the engine's to run.
"""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar

from ..aiter_tables.installed import AiterTables
from ..formats.spec import BLOCK_FP8, PLAIN, SILU
from ..planning.operator import Checks, Context, Operator, Search, TableRows, Trial, doubling_spans
from ..planning.selection import Host, Plan
from ..runtime.device import Device
from . import tuned
from .aiter_coverage import fmoe_rows
from .launch import ExpertsLaunch
from .problem import AITER_MIN_TOKENS, BACKENDS, ExpertsProblem, format_refusal

if TYPE_CHECKING:
    import torch

    from .case import ExpertsCheck, TimedExperts

FEW_TOKENS = 13  # for a backend that has one kernel for every batch


class ExpertsChecks(Checks[ExpertsProblem]):
    def trials(self, problem: ExpertsProblem, plan: Plan, device: Device) -> list[Trial]:
        limit = tuned.longest_launch(problem)
        sizes = [span[-1] for span in self.spans(problem)]
        if plan.backend == "aiter":  # it picks a kernel for each power of two
            return [Trial(plan.at(t), t) for t in sizes if t >= min(AITER_MIN_TOKENS, limit)]
        if "triton" not in plan.backends:
            return [Trial(plan.at(limit), min(limit, FEW_TOKENS))]
        sizes = sorted({*sizes, *(span[-1] for span, _ in plan.spans(limit))})
        sizes = [t for t in sizes if plan.at(t).backend == "triton"]
        largest = {
            plan.at(t).launch or tuned.rule(problem, t, device, plan.layout): t for t in sizes
        }
        return [Trial(plan.at(t), t, str(launch)) for launch, t in largest.items()]

    def self_check(self, problem: ExpertsProblem, layout: str, where: torch.device) -> ExpertsCheck:
        from .case import ExpertsCheck

        return ExpertsCheck(problem, where, layout)

    def compact_check(
        self, problem: ExpertsProblem, layout: str, where: torch.device
    ) -> ExpertsCheck:
        from .case import ExpertsCheck

        return ExpertsCheck(problem, where, layout, compact=True)

    def compact_check_bytes(self, problem: ExpertsProblem, tokens: int) -> int:
        p, spec, shapes = problem, problem.format, problem.shapes
        values = sum(map(math.prod, shapes)) * max(spec.bits // 8, 1)  # of one expert
        # Scales do not overlap, since their strides are compiled in. Each is drawn as a byte.
        scales = sum(math.prod(spec.scale_shape(n, k)) for n, k in shapes)
        scales *= spec.scale_bytes + (spec.scale_bytes > 1)
        biases = 12 * (2 * p.width + p.hidden) * p.has_bias
        reference = (11 if spec.quantizes_inputs else 16) * 2 * p.width * p.hidden  # a widened w13
        batch = tokens * (_workspace_bytes(p) + 12 * p.hidden)
        return values + p.experts * (scales + biases) + reference + batch

    def spans(self, problem: ExpertsProblem) -> list[range]:
        return doubling_spans(1, tuned.longest_launch(problem))

    def bytes_per_token(self, problem: ExpertsProblem) -> int:
        # vLLM's Triton experts take two workspaces.
        return 2 * _workspace_bytes(problem) + 8 * problem.hidden

    def timed_case(self) -> type[TimedExperts]:
        from .case import TimedExperts

        return TimedExperts

    def rule_launches(
        self, problem: ExpertsProblem, layout: str, tokens: int, device: Device
    ) -> list[ExpertsLaunch]:
        return [tuned.rule(problem, tokens, device, layout)]


class ExpertsSearch(Search[ExpertsProblem]):
    launch_types: ClassVar = {"triton": ExpertsLaunch}

    fits = staticmethod(tuned.fits)  # type: ignore[assignment]

    nearby_launches = staticmethod(tuned.nearby_launches)


class ExpertsOperator(Operator[ExpertsProblem]):
    name = "experts"
    backends = BACKENDS
    checks = ExpertsChecks()
    search = ExpertsSearch()
    tuning_share = 4.0

    def rule(self, backend: str, problem: ExpertsProblem, context: Context) -> str | None:
        if backend != "aiter":
            return context.engine_stays(backend) or self.unable(backend, problem, PLAIN, context)
        if context.engine and context.engine.is_aiter:
            return "the engine runs aiter's experts itself"
        return context.host.aiter_refusal() or "the engine keeps these weights plain"

    def refusal(self, backend: str, problem: ExpertsProblem, layout: str, host: Host) -> str | None:
        return super().refusal(backend, problem, layout, host) or format_refusal(problem, layout)

    def tuning_key(self, problem: ExpertsProblem) -> dict[str, Any]:
        # Other ranks' experts are left out: vLLM maps them away in the call, and SGLang before.
        names = "experts", "hidden", "width", "top_k", "fp8", "dtype"
        key = {name: getattr(problem, name) for name in names}
        if not problem.format.quantizes_inputs:
            del key["fp8"]
        if problem.format != BLOCK_FP8:
            key["format"] = problem.format.name
        if problem.activation != SILU:
            key["activation"] = asdict(problem.activation)
        if problem.has_bias:
            key["has_bias"] = True
        return key

    def as_json(self, problem: ExpertsProblem) -> dict[str, Any]:
        return asdict(problem) | {"format": problem.format.name}

    def title(self, problem: ExpertsProblem) -> str:
        return str(problem)

    def table_rows(
        self, problem: ExpertsProblem, device: Device, tables: AiterTables
    ) -> dict[str, TableRows]:
        return {"fmoe": fmoe_rows(problem, device, tables)} if problem.format == BLOCK_FP8 else {}


def _workspace_bytes(problem: ExpertsProblem) -> int:
    """Return what one token takes between the kernels."""
    return 2 * problem.top_k * (problem.hidden + 3 * problem.width)


EXPERTS = ExpertsOperator()
