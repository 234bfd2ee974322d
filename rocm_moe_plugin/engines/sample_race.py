"""Racing experts on a sample layer while a model loads, before their layout is fixed."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..experts.case import ExpertsCheck
from ..experts.operator import EXPERTS
from ..experts.problem import ExpertsProblem
from ..formats.spec import PLAIN
from ..measure import timer
from ..measure.race.entrant import Bind, Entrant, LoadedLayer
from ..measure.race.sample import OURS, TOO_LARGE, SampleRace, sample_race
from ..planning.selection import ENGINE, EngineKernel
from .discovery import attempt
from .planner import Gather, Planner
from .plans import PLANS

KEY = "experts-sample"  # of the plan that our side of a sample follows
_WHAT = "the race on a sample layer"
_RANKS_DIFFER = "the ranks differ in their switches, so they cannot race on a sample layer"
_LATE = "they were built after the model had loaded, too late for a race on a sample layer"


class Sides(NamedTuple):
    """The calls of two layers with the same values. Ours follows the plan of `KEY`."""

    ours: Bind
    engines: Bind


Build = Callable[[ExpertsProblem, ExpertsCheck], Sides]  # from a sample and its random weights


@contextmanager
def loading(planner: Planner, gather: Gather) -> Iterator[None]:
    """Let the ranks race together during a load, if all of them would come to each race.

    Every rank that `gather` reaches must enter this, also one whose experts are switched off.
    """

    def meet(_: Gather) -> Gather | str:
        settings = planner.settings
        own = settings.experts, settings.autotune, "experts" in planner.missing_hooks
        return gather if all(each == own for each in gather(own)) else _RANKS_DIFFER

    if not planner.is_guest:
        planner.loading_ranks = attempt(planner, _WHAT, meet)
    try:
        yield
    finally:
        planner.loading_ranks = _LATE


def after_race(
    planner: Planner,
    problem: ExpertsProblem,
    engine: EngineKernel,
    where: torch.device,
    build: Build,
    release: Callable[[], None] = lambda: None,
) -> EngineKernel:
    """Return the engine's kernel as its race leaves it: free to be replaced, or with a `keep`.

    A shape is raced once, and every rank gets the same verdict. `release` is as in `Planner.race`.
    """
    settings, ranks = planner.settings, planner.loading_ranks
    if settings.preferred("experts") or not (settings.autotune and timer.can_time(where)):
        return engine
    if (problem, engine) not in planner.sampled:
        run = functools.partial(_race, planner, problem, engine, where, build, release)
        verdict = ranks if isinstance(ranks, str) else attempt(planner, _WHAT, run, ranks)
        raced = replace(engine, keep=verdict) if isinstance(verdict, str) else verdict
        planner.sampled[problem, engine] = raced
        gc.collect()  # the engine is about to allocate its own
        torch.cuda.empty_cache()
    return planner.sampled[problem, engine]


def _race(
    planner: Planner,
    problem: ExpertsProblem,
    engine: EngineKernel,
    where: torch.device,
    build: Build,
    release: Callable[[], None],
    gather: Gather,
) -> EngineKernel | str:
    """Return the engine's kernel if ours have won on this rank, or else why it stays."""
    if reason := EXPERTS.refusal(OURS, problem, PLAIN, planner.host(where)):
        return reason
    if not (race := sample_race(problem, engine)):
        return TOO_LARGE
    entrant = Entrant(KEY, race, layers={KEY: _layer(race, where, build)})
    # Loaders set a default device, through a hook that would add to the host's time of each call.
    with torch._C.DisableTorchFunction():
        planner.race_now(entrant, where, gather, release)
    entrant.layers.clear()
    if reason := entrant.barred.get(OURS) or race.loss(entrant.results[0]):
        return reason
    if entrant.plan.backend == ENGINE:
        return f"{_WHAT} is not finished: {entrant.unfinished}"
    gc.collect()  # the self-check's memory comes next
    beaten = race.beaten(entrant.results[0])
    plan = planner.plan(EXPERTS, problem, beaten, where).plan  # no rank may fail that alone
    return dict(plan.passed_over)[OURS] if plan.backend == ENGINE else beaten


def _layer(race: SampleRace, where: torch.device, build: Build) -> LoadedLayer:
    """Return the sample's calls. It is built for the first, so a remembered loss costs nothing."""

    @functools.cache
    def sides() -> Sides:
        return build(race.problem, ExpertsCheck(race.problem, where, like_a_model=True))

    def by_plan(*batch: Any) -> Callable[[], Any]:
        ours, engines = (bind(*batch) for bind in sides())
        return lambda: engines() if PLANS[KEY].backend == ENGINE else ours()

    return LoadedLayer(
        lambda *batch: sides().ours(*batch), by_plan, stock=lambda *batch: sides().engines(*batch)
    )


def empty_twin(layer: Any) -> Any:
    """Return a module with a layer's class and attributes, but none of its tensors or children."""
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer) | vars(torch.nn.Module()))
    return twin


def load(
    parameter: torch.Tensor, values: torch.Tensor, projections: int = 1, *, shares: bool
) -> None:
    """Give a parameter [E, N, ...] these values on their device, as a checkpoint's loader would.

    With `shares` it takes their memory. Otherwise it gets a dense copy, in which each of the
    `projections` that are stacked in its rows is padded with zeros to the parameter's size.
    """
    if values.dtype == torch.uint8:
        values = values.view(parameter.dtype)
    if shares:
        parameter.data = values.to(parameter.dtype)
        return
    parameter.data = torch.zeros_like(parameter, device=values.device)
    stacked = values.unflatten(1, (projections, -1))
    parameter.data.unflatten(1, (projections, -1))[tuple(map(slice, stacked.shape))] = stacked
