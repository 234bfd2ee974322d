"""An operator in three parts: its rules, its checks, and what `tune` may vary. Needs no torch."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from ..aiter_tables.installed import AiterTables
from ..formats.spec import PLAIN
from ..runtime.device import Device
from .selection import Backends, EngineKernel, Host, Plan, Step
from .tuning import Measurement, Tuning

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
    engine_layout: bool | None = None  # as in `Plan`, once an earlier plan has settled it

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


class Checks(ABC, Generic[P]):
    """The operands and batch sizes on which an operator is checked and raced."""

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

    @abstractmethod
    def spans(self, problem: P) -> list[range]:
        """Return the ranges of batch sizes that each get a winner of their own."""

    @abstractmethod
    def timed_case(self) -> type[TimedCase]:
        """Return the class that builds operands for timing. This imports torch."""

    def bytes_per_token(self, problem: P) -> int:
        """Return the most that a token takes on one side of a race: inputs, outputs, workspace."""
        return 1

    def rule_launches(self, problem: P, layout: str, tokens: int, device: Device) -> list[Any]:
        """Return the Triton launch that the rule gives, for each form of input."""
        return []


class Search(Generic[P]):
    """The launch settings that `tune` may vary. By default there are none."""

    launch_types: ClassVar[Mapping[str, type]] = {}  # by backend

    def fits(self, launch: Any, tokens: int, problem: P) -> bool:
        """Return whether launch settings are valid up to this batch size."""
        return False

    def nearby_launches(self, launch: Any, tokens: int, problem: P, device: Device) -> list[Any]:
        """Return the launches that differ from this one by one setting, the likeliest first."""
        return []

    def vendor_launches(
        self, backend: str, problem: P, layout: str, tokens: int, context: Context
    ) -> list[Any]:
        """Return a vendor's ready-built kernels that `tune` times beside its default one."""
        return []


class Operator(ABC, Generic[P]):
    """A kind of layer that the plugin serves, and its part in `choose`. Each has one instance."""

    name: ClassVar[str]  # in reports, tuning files and ROCM_MOE_<NAME>
    backends: ClassVar[Backends[Any]]
    checks: ClassVar[Checks[Any]]
    search: ClassVar[Search[Any]] = Search()
    owns_layout: ClassVar[bool] = False  # it lays out its weight, and may mix backends on it
    ranks_must_agree: ClassVar[bool] = False
    races_last: ClassVar[bool] = False  # its baseline is the other operators' winners
    tuning_share: ClassVar[float] = 1.0  # of `tune`'s budget, for each problem
    engine_note: ClassVar[str] = "runs {}"
    input_forms: ClassVar[tuple[str, ...]] = ("16-bit",)  # each has a race of its own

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
        """Return whether the engine's kernel is sound, and can take a call under this plan."""
        engine = context.engine
        reads = plan.engine_layout or bool(
            engine and engine.weights.takes_plain and plan.layout == PLAIN
        )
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

    def layouts_to_check(self, backend: str, problem: P, context: Context) -> tuple[str, ...]:
        """Return the layouts in which `rocm-moe check` runs a backend."""
        return self.backends.by_name[backend].layouts[:1]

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

    def tuning_priority(self, problem: P) -> int:
        """Return a layer's weight in the order of tuning: the larger, the sooner."""
        return 0

    def as_json(self, problem: P) -> dict[str, Any]:
        return asdict(problem)  # type: ignore[call-overload]

    def title(self, problem: P) -> str:
        return f"{self.name} {problem}"

    def label(self, backend: str, problem: P) -> str:
        return f"{backend} for {self.title(problem)}"

    def table_rows(self, problem: P, device: Device, tables: AiterTables) -> dict[str, TableRows]:
        """Return the problem's rows in each family of aiter's tables, by the family's name."""
        return {}


_UNTIMED = "max_tokens", "keep_plain", "grouped"  # they show in the ranges, layout or baseline


def _unusual_fields(problem: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for each in fields(problem):
        value = getattr(problem, each.name)
        if each.name in ("routing", "experts") and not isinstance(value, int):
            yield from _unusual_fields(value, f"{each.name}.")
        elif value != each.default and each.name not in _UNTIMED:
            yield prefix + each.name, value


def spans_up_to(*limits: int) -> list[range]:
    """Return the ranges 1..a, a+1..b and so on, for the distinct limits a < b < ..."""
    tops = sorted(set(limits))
    return [range(low + 1, top + 1) for low, top in zip([0, *tops], tops, strict=False)]


def doubling_spans(first: int, limit: int) -> list[range]:
    """Return 1..`first`, then a range up to each power of two, ending at `limit`."""
    return spans_up_to(*(min(first << power, limit) for power in range(limit.bit_length() + 1)))
