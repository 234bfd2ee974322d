"""Serving the loaded experts of a vLLM that we do not know."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...experts.dispatch import run_experts
from ...experts.operator import EXPERTS
from ...experts.problem import ExpertsProblem
from ...forecast.releases import as_guest
from ...formats.spec import WeightFormat
from ...formats.weight import Weight
from ...measure.race.agreement import Run
from ...planning.report import Entry
from ...planning.selection import REFERENCE, EngineKernel
from ..patches import Patch
from ..planner import Planner
from ..trial import by_trial, experts_readings, unknown_argument
from . import compat, policy
from .experts_kernel import experts_class, experts_weights, local_ids
from .layer_facts import experts_problem, is_resident, remember_layer, values_name, values_of
from .loaded_experts import bind, config_refusal, enter, served_experts, unwrap, with_shared_picks
from .protocols import VllmConfig

_ARGUMENTS = (
    *("output", "hidden_states", "w1", "w2", "topk_weights", "topk_ids", "activation"),
    *("global_num_experts", "expert_map", "a1q_scale", "a2_scale", "workspace13", "workspace2"),
    *("expert_tokens_meta", "apply_router_weight_on_input"),
)


def patches(planner: Planner) -> list[Patch]:
    """Return no patch, since only loaded layers are changed."""
    return []


def plan(planner: Planner, name: str, routed: Any, vllm_config: VllmConfig) -> Entry | str:
    """Find experts' format by trial, take their innermost call, and offer them to the race."""
    remember_layer(config := routed.moe_config, routed)
    if routed.quant_method.is_monolithic:
        return policy.MONOLITHIC
    holder = routed.quant_method.moe_kernel.impl
    if reason := _refusal(routed, stock := holder.fused_experts, vllm_config):
        return reason
    values = [values_of(routed, gemm).data for gemm in ("w13", "w2")]

    def problem_in(spec: WeightFormat) -> ExpertsProblem:
        problem = experts_problem(config, spec)
        is_sent_so = problem.quantized_input and not stock.expects_unquantized_inputs
        return replace(problem, quantized_input=is_sent_so)

    readings = experts_readings(
        problem_in,
        lambda spec, layout: experts_weights(stock, spec, values, layout),
        functools.partial(_reference, routed, stock.quant_config),
        four_bit_inputs=stock.quant_config.quant_dtype == "mxfp4",
    )
    where, kind = values[0].device, type(stock).__name__
    found = by_trial(EXPERTS, readings, lambda *x: bind(routed, stock, *x)(), [stock], where)
    if isinstance(found, str):
        return found
    own = EngineKernel(kind, kind.startswith("Aiter"), other_names=compat.other_names(kind))
    decision = planner.plan(EXPERTS, found.problem, as_guest(own, found.layout), where)
    if decision.race:
        ours: Any = object.__new__(experts_class(stock.__class__, found.problem, decision.key))
        vars(ours).update(vars(stock))
        if reason := ours.refusal():
            return reason
        holder.fused_experts, config.rocm_moe_decision = ours, decision
        enter(planner, name, routed)
    return decision.entry


def give_back(routed: Any) -> None:
    """Leave no code of ours in a layer's path."""
    if served_experts(routed):
        unwrap(routed)


def _refusal(routed: Any, stock: Any, vllm_config: VllmConfig) -> str | None:
    if reason := unknown_argument(stock.apply, _ARGUMENTS):
        return reason
    if "apply" in vars(stock) or compat.read(stock, "post_gemm2_hook") is not None:
        return "the model has hooked their kernel"
    if routed.apply_router_weight_on_input:
        return "the routing weights are applied to their input"
    if vllm_config.parallel_config.enable_elastic_ep:
        return "elastic expert parallelism rebuilds them"
    if not is_resident(getattr(routed, values_name(routed, "w13"))):
        return policy.OFFLOADED
    return config_refusal(routed.moe_config, type(stock))


def _reference(routed: Any, config: Any, problem: ExpertsProblem, weights: Sequence[Weight]) -> Run:
    def run(x: torch.Tensor, scores: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        picks = scores, with_shared_picks(routed, ids)
        expert_map = local_ids(routed.moe_config, routed.expert_map)
        options = {"w13_bias": config.w1_bias, "w2_bias": config.w2_bias}
        options["activation"] = problem.activation
        return run_experts(
            REFERENCE, x, None, weights[0], weights[1], *picks, expert_map, **options
        )

    return run
