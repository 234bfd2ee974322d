"""The linear as an operator: which backend runs it, and so its weight's layout. Needs no torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from ...aiter_tables.installed import AiterKernel, AiterTables, coarse_m, installed_tables, lookup
from ...formats.spec import BLOCK, BPRESHUFFLE, LAYOUTS, PLAIN
from ...kernels.launch import Launch
from ...planning.choose import choose
from ...planning.operator import Checks, Context, Operator, Search, TableRows, doubling_spans
from ...planning.report import batch_sizes
from ...planning.selection import ANY_SIZE, ENGINE, Host, Plan, Step
from ...planning.tuning import UnfitError
from ...runtime.device import Device
from . import aiter_kernels, trials, tuned
from .aiter_coverage import UNTUNED, AiterCoverage
from .launch import bucket
from .problem import BACKENDS, LinearProblem

if TYPE_CHECKING:
    import torch

    from .case import LinearCheck, TimedLinear

SCALE_COPY_US = 1.0  # one more launch, to transpose the activation scales
NOTABLE_LOSS = 1.03


def linear_spans(limit: int) -> list[range]:
    """Return the ranges of batch sizes that share a launch: 1, 2 to 8, and then doubling."""
    first, *rest = doubling_spans(bucket(2), limit)
    return [span for span in (first[:1], first[1:], *rest) if span]


class LinearChecks(Checks[LinearProblem]):
    trials = staticmethod(trials.trials)  # type: ignore[assignment]

    rule_launches = staticmethod(tuned.rule_launches)  # type: ignore[assignment]

    def self_check(self, problem: LinearProblem, layout: str, where: torch.device) -> LinearCheck:
        from .case import LinearCheck

        return LinearCheck(problem, layout, where)

    def compact_check_bytes(self, problem: LinearProblem, tokens: int) -> int:
        n, k = problem.n, problem.k
        reference = 10 * min(n, 8 * BLOCK) * k  # it widens a slice at a time
        return 2 * n * k + reference + tokens * (5 * n + 4 * k)

    def spans(self, problem: LinearProblem) -> list[range]:
        return linear_spans(problem.max_tokens)

    def timed_case(self) -> type[TimedLinear]:
        from .case import TimedLinear

        return TimedLinear

    def bytes_per_token(self, problem: LinearProblem) -> int:
        return 4 * (problem.n + problem.k)


class LinearSearch(Search[LinearProblem]):
    launch_types: ClassVar = {"triton": Launch, "aiter": AiterKernel}

    nearby_launches = staticmethod(tuned.nearby_launches)  # type: ignore[assignment]

    def fits(self, launch: Launch | AiterKernel, tokens: int, problem: LinearProblem) -> bool:
        if isinstance(launch, AiterKernel):
            return aiter_kernels.fits(launch, problem)
        return tuned.fits(launch, tokens, problem.n, problem.k)

    def vendor_launches(
        self, backend: str, problem: LinearProblem, layout: str, tokens: int, context: Context
    ) -> list[AiterKernel]:
        if (backend, layout) != ("aiter", BPRESHUFFLE):
            return []
        return aiter_kernels.named_kernels(problem, tokens, context.host.device, context.tables)


class LinearOperator(Operator[LinearProblem]):
    name = "linear"
    backends = BACKENDS
    checks = LinearChecks()
    search = LinearSearch()
    owns_layout = True
    input_forms = ("16-bit", "FP8")

    def rule(self, backend: str, problem: LinearProblem, context: Context) -> str | None:
        layout, named = self.layout(backend, problem, context), backend == context.prefer
        if backend == "aiter":
            return (
                self.unable(backend, problem, layout, context)
                or (None if named else _not_worth_shuffling(problem, context))
                or self._gaps(_coverage(problem, layout, context, named), problem, layout, context)
            )
        stays = None if self.engine_is_unsound(problem, context) else context.engine_stays(backend)
        return stays or self.unable(backend, problem, layout, context)

    def engine_is_unsound(self, problem: LinearProblem, context: Context) -> bool:
        """Whether the engine would run a compiled aiter GEMM that failed a guard or a check."""
        engine = context.engine
        if not engine or not engine.is_aiter or engine.is_aiter_triton:
            return False
        on_instinct = context.host.device.facts.has_aiter
        failed = "aiter" in context.failed
        return on_instinct and bool(failed or self.refusal("aiter", problem, PLAIN, context.host))

    def _gaps(
        self, coverage: AiterCoverage, problem: LinearProblem, layout: str, context: Context
    ) -> str | None:
        """Return why aiter, with Triton for the M that it lacks, cannot serve every batch."""
        backends = {step.backend for step in coverage.steps(1, problem.max_tokens)}
        if "aiter" not in backends:
            return f"untuned: no kernel for this shape writes {problem.out_dtype} at these sizes"
        if "triton" in backends and self.unable("triton", problem, layout, context):
            return "it lacks kernels for some token counts, and Triton cannot take those"
        return None

    def layouts(self, problem: LinearProblem) -> tuple[str, ...]:
        return LAYOUTS if problem.may_shuffle else (PLAIN,)

    def layout(self, backend: str, problem: LinearProblem, context: Context) -> str:
        if backend == "aiter":  # its plain GEMM is the engine's to run, unless aiter is named
            return BPRESHUFFLE if problem.may_shuffle or context.prefer != backend else PLAIN
        # A CDNA wave loads a shuffled tile straight to its matrix unit. Shuffled weights slow
        # prefill on Hopper, and are untried on Radeon. The CPU follows CDNA, so tests cover it.
        device, listed = context.host.device, BACKENDS.by_name.get(backend)
        shuffles = (
            listed and BPRESHUFFLE in listed.layouts and (device.is_cdna or not device.is_gpu)
        )
        return BPRESHUFFLE if shuffles and problem.may_shuffle else PLAIN

    def best_layout(self, problem: LinearProblem, device: Device) -> str:
        """Return the layout that the API's preferred backend reads."""
        host = Host(device, interpreter=True)  # so that a CPU lays it out as Triton would
        return choose(self, problem, Context(host, installed_tables())).layout

    def complete(
        self, plan: Plan, problem: LinearProblem, context: Context, *, forced: bool
    ) -> Plan:
        """Cut aiter's steps wherever its kernel changes, and give Triton the M that it lacks."""
        if plan.backend != ENGINE and problem.keep_plain and plan.layout == PLAIN:
            plan = replace(plan, notes=(*plan.notes, f"not shuffled: {problem.keep_plain}"))
        if "aiter" not in plan.backends:
            return plan
        coverage = _coverage(problem, plan.layout, context, forced)
        by_name = [step.launch is not None for step in plan.steps if step.backend == "aiter"]
        if any(by_name) and plan.layout == PLAIN:
            raise UnfitError("the aiter kernels that it names read shuffled weights")
        by_table = plan.tuned and not all(by_name)
        if by_table and (reason := self._gaps(coverage, problem, plan.layout, context)):
            raise UnfitError(f"it needs aiter: {reason}")
        steps: list[Step] = []
        for sizes, step in plan.spans(ANY_SIZE):
            if step.backend != "aiter":
                steps.append(step)
            elif step.launch:
                steps.append(step._replace(kernel=step.launch))
            else:
                steps += coverage.steps(sizes.start, step.tokens)
        completed = replace(plan, steps=tuple(steps))
        notes = [*_aiter_notes(plan, completed, problem, coverage)]
        if plan.layout == BPRESHUFFLE and not plan.engine_layout:
            notes += _losses(completed, coverage, _coverage(problem, PLAIN, context, False))
        return replace(completed, notes=(*plan.notes, *notes))

    def choose_for_call(
        self, problem: LinearProblem, layout: str, device: Device, named: str | None
    ) -> Plan:
        """Return the plan for calls of the API, on a weight whose layout is settled."""
        context = Context(Host.local(device), installed_tables())

        def veto(backend: str) -> str | None:
            if backend != "aiter":
                return None
            if layout == PLAIN:
                return "the weight is not shuffled"
            gaps = self._gaps(_coverage(problem, layout, context, False), problem, layout, context)
            return gaps or self.refusal("triton", problem, layout, context.host)

        plan = BACKENDS.choose_for_call(problem, layout, device, named, veto)
        return self.complete(plan, problem, context, forced=bool(named))

    def layouts_to_check(
        self, backend: str, problem: LinearProblem, context: Context
    ) -> tuple[str, ...]:
        if backend == "aiter":  # the engines call its plain GEMM
            return self.layouts(problem)
        return (self.layout(backend, problem, context),)

    def tuning_key(self, problem: LinearProblem) -> dict[str, Any]:
        names = "n", "k", "fp8", "out_dtype", "may_shuffle"
        return {name: getattr(problem, name) for name in names}

    def tuning_priority(self, problem: LinearProblem) -> int:
        return problem.n * problem.k

    def table_rows(
        self, problem: LinearProblem, device: Device, tables: AiterTables
    ) -> dict[str, TableRows]:
        n, k = problem.n, problem.k

        def rows(layout: str, usable: bool) -> TableRows:
            by_m = AiterCoverage(problem, layout, device, tables).rows
            return TableRows(
                lambda m: lookup(by_m, m, n) is not None,
                (lambda m: (coarse_m(m, n), n, k)) if usable else None,
            )

        return {
            "bpreshuffle": rows(BPRESHUFFLE, problem.may_shuffle),
            "gemm": rows(PLAIN, k % BLOCK == 0),
        }


def _coverage(
    problem: LinearProblem, layout: str, context: Context, untuned_ok: bool
) -> AiterCoverage:
    device = context.host.device
    return AiterCoverage(problem, layout, device, context.tables, untuned_ok=untuned_ok)


def _not_worth_shuffling(problem: LinearProblem, context: Context) -> str | None:
    if problem.keep_plain:
        return f"the weight stays plain: {problem.keep_plain}"
    device = context.host.device
    plain, shuffled = (_coverage(problem, layout, context, False) for layout in LAYOUTS)
    if not shuffled.rows:
        return (
            f"untuned: no bpreshuffle rows for this shape on {device.arch} with "
            f"{device.compute_units} CUs (`rocm-moe tune` times it; aiter's "
            "gemm_a8w8_blockscale_tune.py --preshuffle makes rows)"
        )
    if (shuffled.speedup_over(plain, 0.0) or 1.0) < 1.0:
        return "its own tables show the plain GEMM ahead"
    if problem.copies_scales and (shuffled.speedup_over(plain, SCALE_COPY_US) or 0.0) <= 1.0:
        return "its tables show no gain that would pay for a launch to transpose the input's scales"
    return None


def _aiter_notes(
    chosen: Plan, completed: Plan, problem: LinearProblem, coverage: AiterCoverage
) -> Iterator[str]:
    spans = completed.spans(problem.max_tokens)
    if gaps := batch_sizes(m for m, step in spans if step.backend != chosen.at(m[0]).backend):
        yield f"triton takes M={gaps}, for which aiter has no tuned kernel"
    if varying := batch_sizes(
        m
        for m, step in spans
        if isinstance(step.kernel, AiterKernel) and not coverage.repeatable(step.kernel)
    ):
        yield f"not bitwise repeatable at M={varying}: aiter adds K splits with atomics"
    if not coverage.rows and any(step.kernel == UNTUNED for _, step in spans):
        yield "untuned: aiter runs its default kernel"
    if problem.copies_scales and chosen.layout == BPRESHUFFLE:
        yield "one more launch transposes the scales of its input"


def _losses(plan: Plan, shuffled: AiterCoverage, plain: AiterCoverage) -> Iterator[str]:
    """Yield a note on the M at which aiter's own rows show its shuffled GEMM to be slower."""
    if losses := [
        f"{m} ({ours:.4g} vs {theirs:.4g} us)"
        for m, (ours, theirs) in shuffled.times(plain).items()
        if ours > theirs * NOTABLE_LOSS and plan.at(m).backend == "aiter"
    ]:
        yield f"aiter's tables show it slower than the plain GEMM at M={', '.join(losses)}"


LINEAR = LinearOperator()
