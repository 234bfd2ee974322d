"""What serving, `explain`, `check` and `tune` need of an operator. Needs no torch."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from ..aiter_tables.installed import AiterTables
from ..formats.spec import PLAIN
from ..runtime.device import Device
from .report import Entry, batch_sizes, left_to_engine
from .selection import ENGINE, REFERENCE, Backends, EngineKernel, Host, Plan, Step, first_usable
from .tuning import (
    TUNING,
    Measurement,
    Tuning,
    UnfitError,
    backends_to_run,
    extended,
    primary_backend,
    read_launch,
)

if TYPE_CHECKING:
    import torch

    from .self_check import SelfCheck
    from .timed_case import TimedCase


class Problem(Hashable, Protocol):
    """Everything about a layer but its tensors, as a frozen dataclass."""

    @property
    def max_tokens(self) -> int: ...


P = TypeVar("P", bound=Problem)


@dataclass(frozen=True)
class Context:
    """All that choosing depends on, but for the problem."""

    host: Host
    tables: AiterTables
    engine: EngineKernel | None = None
    prefer: str | None = None  # the backend that the user named
    failed: Mapping[str, str] = field(default_factory=dict)  # by backend, what its check found
    tuning: Tuning = field(default_factory=Tuning)
    races: bool = False  # there will be a race at start-up
    crashed: Mapping[str, str] = field(default_factory=dict)  # by backend, why it sits out
    shared: bool | None = None  # `Plan.shared`, once an earlier plan has settled it

    def engine_stays(self, backend: str) -> str | None:
        """Return why the engine's kernel is not replaced by `backend` without a measurement."""
        if backend == self.prefer or self.engine is None:
            return None
        if self.engine.is_aiter:
            return "nothing shows it to be faster than the engine's aiter kernel"
        if self.engine.is_tuned:
            return "the engine's kernel is tuned for this GPU and shape"
        return None


class Trial(NamedTuple):
    """One launch of a self-check."""

    step: Step
    tokens: int
    kernel: str = "default"


class TableRows(NamedTuple):
    """A problem in one family of aiter's tables, by batch size."""

    is_tuned: Callable[[int], bool]
    tuner_input: Callable[[int], tuple[object, ...]] | None  # None: a row would never be used


class Operator(ABC, Generic[P]):
    """A kind of layer that the plugin serves. `operators.OPERATORS` has one instance of each."""

    name: ClassVar[str]  # in reports, tuning files and ROCM_MOE_<NAME>
    backends: ClassVar[Backends[Any]]
    launch_types: ClassVar[Mapping[str, type]] = {}  # by backend, the settings that `tune` varies
    owns_layout: ClassVar[bool] = False  # it lays out its weight, and may mix backends on it
    ranks_must_agree: ClassVar[bool] = False
    races_last: ClassVar[bool] = False  # its baseline is the other operators' winners
    tuning_share: ClassVar[float] = 1.0  # of `tune`'s budget, for each problem
    engine_note: ClassVar[str] = "runs {}"
    input_forms: ClassVar[tuple[str, ...]] = ("16-bit",)  # each has a race of its own

    # Choosing.

    def choose(self, problem: P, context: Context) -> Plan:
        """Return the plan for serving: the tuning file's if that holds here, or else the rules'."""
        default = self._by_rule(problem, context)
        measurement = self.measurement(problem, context.tuning, context.host.device)
        if measurement is None:
            return default
        try:
            return self._follow(measurement, default.backend, problem, context)
        except UnfitError as reason:
            note = f"the tuning file's entry is not used: {reason}"
            return replace(default, notes=(note, *default.notes))

    def _by_rule(self, problem: P, context: Context) -> Plan:
        def passed_over(backend: str) -> str | None:
            keep = context.engine.keep if context.engine and backend != context.prefer else None
            return keep or self.rule(backend, problem, context)

        order = dict.fromkeys(filter(None, (context.prefer, *self.order(problem))))
        plan = first_usable(order, passed_over, ENGINE if context.engine else REFERENCE)
        plan = replace(plan, layout=self.layout(plan.backend, problem, context))
        if layout := self._shared_layout(plan, problem, context):
            name = plan.backend
            if name != ENGINE and (reason := self.refusal(name, problem, layout, context.host)):
                plan = Plan(ENGINE, (*plan.passed_over, (name, reason)))
            plan = replace(plan, layout=layout, shared=True)
        plan = self.complete(plan, problem, context, forced=plan.backend == context.prefer)
        return replace(plan, contenders=self._contenders(plan, problem, context))

    def _shared_layout(self, plan: Plan, problem: P, context: Context) -> str | None:
        """Return the engine's layout, if the weight is to keep it so that both sides can race."""
        layout = context.engine.layout if context.engine else None
        if context.engine and context.engine.prepares:
            return layout
        if context.shared is not None or layout is None:
            return layout if context.shared else None
        if plan.backend == "aiter" and plan.layout != layout:
            return None  # aiter's own tables have decided against the engine's layout
        if plan.backend != ENGINE and self.refusal(plan.backend, problem, layout, context.host):
            return None
        if plan.backend != ENGINE and plan.layout == layout and not self.owns_layout:
            return layout  # with a race or without, the two are compared
        shared = replace(plan, layout=layout, shared=True)
        return layout if self._contenders(shared, problem, context) else None

    def _contenders(self, plan: Plan, problem: P, context: Context) -> tuple[str, ...]:
        """Return the backends that race the engine's kernel, or else the plan's backend."""
        engine = context.engine
        if not (context.races and engine) or context.prefer:
            return ()
        if plan.shared and self.engine_is_unsound(problem, context):
            return ()
        if not plan.shared and plan.backend in (ENGINE, engine.same_as):
            return ()  # the hook cannot take calls away from it
        baseline = engine.same_as if plan.shared else plan.backend
        return tuple(
            name
            for name, backend in self.backends.by_name.items()
            if name != baseline
            and (name == plan.backend or not backend.may_abort)
            and not self.unable(name, problem, plan.layout, context)
        )

    def _follow(self, measurement: Measurement, default: str, problem: P, context: Context) -> Plan:
        layout, measured = measurement.layout, measurement.backends
        is_ours, mixed = layout in self.layouts(problem), len(measured) > 1
        prepares = bool(context.engine and context.engine.prepares)
        shared = bool(context.engine and context.engine.layout == layout) and (
            prepares
            or not is_ours
            or (measured != [ENGINE] and not self.owns_layout)
            or (ENGINE in measured and (mixed or layout != PLAIN))
        )
        if not shared and (prepares or not is_ours):
            raise UnfitError(f"this weight cannot be laid out as {layout!r:.40}")
        if not shared and layout != PLAIN and ENGINE in measured:
            raise UnfitError("the engine cannot read a weight that we have shuffled")
        if mixed and not (shared or self.owns_layout):
            raise UnfitError(f"the {self.name} cannot change backends with the batch size")
        if TUNING in context.failed:
            raise UnfitError(context.failed[TUNING])
        if context.shared not in (None, shared):
            raise UnfitError("the weight has been laid out for another plan")
        if context.prefer and measured != [context.prefer]:
            raise UnfitError(f"{context.prefer} is asked for by name")
        backends = backends_to_run(measurement, default, context.engine, shared=shared)
        for backend in dict.fromkeys(backends):
            if backend != ENGINE and (reason := self.unable(backend, problem, layout, context)):
                raise UnfitError(f"it needs {backend}: {reason}")

        steps = []
        for backend, step in zip(backends, measurement.steps, strict=True):
            kind = self.launch_types.get(backend) if backend == step.backend else None
            launch = read_launch(kind, step.launch) if kind and step.launch else None
            if launch and not self.fits(launch, step.tokens, problem):
                raise UnfitError(f"{launch} does not fit M={step.tokens}")
            steps.append(Step(step.tokens, backend, launch))
        primary = primary_backend(backends)
        passed_over = tuple(
            (name, self.unable(name, problem, layout, context) or _NOT_FASTER)
            for name in takewhile(primary.__ne__, self.order(problem))
        )
        every_size = extended(steps, lambda launch, tokens: self.fits(launch, tokens, problem))
        plan = Plan(primary, passed_over, layout, every_size, tuned=True, shared=shared)
        plan = replace(plan, notes=(_tuning_note(plan, measurement),))
        return self.complete(plan, problem, context, forced=True)

    def conclude(self, problem: P, plan: Plan, context: Context) -> tuple[Plan, Entry]:
        """Return the plan to serve with once `plan` has passed its check, and its report entry."""
        engine, notes = context.engine, plan.notes
        if engine and engine.same_as == plan.backend and not (context.prefer or plan.tuned):
            reason = f"the engine already runs it on {plan.backend}"
            entry = left_to_engine(self.name, str(problem), reason)
            plan = plan if plan.shared else Plan(ENGINE)
            return replace(plan, backend=ENGINE, passed_over=entry.passed_over, steps=()), entry
        if engine and engine.caveat and plan.backend != ENGINE:
            notes = (*notes, engine.caveat)
        if engine and ENGINE in plan.backends:
            note = self.engine_note.format(engine.name)
            notes = (*notes, note if plan.backend == ENGINE else f"{note} as the engine")
        layout = plan.layout if self.owns_layout or plan.layout != PLAIN else None
        return plan, Entry(self.name, str(problem), plan.backend, plan.passed_over, layout, notes)

    def order(self, problem: P) -> list[str]:
        """Return the backends that can read a layout which serving may give the weight."""
        layouts = set(self.layouts(problem))
        return [name for name, b in self.backends.by_name.items() if layouts & set(b.layouts)]

    def refusal(self, backend: str, problem: P, layout: str, host: Host) -> str | None:
        """Return why a backend's guard refuses the problem, or None."""
        return self.backends.refusal(backend, problem, layout, host)

    def unable(self, backend: str, problem: P, layout: str, context: Context) -> str | None:
        """Return why a backend cannot run: a failed self-check, a crash, or its guard."""
        found = context.failed.get(backend) or context.crashed.get(backend)
        return found or self.refusal(backend, problem, layout, context.host)

    def measurement(self, problem: P, tuning: Tuning, device: Device) -> Measurement | None:
        return tuning.find(self.name, self.tuning_key(problem), device)

    @abstractmethod
    def rule(self, backend: str, problem: P, context: Context) -> str | None:
        """Return why a backend is passed over when nothing was measured, or None to take it."""

    def engine_is_unsound(self, problem: P, context: Context) -> bool:
        """Whether the engine's kernel is known to be wrong here, so that it must not race."""
        return bool(context.engine and context.engine.is_wrong)

    def engine_can_run(self, problem: P, plan: Plan, context: Context) -> bool:
        """Whether the engine's kernel is sound, and can take a call under this plan."""
        engine = context.engine
        reads = plan.shared or bool(engine and engine.accepts_plain_weight and plan.layout == PLAIN)
        return reads and not self.engine_is_unsound(problem, context)

    def layouts(self, problem: P) -> tuple[str, ...]:
        """Return the layouts that serving may give the weight."""
        return (PLAIN,)

    def layout(self, backend: str, problem: P, context: Context) -> str:
        """Return the layout that a backend gets when nothing was measured."""
        return PLAIN

    def complete(self, plan: Plan, problem: P, context: Context, *, forced: bool) -> Plan:
        """Add what depends on the chosen backend. `forced` means named or measured."""
        return plan

    # Checking.

    @abstractmethod
    def trials(self, problem: P, plan: Plan, device: Device) -> list[Trial]:
        """Return launches that cover every kernel which the plan reaches within `max_tokens`."""

    @abstractmethod
    def self_check(self, problem: P, layout: str, where: torch.device) -> SelfCheck:
        """Build the operands and the reference's output. This imports torch."""

    def compact_check(self, problem: P, layout: str, where: torch.device) -> SelfCheck:
        """Build the self-check of a race's contenders, in as little memory as it can take."""
        return self.self_check(problem, layout, where)

    def compact_check_bytes(self, problem: P, tokens: int) -> int:
        """Return the most memory that `compact_check` takes, but for comparing the outputs."""
        return 0

    def layouts_to_check(self, backend: str, problem: P, context: Context) -> tuple[str, ...]:
        """Return the layouts in which `rocm-moe check` runs a backend."""
        return self.backends.by_name[backend].layouts[:1]

    # Tuning.

    @abstractmethod
    def tuning_key(self, problem: P) -> dict[str, Any]:
        """Return the fields that identify the problem in a tuning file.

        Stored keys are compared whole, so list the fields, and add a new one only where its value
        differs from what earlier releases implied.
        """

    def race_key(self, problem: P) -> dict[str, Any]:
        """Return the tuning key, and every other field of the problem that is not the default."""
        key = self.tuning_key(problem)
        return json.loads(json.dumps(dict(_unusual_fields(problem)) | key, default=str))

    @abstractmethod
    def spans(self, problem: P) -> list[range]:
        """Return the ranges of batch sizes that each get a winner of their own."""

    @abstractmethod
    def timed_case(self) -> type[TimedCase]:
        """Return the class that builds operands for timing. This imports torch."""

    def bytes_per_token(self, problem: P) -> int:
        """Return the most memory that a token takes in a race: inputs, outputs and workspace."""
        return 1

    def fits(self, launch: Any, tokens: int, problem: P) -> bool:
        """Whether launch settings are valid up to this batch size."""
        return False

    def rule_launches(self, problem: P, layout: str, tokens: int, device: Device) -> list[Any]:
        """Return the Triton launch that the rule gives, for each form of input."""
        return []

    def nearby_launches(self, launch: Any, tokens: int, problem: P, device: Device) -> list[Any]:
        """Return the launches that differ from this one by one setting, the likeliest first."""
        return []

    def vendor_launches(
        self, backend: str, problem: P, layout: str, tokens: int, context: Context
    ) -> list[Any]:
        """Return a vendor's ready-built kernels that `tune` times beside its default one."""
        return []

    def tuning_priority(self, problem: P) -> int:
        """Return a layer's weight in the order of tuning: the larger, the sooner."""
        return 0

    # Explaining.

    def as_json(self, problem: P) -> dict[str, Any]:
        return asdict(problem)  # type: ignore[call-overload]

    def title(self, problem: P) -> str:
        return f"{self.name} {problem}"

    def label(self, backend: str, problem: P) -> str:
        return f"{backend} for {self.title(problem)}"

    def table_rows(self, problem: P, device: Device, tables: AiterTables) -> dict[str, TableRows]:
        """Return the problem's rows in each family of aiter's tables, by the family's name."""
        return {}


_NOT_FASTER = "rocm-moe tune did not find it faster"
_UNTIMED = "max_tokens", "keep_plain", "grouped"  # they show in the ranges, layout or baseline


def _unusual_fields(problem: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for each in fields(problem):
        value = getattr(problem, each.name)
        if each.name in ("routing", "experts") and not isinstance(value, int):
            yield from _unusual_fields(value, f"{each.name}.")
        elif value != each.default and each.name not in _UNTIMED:
            yield prefix + each.name, value


def _tuning_note(plan: Plan, measurement: Measurement) -> str:
    runs, spans = plan.backend, plan.spans(measurement.steps[-1].tokens)
    if len(plan.backends) > 1:
        runs = ", ".join(
            f"{backend} at M={batch_sizes(m for m, step in spans if step.backend == backend)}"
            for backend in dict.fromkeys(step.backend for _, step in spans)
        )
    if plan.backends != set(measurement.backends):
        return f"from the tuning file: {runs}"
    return f"from the tuning file: {runs}, {measurement.speedup:.2f}x the default when timed"


def spans_up_to(*limits: int) -> list[range]:
    """Return the ranges 1..a, a+1..b and so on, for the distinct limits a < b < ..."""
    tops = sorted(set(limits))
    return [range(low + 1, top + 1) for low, top in zip([0, *tops], tops, strict=False)]


def doubling_spans(first: int, limit: int) -> list[range]:
    """Return 1..`first`, then a range up to each power of two, ending at `limit`."""
    return spans_up_to(*(min(first << power, limit) for power in range(limit.bit_length() + 1)))
