"""Deciding who runs a layer's routed experts, whatever their format."""

from __future__ import annotations

import os
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat
from vllm.platforms import current_platform

from ...experts.operator import EXPERTS
from ...experts.problem import ExpertsProblem
from ...formats.spec import BLOCK_FP8, WeightFormat
from ...libraries import missing
from ...report import Entry, left_to_engine
from ...selection import ENGINE, EngineKernel
from ..planner import Planner
from . import policy
from .experts_kernel import ServedExperts, experts_class
from .layer_facts import activation_of, compute_device, experts_problem


def choose(planner: Planner, config: Any, spec: WeightFormat, stock: type | None) -> type | None:
    """Plan a layer. Return our class for its experts, or None if `stock`, vLLM's own, stays."""
    problem, named = experts_problem(config, spec), planner.settings.preferred("experts")
    if reason := policy.experts_refusal(problem) or config_refusal(config, spec, stock, named):
        return decline(config, reason, spec)
    where = compute_device(torch.device(config.device))
    decision = planner.plan(EXPERTS, problem, engine_kernel(stock, problem), where)
    config.rocm_moe_entry = decision.entry
    if decision.plan.backend == ENGINE:
        return None
    return experts_class(TritonExperts, problem, decision.key)


def decline(config: Any, reason: str, spec: WeightFormat = BLOCK_FP8) -> None:
    """Note for the report why a layer's experts are left to vLLM."""
    config.rocm_moe_entry = left_to_engine("experts", str(experts_problem(config, spec)), reason)


def config_refusal(config: Any, spec: WeightFormat, stock: Any, named: str | None) -> str | None:
    """Return why experts with this configuration must stay with `stock`, vLLM's class."""
    parallel = config.moe_parallel_config
    if activation_of(config) is None:
        return f"it has no kernel for this {config.activation.value} activation"
    if config.is_lora_enabled:
        return "LoRA is enabled"
    if stock and stock.activation_format() == FusedMoEActivationFormat.BatchedExperts:
        return "tokens arrive in a batched format"
    if config.moe_backend != "auto" and not named:
        return f"--moe-backend {config.moe_backend}"
    if stock is TritonExperts and spec == BLOCK_FP8:  # what surrounds it suits our subclass
        return None
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        return f"the {parallel.all2all_backend} all-to-all is set up for vLLM's own kernel"
    # Before 0.28, any kernel gets aiter's mask in place of the expert map.
    masks = parallel.use_ep and not hasattr(TritonExperts, "consumes_expert_mask")
    fuses_shared = policy.POLICY.flag(os.environ, policy.FUSE_SHARED_EXPERTS)
    return policy.ARRANGED if config.rocm_aiter_fmoe_enabled and (masks or fuses_shared) else None


def engine_kernel(stock: type | None, problem: ExpertsProblem) -> EngineKernel:
    """Describe vLLM's class of experts. It has none for MXFP4 on some GPUs."""
    name = stock.__name__ if stock else policy.NO_KERNEL
    dtype, block = policy.triton_config_key(problem.format)
    tuned = (
        current_platform.is_rocm()
        and name in ("TritonExperts", "TritonWNA16Experts")
        and get_moe_configs(problem.experts, problem.width, dtype, block, block) is not None
    )
    is_aiter = name.startswith("Aiter") and not missing("aiter")
    return policy.experts_kernel(name, is_aiter=is_aiter, is_tuned=tuned)


def report_entry(routed: Any) -> Entry | None:
    """Return what was decided for a layer's loaded experts, or None if no hook saw them."""
    entry = getattr(routed.moe_config, "rocm_moe_entry", None)
    experts = getattr(getattr(routed.quant_method, "moe_kernel", None), "fused_experts", None)
    if entry and isinstance(experts, ServedExperts) and (reason := experts.refusal()):
        return left_to_engine("experts", entry.shape, reason)
    return entry
