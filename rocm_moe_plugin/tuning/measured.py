"""What `rocm-moe tune` measured, and when serving may follow it."""

from __future__ import annotations

import re
import statistics
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..device import Device


@dataclass(frozen=True)
class TimedStep:
    """The winner for batches above the previous step's `tokens`, and up to this one's."""

    tokens: int
    backend: str
    launch: Mapping[str, Any] | None  # our Triton kernel's settings, or None for its own rule
    us: float
    default_us: float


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
    """Whether two devices are one model of GPU.

    The name counts, since an MI325X is an MI300X with faster memory. But some images call every
    Instinct GPU "AMD Radeon Graphics", and that name matches any.
    """
    names = {_model(a), _model(b)} - {"graphics", ""}
    return a.runs_like(b) and len(names) <= 1


def _model(device: Device) -> str:
    return re.sub(r"\b(amd|instinct|radeon|ai|pro|nvidia|oam|vf)\b|\W", "", device.name.lower())
