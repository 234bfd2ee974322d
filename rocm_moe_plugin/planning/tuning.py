"""What `rocm-moe tune` and the race have measured, and whether it still holds at start-up."""

from __future__ import annotations

import re
import statistics
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, TypeVar, get_type_hints

from ..runtime.device import Device
from .selection import ANY_SIZE, ENGINE, EngineKernel, Step

L = TypeVar("L")
TUNING = "the tuning file"  # is listed with the failed backends once its choice fails a check


@dataclass(frozen=True)
class TimedStep:
    """The winner for batches above the previous step's `tokens`, and up to this one's."""

    tokens: int
    backend: str
    launch: Mapping[str, Any] | None  # our Triton kernel's settings, or None for its own rule
    us: float
    default_us: float
    host_us: float | None = None  # to launch an eager call
    default_host_us: float | None = None


@dataclass(frozen=True)
class Measurement:
    operator: str
    problem: Mapping[str, Any]  # as the operator's `tuning_key` gives it
    device: Device
    layout: str
    steps: tuple[TimedStep, ...]
    default: str  # the backend that they were compared with
    engine_kernel: str | None = None  # the engine's own kernel, if one was timed
    complete: bool = True  # False if the time budget cut the search short
    versions: Mapping[str, str] = field(default_factory=dict)
    eager_steps: tuple[TimedStep, ...] = ()  # for eager calls. With none, `steps` is for all

    def in_mode(self, *, eager: bool) -> Measurement:
        """Return the winners of eager calls alone, or of captured ones."""
        return replace(self, steps=(eager and self.eager_steps) or self.steps, eager_steps=())

    def both_modes(self) -> Measurement:
        """Return one run of steps, captured and then eager, for questions on all their backends."""
        return replace(self, steps=(*self.steps, *self.eager_steps), eager_steps=())

    @property
    def backends(self) -> list[str]:
        return list(dict.fromkeys(step.backend for step in self.steps))

    @property
    def backend(self) -> str:
        return primary_backend(self.backends)

    @property
    def speedup(self) -> float:
        return statistics.geometric_mean(step.default_us / step.us for step in self.steps)

    def spans(self) -> list[tuple[range, TimedStep]]:
        """Return each step with its batch sizes."""
        starts = (0, *(step.tokens for step in self.steps))
        return [(range(a + 1, s.tokens + 1), s) for a, s in zip(starts, self.steps, strict=False)]

    def is_for(self, operator: str, problem: Mapping[str, Any], device: Device) -> bool:
        same_problem = (self.operator, self.problem) == (operator, problem)
        return same_problem and same_model(self.device, device)


@dataclass(frozen=True)
class Tuning:
    """The measurements in a tuning file, for any number of devices."""

    measurements: tuple[Measurement, ...] = ()
    digest: str = ""  # of the file's text

    def find(self, operator: str, problem: Mapping[str, Any], device: Device) -> Measurement | None:
        found = (m for m in reversed(self.measurements) if m.is_for(operator, problem, device))
        return next(found, None)

    def warnings(
        self, device: Device, versions: Mapping[str, str], operators: Collection[str]
    ) -> list[str]:
        """Return a message for entries that are ignored, or were timed with other libraries."""
        ours = [m for m in self.measurements if same_model(m.device, device)]
        others = [m.device for m in self.measurements if not same_model(m.device, device)]
        messages = [
            f"ignoring the entries measured on {other}: this is {device}"
            + (
                "; `rocm-moe merge-tuning --also-for` accepts them"
                if other.runs_like(device)
                else ""
            )
            for other in dict.fromkeys(others)
        ]
        messages += [
            f"ignoring the entries for {operator!r:.40}: this release tunes {', '.join(operators)}"
            for operator in dict.fromkeys(m.operator for m in ours if m.operator not in operators)
        ]
        changed = {
            f"{library} {was}, not {versions[library]}": None
            for measurement in ours
            for library, was in measurement.versions.items()
            if versions.get(library, was) != was
        }
        if changed:
            messages.append(f"measured with {'; '.join(changed)}. It is used, but tune again")
        return messages


def primary_backend(backends: Iterable[str]) -> str:
    """Return the backend to name for a mix: aiter if it has a step, the engine if it has all."""
    return min(backends, key=lambda name: (name == "engine", name != "aiter", name))


def same_model(a: Device, b: Device) -> bool:
    """Return whether two devices are one model of GPU.

    The name counts, since an MI325X is an MI300X with faster memory. But some images call every
    Instinct GPU "AMD Radeon Graphics", and that name matches any.
    """
    names = {_model(a), _model(b)} - {"graphics", ""}
    return a.runs_like(b) and len(names) <= 1


def _model(device: Device) -> str:
    return re.sub(r"\b(amd|instinct|radeon|ai|pro|nvidia|oam|vf)\b|\W", "", device.name.lower())


class UnfitError(ValueError):
    """A measurement does not hold for this start. The message says why."""


def backends_to_run(
    measurement: Measurement, default: str, engine: EngineKernel | None, *, shared: bool
) -> list[str]:
    """Return a backend for each measured step, or raise if it was timed against another default.

    Triton takes the steps that the engine won with a kernel that it cannot run here.
    """
    backends = [step.backend for step in measurement.steps]
    timed, name = measurement.engine_kernel, engine.name if engine else None
    is_timed = engine.is_called(timed) if engine else timed is None
    engine_can_run = is_timed and engine and (shared or engine.weights.takes_plain)
    if set(backends) == {ENGINE}:
        engine_can_run = is_timed
    if ENGINE in backends and not engine_can_run:
        if default != "triton" or set(backends) == {ENGINE}:
            raise UnfitError(f"its winner is {timed}, which this engine cannot run for this layer")
        backends = ["triton" if backend == ENGINE else backend for backend in backends]
    if default in ("aiter", ENGINE) and set(backends) != {default}:
        same_kernel = default == "aiter" or is_timed
        if measurement.default != default or not same_kernel:
            rival = name if default == ENGINE else "aiter's tuned kernels"
            raise UnfitError(f"it was not timed against {rival}; tune again")
    return backends


def extended(steps: list[Step], fits: Callable[[Any, int], bool]) -> tuple[Step, ...]:
    """Extend the last step to every larger batch, keeping its launch for as long as that fits."""
    last = steps[-1]
    if last.launch is None or fits(last.launch, ANY_SIZE):
        return (*steps[:-1], last._replace(tokens=ANY_SIZE))
    too_large = bisect_left(
        range(ANY_SIZE), True, last.tokens, key=lambda tokens: not fits(last.launch, tokens)
    )
    return (*steps[:-1], last._replace(tokens=too_large - 1), Step(ANY_SIZE, last.backend))


def read_launch(kind: type[L], given: object) -> L:
    """Build launch settings, a dataclass of plain values and dataclasses, from their JSON."""
    types, values = get_type_hints(kind), {}
    try:
        if not isinstance(given, Mapping):
            raise TypeError(f"{given!r:.40} is not an object")
        for name, value in given.items():
            if isinstance(wanted := types.get(name), type) and is_dataclass(wanted):
                value = read_launch(wanted, value)
            elif type(value) is float and value.is_integer():  # JSON does not tell 16 from 16.0
                value = int(value)
            if type(value) is not wanted:
                raise TypeError(f"{name!r:.40} cannot be {value!r:.40}")
            values[name] = value
        return kind(**values)
    except TypeError as error:
        raise UnfitError(f"this release cannot read its launch settings ({error})") from None
