"""Planning the layers that an adapter discovers in a loaded model.

An exception costs only the layer that raised it, and leaves no rank waiting.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from ..operators import OPERATORS
from ..planning.report import Entry, left_to_engine
from .patches import MissingSeamError
from .planner import Gather, Planner, StrictModeError, alone

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Fused(Protocol):
    """Our kernel for several of a model's layers. The model changes only once it has won."""

    def attach(self) -> Any: ...


Planned = tuple[Entry, Fused | None]


class Found(NamedTuple):
    """One layer, as an adapter's `discover` yields it."""

    operator: str
    name: str
    shape: str  # for the report, if it is refused with no problem posed
    # Poses the problem and the engine's kernel to the planner, and binds the layer for the race.
    # It returns a string to refuse, and None if the layer is not to be reported.
    plan: Callable[[Gather], Planned | Entry | str | None]
    undo: Callable[[str], Entry | None] = lambda reason: None  # after a refusal, on every rank


def finish(planner: Planner, start_up: Callable[[], None]) -> None:
    """Run all that follows a model's load. A guest's error costs the plugin, and not the start."""
    if not planner.is_guest:
        start_up()
    elif attempt(planner, "this model", lambda _: start_up()):
        planner.stand_down()


def plan_layers(planner: Planner, layers: Iterable[Found], gather: Gather) -> list[Fused]:
    """Plan and report each layer. Return the fused ones, to be attached after the race."""
    if planner.is_guest:  # which may fail to find them, on one rank or all, and has changed nothing
        listed = attempt(planner, "this model", lambda _: list(layers), gather)
        layers = () if isinstance(listed, str) else listed
    fused = []
    for operator, name, shape, plan, undo in layers:
        ranks = gather if OPERATORS[operator].ranks_must_agree or planner.is_guest else alone
        planned = attempt(planner, f"the {operator}", plan, ranks)
        if isinstance(planned, str):
            planner.withdraw(name)
            planned = undo(planned) or left_to_engine(operator, shape, planned)
        if planned:
            planner.report.layers[name], served = (
                (planned, None) if isinstance(planned, Entry) else planned
            )
            fused += [served] if served else []
    return fused


class _Done(NamedTuple):
    """A rank's last message about a layer. Any other rank's next gather receives it."""

    refusal: str | None


class _OtherRankStoppedError(Exception):
    """Another rank will gather no more for this layer. The message says why."""


def attempt(
    planner: Planner, what: str, plan: Callable[[Gather], T | str], gather: Gather = alone
) -> T | str:
    """Return the result of `plan`, or why this rank or another leaves the layer to the engine.

    `plan` returns a string to refuse, and may gather any number of times. However it ends, every
    rank has then gathered as often as the others. In strict mode an exception stops the server.
    """

    def in_step(own: Any) -> Sequence[Any]:
        heard = gather(own)
        if any(isinstance(each, _Done) for each in heard):
            raise _OtherRankStoppedError(_refusal(heard))
        return heard

    try:
        result = plan(in_step)
    except _OtherRankStoppedError as stopped:
        return str(stopped)
    except StrictModeError:
        raise
    except Exception as error:
        logger.debug("planning %s raised", what, exc_info=True)
        is_seam = isinstance(error, MissingSeamError)
        result = str(error) if is_seam else f"planning it raised {error!r:.300}"
        planner.warn_passed_over("the plugin", what, result)
    if isinstance(result, str):
        gather(_Done(result))
        return result
    heard = gather(_Done(None))
    return result if all(each == _Done(None) for each in heard) else _refusal(heard)


def _refusal(heard: Sequence[Any]) -> str:
    reasons = (each.refusal for each in heard if isinstance(each, _Done))
    return f"on another rank, {next(filter(None, reasons), 'it is planned differently')}"
