"""Backends, plans, and choosing the first backend whose guard holds. Needs no torch."""

from __future__ import annotations

import functools
import logging
import sys
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType
from typing import Any, Final, Generic, Literal, NamedTuple, TypeVar

from ..formats.spec import PLAIN
from ..runtime import libraries
from ..runtime.device import AITER_ARCHS, Device

logger = logging.getLogger(__name__)

P = TypeVar("P")  # a problem: everything about a layer but its tensors
Refusal = Callable[[str], "str | None"]  # from a backend's name, why it is passed over

ENGINE: Final = "engine"  # as a backend: the kernel that the engine runs without the plugin
REFERENCE: Final = "torch"
LIBRARIES = ("aiter", "primus_turbo", "triton", "sgl_kernel", REFERENCE)
ANY_SIZE = sys.maxsize


class BackendUnavailableError(ValueError):
    """A backend that was asked for by name cannot serve the call."""


@dataclass(frozen=True)
class Host:
    """A GPU and its libraries. Pass `missing` to describe a machine other than this one."""

    device: Device
    missing: Callable[[str], str | None] = libraries.missing
    interpreter: bool = False
    aiter_off: str | None = None  # the switch that forbids aiter, if one does

    @classmethod
    def local(cls, device: Device, aiter_off: str | None = None) -> Host:
        return cls(device, libraries.missing, libraries.triton_interprets(), aiter_off)

    @classmethod
    def assumed(cls, device: Device, aiter_off: str | None = None) -> Host:
        """Describe a serving image that has every library, without importing any."""
        return cls(device, lambda name: None, not device.is_gpu, aiter_off)

    def without_aiter(self, switch: str | None) -> Host:
        """Return this host with aiter forbidden by one more switch, if there is one."""
        return replace(self, aiter_off=self.aiter_off or switch)

    def aiter_refusal(self, function: str = "dtypes") -> str | None:
        """Return why aiter, or one function of it, cannot be used. Other GPUs never import it."""
        if self.device.arch not in AITER_ARCHS:
            return f"needs {' or '.join(AITER_ARCHS)}, not {self.device.arch}"
        return self.aiter_off or self.missing(f"aiter.{function}")

    def triton_refusal(self) -> str | None:
        if not (self.device.is_gpu or self.interpreter):
            return f"takes {self.device.arch} tensors only under TRITON_INTERPRET=1"
        return self.missing("triton")

    def sgl_kernel_refusal(self, op: str) -> str | None:
        if not self.device.is_gpu:
            return f"needs a GPU, not {self.device.arch}"
        return self.missing(f"sgl_kernel.{op}")


class Ownership(NamedTuple):
    """Who lays out a layer's weight, and so whose kernels can read it.

    "private"   Only the engine's kernel reads its layout. We take the whole layer, or leave it.
    "fallback"  The same, but its kernel can also stand in on a plain weight that we have prepared.
    "shared"    It prepares `layout`, which ours read too. We may instead lay out the weight.
    "either"    The same, and its kernel takes a plain weight whoever has prepared it.
    "engine"    The engine always chooses the layout.
    """

    kind: Literal["private", "fallback", "shared", "either", "engine"]
    layout: str | None = None  # as the engine leaves it, if a call can then go to either side

    @property
    def takes_plain(self) -> bool:
        """Whether the engine's kernel can take a call on a plain weight that we have prepared."""
        return self.kind in ("fallback", "either")


PRIVATE, FALLBACK, EITHER = Ownership("private"), Ownership("fallback"), Ownership("either", PLAIN)


@dataclass(frozen=True)
class EngineKernel:
    """The kernel that the engine would run without the plugin."""

    name: str
    is_aiter: bool = False
    is_tuned: bool = False  # it has a launch configuration for this AMD GPU and shape
    weights: Ownership = PRIVATE
    is_aiter_triton: bool = False  # the guards on aiter's compiled kernels do not concern it
    is_wrong: bool = False  # it is known to be, so it is neither raced nor compared with
    vendor: str | None = None  # the backend whose router it calls, with fewer guards than ours
    keep: str | None = None  # why only a named backend or a measurement may replace it
    same_as: str | None = None  # the backend that calls this very kernel
    caveat: str | None = None  # a note for the report, if one of our backends replaces it
    other_names: tuple[str, ...] = ()  # in other releases of the engine, and so in tuning files
    races_on_sample: bool = False  # it repacks its weights, and ours may win them on a sample layer

    def is_called(self, name: str | None) -> bool:
        return name == self.name or name in self.other_names


class Step(NamedTuple):
    """What runs for batches above the previous step's `tokens`, and up to this one's."""

    tokens: int
    backend: str
    launch: Any = None  # measured launch settings; None leaves them to the backend's rule
    kernel: Hashable = None  # the vendor's kernel, where its tables name one


@dataclass(frozen=True)
class Plan:
    """The backend that serves a problem, and the reason that each better one was passed over."""

    backend: str
    passed_over: tuple[tuple[str, str], ...] = ()
    layout: str = PLAIN
    steps: tuple[Step, ...] = ()  # the last takes ANY_SIZE. By default, one step on `backend`
    notes: tuple[str, ...] = ()
    tuned: bool = False  # it follows a tuning file
    engine_layout: bool = False  # the engine prepares the weight, and its kernel can take any step
    contenders: tuple[str, ...] = ()  # the backends that race at start-up
    fp8_steps: tuple[Step, ...] = ()  # for input that is FP8 already, if that was raced apart
    eager: Plan | None = None  # for calls that no graph captures, if their steps differ

    def __post_init__(self) -> None:
        if not self.steps:
            object.__setattr__(self, "steps", (Step(ANY_SIZE, self.backend),))

    def at(self, tokens: int, quantized: bool = False) -> Step:
        """Return the step that serves a batch of this size."""
        steps = (quantized and self.fp8_steps) or self.steps
        return steps[bisect_left(steps, (tokens,))]

    def both_at(self, tokens: int, quantized: bool) -> tuple[Step, Step]:
        """Return a batch's steps in a captured call and in an eager one: one object, if alike."""
        captured, eager = self.at(tokens, quantized), (self.eager or self).at(tokens, quantized)
        return captured, captured if captured[1:] == eager[1:] else eager

    @functools.cached_property
    def memos(self) -> tuple[dict[int, tuple[Step, Step]], ...]:
        """By batch size, what `both_at` has returned for 16-bit input, and for FP8 input."""
        return {}, {}

    @functools.cached_property
    def backends(self) -> frozenset[str]:
        """Those that serve any call, captured or eager."""
        own = frozenset(step.backend for step in (*self.steps, *self.fp8_steps))
        return own | self.eager.backends if self.eager else own

    def in_mode(self, *, eager: bool) -> Plan:
        """Return the plan that gives every call the steps of eager calls, or of captured ones."""
        if not self.eager:
            return self
        own = self.eager if eager else self
        return replace(self, steps=own.steps, fp8_steps=own.fp8_steps, eager=None)

    def modes(self) -> list[Plan]:
        """Return the plan for captured calls, and the one for eager calls if it differs."""
        return [self.in_mode(eager=False), self.in_mode(eager=True)] if self.eager else [self]

    def with_eager(self, eager: Plan) -> Plan:
        """Return this plan with another's steps for eager calls."""
        is_same = (eager.steps, eager.fp8_steps) == (self.steps, self.fp8_steps)
        return self if is_same else replace(self, eager=eager)

    def giving_up(self, sizes: range) -> Plan:
        """Return this plan with the engine for some batch sizes. Its eager steps stay."""
        if not sizes:
            return self

        def cut(steps: tuple[Step, ...]) -> tuple[Step, ...]:
            last = bisect_left(steps, (below := sizes.start - 1,))
            before = (*steps[:last], steps[last]._replace(tokens=below)) if below else ()
            return *before, Step(sizes[-1], ENGINE), *steps[bisect_left(steps, (sizes.stop,)) :]

        return replace(
            self, steps=cut(self.steps), fp8_steps=self.fp8_steps and cut(self.fp8_steps)
        )

    def spans(self, limit: int, quantized: bool = False) -> list[tuple[range, Step]]:
        """Return each step that serves a batch of up to `limit` tokens, with its batch sizes."""
        steps = (quantized and self.fp8_steps) or self.steps
        starts = (0, *(step.tokens for step in steps))
        return [
            (range(start + 1, min(step.tokens, limit) + 1), step)
            for start, step in zip(starts, steps, strict=False)
            if start < limit
        ]

    def __str__(self) -> str:
        return "; ".join([self.backend, *(f"not {name}: {why}" for name, why in self.passed_over)])


@dataclass(frozen=True)
class Backend(Generic[P]):
    """One implementation of an operator, in `<name>_backend.py` of the operator's package.

    `guard` returns why it cannot run a problem on a weight in a layout, or None if it can. It is
    called before that module is imported. Leave it out to use the module's own `guard`; the
    module must then import without torch.
    """

    name: str
    guard: Callable[[P, str, Host], str | None] | None = None
    layouts: tuple[str, ...] = (PLAIN,)  # of the weights that it reads
    # If its kernels may abort the process or take minutes to build, it races only in `tune`.
    may_abort: bool = False


class Backends(Generic[P]):
    """An operator's backends, in order of preference. The torch reference is always the last."""

    def __init__(self, package: str, function: str, listed: Sequence[Backend[P]]) -> None:
        self.package, self.function = package, function
        self.by_name = {backend.name: backend for backend in listed}

    def check_name(self, backend: object) -> None:
        """Raise unless `backend` is a valid value for the API's argument of that name."""
        if backend is not None and backend not in (names := (*self.by_name, *LIBRARIES)):
            valid = ", ".join(dict.fromkeys((*LIBRARIES, *names)))
            raise ValueError(f"backend must be None or one of {valid}; got {backend!r}")

    def refusal(self, name: str, problem: P, layout: str, host: Host) -> str | None:
        """Return why a backend cannot run the problem on a weight in `layout`, or None."""
        if name == REFERENCE:
            return None
        if (backend := self.by_name.get(name)) is None:
            return f"has no {self.function}"
        guard = backend.guard or backend_module(self.package, name).guard
        if (reason := guard(problem, layout, host)) or layout in backend.layouts:
            return reason
        return "reads shuffled weights only" if layout == PLAIN else "reads plain weights only"

    def choose_for_call(
        self, problem: P, layout: str, gpu: Device, named: str | None, veto: Refusal | None = None
    ) -> Plan:
        """Choose for a call of the API, and log why. A `named` backend is used, or this raises.

        `veto` passes over a backend that could run, but should not unless it is named.
        """
        host = Host.local(gpu)

        def passed_over(name: str) -> str | None:
            return self.refusal(name, problem, layout, host) or (veto(name) if veto else None)

        if named is None:
            plan = first_usable(self.by_name if gpu.is_gpu else (), passed_over, REFERENCE)
        elif reason := self.refusal(named, problem, layout, host):
            raise BackendUnavailableError(
                f"backend={named!r} cannot serve {problem}: {reason}. Pass backend=None to choose."
            )
        else:
            plan = Plan(named)
        weight = "" if layout == PLAIN else f"{layout} "
        logger.info("%s, %s%s on %s: %s", self.function, weight, problem, gpu, plan)
        return Plan(plan.backend, plan.passed_over, layout)


def first_usable(order: Iterable[str], refusal: Refusal, last_resort: str) -> Plan:
    """Return a plan on the first backend in `order` for which `refusal` gives no reason."""
    passed_over: list[tuple[str, str]] = []
    for backend in order:
        if (reason := refusal(backend)) is None:
            return Plan(backend, tuple(passed_over))
        passed_over.append((backend, reason))
    return Plan(last_resort, tuple(passed_over))


@functools.cache
def backend_module(operator_package: str, backend: str) -> ModuleType:
    """Import an operator's `<backend>_backend.py`, and so its library. Ask its guard first."""
    return import_module(f".{backend}_backend", operator_package)
