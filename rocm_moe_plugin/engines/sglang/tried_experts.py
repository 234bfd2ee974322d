"""Serving loaded experts whose format and layout only a trial can tell.

That is all of them in an SGLang that we do not know, and many before 1.0.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import (
    StandardDispatcher,
    StandardDispatchOutput,
)

from ...experts.operator import EXPERTS
from ...experts.problem import ExpertsProblem
from ...forecast.releases import as_guest
from ...formats.spec import WeightFormat
from ...formats.weight import Weight
from ...measure.race.agreement import Run
from ...planning.report import Entry
from ...planning.selection import ANY_SIZE, REFERENCE, Ownership, Step
from ...runtime import device
from ...runtime.tensors import dtype_name
from ..planner import Planner
from ..trial import by_trial, experts_readings, unknown_argument
from . import expert_formats, policy
from .expert_formats import GEMMS
from .experts_op import ServedExperts, dispatched, is_lost, out_of_place, runner_of, served_experts
from .formats import NotServedError
from .hooks import Wrappers
from .model_load import ModelLoad
from .server_facts import compute_device, max_tokens, option

# Our kernels quantise for themselves, so they may ignore an input that is quantised beforehand.
_DISPATCHED = "hidden_states", "hidden_states_scale", "topk_output", "hidden_states_pre_quant"


def wrappers(planner: Planner) -> Wrappers:
    """Return no wrapper, since only loaded layers are changed."""
    return {}


def plan_experts(
    load: ModelLoad, layer: Any, name: str, is_tuned: Callable[..., bool] = lambda *_: False
) -> Entry | str:
    """Find experts' format by trial, take their calls, and offer them to the race."""
    planner, where, method = load.planner, compute_device(load.runner), layer.quant_method
    if reason := _refusal(load, layer):
        return reason
    try:
        problem = _problem(load, layer, where)
    except NotServedError as refusal:
        return str(refusal)
    runner, stock = runner_of(layer), method.apply

    def view(spec: WeightFormat, layout: str) -> list[Weight]:
        return [expert_formats.weight(layer, gemm, spec, layout) for gemm in GEMMS]

    def reference(read: ExpertsProblem, matrices: Sequence[Weight]) -> Run:
        ours = ServedExperts(layer, "", read, runner, where)

        def run(x: torch.Tensor, *routed: torch.Tensor) -> torch.Tensor:
            picks = dispatched(layer, x, *routed).topk_output
            return ours.compute(Step(ANY_SIZE, REFERENCE), matrices, x, *picks[:2])

        return run

    readings = experts_readings(
        lambda spec: replace(problem, format=spec),
        view,
        reference,
        four_bit_inputs=expert_formats.asks_for_four_bit_inputs(layer),
    )
    found = by_trial(
        EXPERTS,
        readings,
        lambda *call: out_of_place(stock, layer, dispatched(layer, *call)),
        (method, expert_formats.method_of(layer), layer),
        where,
    )
    if isinstance(found, str):
        return found
    engine = policy.experts_kernel(found.problem, runner, tuned=is_tuned(found.problem, where))
    engine = replace(engine, is_aiter=runner == "aiter", weights=Ownership("engine", found.layout))
    engine = as_guest(engine, found.layout) if planner.is_guest else engine
    decision = planner.plan(EXPERTS, found.problem, engine, where)
    if decision.race or planner.settings.preferred("block"):
        method.apply = served = ServedExperts(layer, decision.key, found.problem, runner, where)
        served.offer_bypass(method)
        planner.enter(decision, name, served.bind, stock=served.bind_stock)
    return decision.entry


def give_back(layer: Any) -> None:
    """Leave no code of ours in a layer's path."""
    if served_experts(layer):
        del layer.quant_method.apply


def give_back_losers(layers: Iterable[Any]) -> None:
    """Give back each layer that the race has left with no batch."""
    for layer in filter(is_lost, layers):
        give_back(layer)


def _refusal(load: ModelLoad, layer: Any) -> str | None:
    if type(layer.dispatcher) is not StandardDispatcher:
        return policy.ALL_TO_ALL
    for field in StandardDispatchOutput._fields:
        if field not in _DISPATCHED:
            return f"their dispatcher passes {field}, which the plugin does not know"
    unknown = unknown_argument(layer.quant_method.apply, ("layer", "dispatch_output"))
    return unknown or policy.offload_refusal(functools.partial(option, load.runner))


def _problem(load: ModelLoad, layer: Any, where: torch.device) -> ExpertsProblem:
    """Return what a layer computes, but for its format, or raise `NotServedError`."""
    config, experts = layer.moe_runner_config, layer.num_local_experts
    return ExpertsProblem(
        experts=experts,
        hidden=config.hidden_size,
        width=config.intermediate_size_per_partition,
        top_k=config.top_k,
        fp8=device.describe(where).fp8,
        dtype=dtype_name(load.runner.model_config.dtype),
        max_tokens=max_tokens(load.runner),
        global_experts=config.num_experts if config.num_experts > experts else None,
        activation=expert_formats.activation_of(config),
        has_bias=bool(expert_formats.biases(layer)),
    )
