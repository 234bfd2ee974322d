"""Deciding who runs a layer's routed experts, whatever their format."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEKernel,
)
from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular
from vllm.platforms import current_platform

from ...experts.operator import EXPERTS
from ...experts.problem import ExpertsProblem
from ...forecast.policy import named_baseline
from ...formats.spec import BLOCK_FP8, WeightFormat
from ...planning.report import Entry, left_to_engine
from ...planning.selection import ENGINE, PRIVATE, EngineKernel
from ...runtime.device import Device
from ...runtime.libraries import missing
from ..discovery import attempt
from ..mx_sharing import Sharing
from ..patches import set_on
from ..planner import Planner
from ..plans import PLANS
from . import flydsl, formats, policy, weights
from .experts_kernel import ServedExperts, experts_class
from .layer_facts import (
    activation_of,
    compute_device,
    engine_refusal,
    experts_problem,
    fused_shared_experts,
    is_resident,
    layer_of,
    relayout_refusal,
    values_name,
    values_of,
)

SHAPE = "routed experts"  # in the report, for a layer that could not be read


def choose(
    planner: Planner,
    config: Any,
    spec: WeightFormat,
    stock: type | None,
    input_bits: int = 16,
    padded: tuple[int, int] | None = None,
    sharing: Sharing | None = None,
) -> type | None:
    """Plan a layer. Return our class for its experts, or None if `stock`, vLLM's own, stays.

    `padded` has the hidden size and the width to which vLLM is going to round them.
    """
    problem = experts_problem(config, spec)
    if padded:
        resized = replace(problem, hidden=padded[0], width=padded[1])
        problem = sharing.pose(problem, *padded) if sharing else resized
    if reason := policy.experts_refusal(problem) or config_refusal(config, spec, stock):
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
    decision = planner.plan(EXPERTS, problem, engine, where)
    config.rocm_moe_entry, config.rocm_moe_decision = decision.entry, decision
    if not decision.race:
        return None
    if reorders_scales or not decision.plan.engine_layout:
        weights.mark_relaid(layer_of(config), as_loaded=not formats.ROWS[spec].repacks)
    return experts_class(
        stock if decision.plan.engine_layout else TritonExperts, problem, decision.key
    )


def enter(planner: Planner, name: str, routed: Any) -> None:
    """Offer a layer's loaded experts to the start-up race."""
    if isinstance(routed.quant_method, flydsl.RacedMethod):
        routed.quant_method.enter(planner, name, routed)
    experts, config = served_experts(routed), routed.moe_config
    if experts is None or experts.refusal():
        return
    w13, w2 = (values_of(routed, part) for part in ("w13", "w2"))
    options = {"activation": routed.activation, "apply_router_weight_on_input": False}
    options |= {"global_num_experts": routed.global_num_experts, "expert_map": routed.expert_map}

    def bind(
        own: Any, x: torch.Tensor, scores: torch.Tensor, ids: torch.Tensor
    ) -> Callable[[], Any]:
        if shared := fused_shared_experts(config):  # every token picks them, in the last columns
            ids = ids.sort().values
            ids[:, -shared:] = torch.arange(len(w13) - shared, len(w13), device=ids.device)
        local = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), own)  # so no collective
        return functools.partial(local.apply, x, w13, w2, scores, ids, **options)

    def unwrap_if_lost() -> None:
        if PLANS[experts.plan].engine_layout and PLANS[experts.plan].backends == {ENGINE}:
            set_on(
                routed.quant_method.moe_kernel.impl, "fused_experts", experts.unwrapped()
            ).apply()

    if is_resident(getattr(routed, values_name(routed, "w13"))):
        ours, stock = (functools.partial(bind, each) for each in (experts, experts.unwrapped()))
        planner.enter(config.rocm_moe_decision, name, ours, stock=stock, settled=unwrap_if_lost)


def decline(config: Any, reason: str, spec: WeightFormat = BLOCK_FP8) -> None:
    """Note for the report why a layer's experts are left to vLLM."""
    config.rocm_moe_entry = left_to_engine("experts", str(experts_problem(config, spec)), reason)


def config_refusal(config: Any, spec: WeightFormat, stock: Any) -> str | None:
    """Return why experts with this configuration must stay with `stock`, vLLM's class."""
    parallel, vllm_config = config.moe_parallel_config, get_current_vllm_config()
    if reason := engine_refusal(vllm_config):
        return reason
    if layer_of(config) is None:
        return "the model builds their quantisation method itself"
    if activation_of(config) is None:
        return f"it has no kernel for this {config.activation.value} activation"
    if config.is_lora_enabled:
        return "LoRA is enabled"
    if stock and stock.activation_format() == FusedMoEActivationFormat.BatchedExperts:
        return "tokens arrive in a batched format"
    if parallel.use_ep and fused_shared_experts(config):
        return policy.SHARED_UNDER_EP
    elastic = vllm_config.parallel_config.enable_elastic_ep
    if elastic and spec.is_packed:
        return "elastic expert parallelism rebuilds four-bit experts on vLLM's own tensors"
    if elastic and config.rocm_aiter_fmoe_enabled:
        return "elastic expert parallelism is set up for aiter"
    if stock is TritonExperts and spec == BLOCK_FP8:  # what surrounds it suits our subclass
        return None
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        return f"the {parallel.all2all_backend} all-to-all is set up for vLLM's own kernel"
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


def served_experts(routed: Any) -> ServedExperts | None:
    """Return the object that runs a layer's experts, if it is ours."""
    experts = getattr(getattr(routed.quant_method, "moe_kernel", None), "fused_experts", None)
    return experts if isinstance(experts, ServedExperts) else None


def guarded(planner: Planner, config: Any, decide: Callable[[], type | None]) -> type | None:
    """Return what `decide` does. If it raises, note that for the report, and return None."""
    ours = attempt(planner, "an MoE layer's experts", lambda _: decide())
    if isinstance(ours, str):
        config.rocm_moe_entry = left_to_engine("experts", SHAPE, ours)
        return None
    return ours
