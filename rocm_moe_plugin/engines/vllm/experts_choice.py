"""Deciding who runs a layer's routed experts, whatever their format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs
from vllm.platforms import current_platform

from ...experts.operator import EXPERTS
from ...experts.problem import ExpertsProblem
from ...forecast.policy import named_baseline
from ...formats.spec import BLOCK_FP8, WeightFormat
from ...planning.report import Entry, left_to_engine
from ...planning.selection import PRIVATE, EngineKernel
from ...runtime.device import Device
from ...runtime.libraries import missing
from ..discovery import attempt
from ..mx_sharing import Sharing
from ..planner import Planner
from . import formats, options, policy, sample_layer, weights
from .experts_kernel import experts_class
from .layer_facts import (
    compute_device,
    engine_refusal,
    experts_problem,
    layer_of,
    relayout_refusal,
)
from .loaded_experts import config_refusal, served_experts

SHAPE = "routed experts"  # in the report, for a layer that could not be read


def choose(
    planner: Planner,
    config: Any,
    spec: WeightFormat,
    stock: type | None,
    input_bits: int = 16,
    padded: tuple[int, int] | None = None,
    sharing: Sharing | None = None,
    method: Any = None,
) -> type | None:
    """Plan a layer. Return our class for its experts, or None if `stock`, vLLM's own, stays.

    `padded` has the hidden size and the width to which vLLM is going to round them. `method`
    is the layer's quantisation method, from which a sample is built if `stock` repacks its weights.
    """
    problem = experts_problem(config, spec)
    if padded:
        resized = replace(problem, hidden=padded[0], width=padded[1])
        problem = sharing.pose(problem, *padded) if sharing else resized
    if reason := policy.experts_refusal(problem) or construction_refusal(config, spec, stock):
        decline(config, reason, spec)
        return None
    where = compute_device(torch.device(config.device))
    engine = engine_kernel(stock, problem, planner.host(where).device, input_bits == 4, sharing)
    if stock and config.moe_backend != "auto":
        engine = replace(engine, keep=named_baseline("--moe-backend", config.moe_backend))
    if engine.is_aiter:  # it has vLLM send 16-bit tokens
        problem = replace(problem, quantized_input=False)
    if layer_of(config).apply_router_weight_on_input:  # each kernel wants that done its own way
        engine = replace(engine, weights=PRIVATE)
    if reason := policy.layout_refusal(problem, engine):
        decline(config, reason, spec)
        return None
    reorders_scales = spec.is_packed and not sharing
    if reason := relayout_refusal(get_current_vllm_config()):
        if engine.weights.layout is None or reorders_scales:
            decline(config, reason, spec)
            return None
        engine = replace(engine, weights=engine.weights._replace(kind="engine"))
    if engine.races_on_sample:
        engine = sample_layer.after_race(planner, layer_of(config), method, problem, engine, where)
    decision = planner.plan(EXPERTS, problem, engine, where)
    config.rocm_moe_entry, config.rocm_moe_decision = decision.entry, decision
    if not decision.race:
        return None
    if reorders_scales or not decision.plan.engine_layout:
        weights.mark_relaid(layer_of(config), as_loaded=not formats.ROWS[spec].repacks)
    return experts_class(
        stock if decision.plan.engine_layout else TritonExperts, problem, decision.key
    )


def decline(config: Any, reason: str, spec: WeightFormat = BLOCK_FP8) -> None:
    """Note for the report why a layer's experts are left to vLLM."""
    config.rocm_moe_entry = left_to_engine("experts", str(experts_problem(config, spec)), reason)


def construction_refusal(config: Any, spec: WeightFormat, stock: Any) -> str | None:
    """Return why experts that are being built must stay with `stock`, vLLM's class."""
    vllm_config = get_current_vllm_config()
    suits_ours = stock is TritonExperts and spec == BLOCK_FP8
    if reason := engine_refusal(vllm_config) or config_refusal(
        config, stock, any_all2all=suits_ours
    ):
        return reason
    elastic = vllm_config.parallel_config.enable_elastic_ep
    if elastic and spec.is_packed:
        return options.ELASTIC_FOUR_BIT
    if elastic and config.rocm_aiter_fmoe_enabled:
        return options.ELASTIC_AITER
    return None


def engine_kernel(
    stock: type | None,
    problem: ExpertsProblem,
    device: Device,
    four_bit_inputs: bool = False,
    sharing: Sharing | None = None,
) -> EngineKernel:
    """Describe vLLM's class of experts. It has none for MXFP4 on some GPUs."""
    name = stock.__name__ if stock else policy.NO_KERNEL
    dtype, block = formats.tuning_key(problem.format)
    tuned = (
        current_platform.is_rocm()
        and name in ("TritonExperts", "TritonWNA16Experts")
        and get_moe_configs(problem.experts, problem.width, dtype, block, block) is not None
    )
    is_aiter = name.startswith("Aiter") and not missing("aiter")
    return policy.experts_kernel(
        name,
        problem,
        device,
        is_aiter=is_aiter,
        is_tuned=tuned,
        four_bit_inputs=four_bit_inputs,
        sharing=sharing,
    )


def report_entry(routed: Any) -> Entry | None:
    """Return what was decided for a layer's loaded experts, or None if no hook saw them."""
    entry = getattr(routed.moe_config, "rocm_moe_entry", None)
    if entry and (experts := served_experts(routed)) and (reason := experts.refusal()):
        return left_to_engine("experts", entry.shape, reason)
    return entry


def guarded(planner: Planner, config: Any, decide: Callable[[], type | None]) -> type | None:
    """Return what `decide` does. If it raises, note that for the report, and return None."""
    ours = attempt(planner, "an MoE layer's experts", lambda _: decide())
    if isinstance(ours, str):
        config.rocm_moe_entry = left_to_engine("experts", SHAPE, ours)
        return None
    return ours
