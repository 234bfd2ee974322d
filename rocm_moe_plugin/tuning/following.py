"""Whether a measurement still holds at start-up, and the steps of a plan that follows it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from typing import Any, TypeVar, get_type_hints

from ..selection import ANY_SIZE, ENGINE, EngineKernel, Step
from .measured import Measurement

L = TypeVar("L")
TUNING = "the tuning file"  # is listed with the failed backends once its choice fails a check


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
    engine_can_run = is_timed and engine and (shared or engine.accepts_plain_weight)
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
