"""Finding out what a loaded layer computes, where we have not read the engine's code.

Each function that returns text returns the reason for which the layer stays with the engine.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..experts.problem import ExpertsProblem, format_refusal
from ..forecast.releases import NO_READING
from ..formats.block_fp8 import BlockScaleWeight
from ..formats.spec import BLOCK_FP8, FORMATS, GATE_UP_PANELS, PLAIN, WeightFormat
from ..formats.weight import Weight
from ..gemm.linear.dispatch import run_linear
from ..gemm.linear.problem import LinearProblem
from ..measure.race.agreement import Agreement, NoVerdictError, Run
from ..planning.operator import Operator
from ..planning.selection import REFERENCE
from ..runtime.tensors import dtype_name
from .mx_sharing import INTERLEAVED, Sharing
from .mxfp4_scales import SCALES


class Reading(NamedTuple):
    """One way to read a layer's tensors."""

    problem: Any
    layout: str
    reference: Run  # our reference, on the tensors as read that way


def by_trial(
    operator: Operator[Any],
    readings: Iterable[Reading],
    engine: Run,
    owners: Sequence[object],
    where: torch.device,
) -> Reading | str:
    """Return the only reading under which our reference gives the `engine` call's result.

    That call must leave its `owners` as they are, since ours would not do the same to them.
    """
    case, agreeing = operator.checks.timed_case(), []
    for reading in readings:
        rng = torch.Generator(where).manual_seed(0)
        probe = case.probe(reading.problem, 0, rng, None)
        try:
            with torch.no_grad():
                agreement = Agreement(case, reading.problem, probe, reading.reference, engine)
        except NoVerdictError as reason:
            return f"it cannot be compared with the engine: {reason}"
        agreeing += [] if agreement.misread else [reading]
    if len(agreeing) != 1:
        return "several layouts give the engine's result" if agreeing else NO_READING
    row = [part if part is None else part[:1] for part in probe]
    return side_effect(lambda: engine(*row), owners) or agreeing[0]


def linear_readings(
    problem: LinearProblem, weight: torch.Tensor, scale: torch.Tensor, bias: Any = None
) -> Iterator[Reading]:
    """Yield each layout in which these could be the tensors of a block-FP8 linear."""
    dtype = getattr(torch, problem.out_dtype)
    for layout in BLOCK_FP8.layouts:
        read = BlockScaleWeight(weight.data, scale.data, layout)

        def reference(x: torch.Tensor, x_scale: Any, read: Any = read) -> torch.Tensor:
            return run_linear(REFERENCE, x, x_scale, read, bias, dtype, None)

        if _is_sound(read) and read.shape == (problem.n, problem.k):
            yield Reading(problem, layout, reference)


def experts_readings(
    problem_in: Callable[[WeightFormat], ExpertsProblem],
    view: Callable[[WeightFormat, str], Sequence[Weight]],
    reference: Callable[[ExpertsProblem, Sequence[Weight]], Run],
    *,
    four_bit_inputs: bool,
) -> Iterator[Reading]:
    """Yield each format and layout in which `view` finds a w13 and a w2 that fit the layer.

    `four_bit_inputs` says that the engine is set up to round activations to FP4.
    """
    for spec in FORMATS.values():
        for layout in spec.layouts:
            weights = []
            with suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError):
                weights = list(view(spec, layout))
            if not (weights and all(_is_sound(w) and len(w.shape) == 3 for w in weights)):
                continue
            experts, hidden, width = weights[1].shape
            problem = replace(problem_in(spec), experts=experts, width=width)
            if GATE_UP_PANELS in spec.layouts and hidden >= problem.hidden:
                bits = 4 if four_bit_inputs else 16 if layout == PLAIN else INTERLEAVED.input_bits
                problem = Sharing(layout, bits).pose(problem, hidden, width)
            if spec.quantizes_inputs:
                problem = replace(problem, fp8=dtype_name(weights[0].data.dtype))
            fits = [w.shape for w in weights] == [(experts, *shape) for shape in problem.shapes]
            if fits and not format_refusal(problem, layout):
                SCALES.inspect(weights[0], "w13", may_change=True)  # we hook no reload
                yield Reading(problem, layout, reference(problem, view(spec, layout)))


def _is_sound(weight: Weight) -> bool:
    try:
        weight.check("weight")
    except (TypeError, ValueError):
        return False
    return True


def unknown_argument(function: Callable[..., Any], known: Collection[str]) -> str | None:
    """Return the parameter of one of an engine's functions that our stand-in would ignore."""
    for name in inspect.signature(function).parameters:
        if name not in ("self", *known):
            return f"{function.__qualname__} takes {name}, which the plugin does not know"
    return None


def side_effect(call: Callable[[], object], owners: Sequence[object]) -> str | None:
    """Return the attribute of some objects that a call changes each time, if there is one."""
    with torch.no_grad():
        call()  # the first may fill caches
        before = dict(_state(owners))
        call()
    for (owner, name), (value, changes) in _state(owners):
        earlier = before.get((owner, name))
        if not earlier or earlier[0] is not value or earlier[1] != changes:
            return f"the engine's call changes {name}, and ours would not"
    return None


def _state(owners: Sequence[object]) -> Iterator[tuple[tuple[int, str], tuple[object, int]]]:
    """Yield each attribute's value, and a number that grows when that is changed in place."""
    for owner in owners:
        for name, value in (vars(owner) | vars(owner).get("_buffers", {})).items():
            if isinstance(value, torch.Tensor):
                changes = 0 if value.is_inference() else value._version
            else:
                changes = len(value) if isinstance(value, list | dict | set) else 0
            yield (id(owner), f"{type(owner).__name__}.{name}"), (value, changes)
