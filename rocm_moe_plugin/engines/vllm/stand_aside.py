"""What is left to vLLM before any kernel is considered."""

from __future__ import annotations

import sys
from typing import Any

from vllm import envs

from ...gemm.problem import BLOCK
from ...settings import Settings
from ..expected import VLLM, vllm_aiter_switch, width_refusal
from . import aiter_flag

_WEIGHT_CACHE_DAEMON = "vllm.model_executor.model_loader.weight_cache.daemon"


def switched_off(operator: str, settings: Settings) -> str | None:
    if settings.mode(operator) == "off":
        return f"ROCM_MOE_{operator.upper()}=off"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT=1"
    switch = vllm_aiter_switch(operator)
    kept = aiter_flag("VLLM_ROCM_USE_AITER") and not aiter_flag(switch, default="1")
    return f"{switch}=0" if kept and not settings.preferred(operator) else None


def linear_refusal(config: Any, vllm_config: Any) -> str | None:
    """Why a linear with this kernel configuration is not ours to touch."""
    if reason := _scales_refusal(config.weight_quant_key, config.activation_quant_key):
        return reason
    if VLLM.lays_out_its_own(architecture(vllm_config)):
        return f"{architecture(vllm_config)} lays out its own weights"
    # The cache's clients skip the hook that plans a layer, and take the daemon's bytes as vLLM's.
    if vllm_config.load_config.load_format == "ipc_cache" or _WEIGHT_CACHE_DAEMON in sys.modules:
        return "the weight cache shares weights in vLLM's own layout"
    return None


def experts_refusal(
    config: Any, weight_key: Any, activation_key: Any, backend: Any, stock: Any, named: str | None
) -> str | None:
    """Why experts with this configuration, which `stock` would run, are not ours to touch."""
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat

    parallel, width = config.moe_parallel_config, config.intermediate_size_per_partition
    if stock is None or backend == type(backend).NONE:
        return "vLLM runs no FP8 kernel on these weights"
    if reason := width_refusal(width) or _scales_refusal(weight_key, activation_key):
        return reason
    if config.activation.value != "silu" or config.has_bias or config.swiglu_limit is not None:
        return "the experts are not a plain SiLU(gate) * up, with no bias or clamp"
    if config.is_lora_enabled:
        return "LoRA is enabled"
    if stock.activation_format() == FusedMoEActivationFormat.BatchedExperts:
        return "tokens arrive in a batched format"
    if config.moe_backend != "auto" and not named:
        return f"--moe-backend {config.moe_backend}"
    if stock is TritonExperts:  # whatever surrounds it suits our subclass of it
        return None
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        return f"the {parallel.all2all_backend} all-to-all is set up for {stock.__name__}"
    fuses_shared = aiter_flag("VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS")
    if config.rocm_aiter_fmoe_enabled and (
        fuses_shared or not hasattr(stock, "consumes_expert_mask")
    ):
        return "vLLM has arranged this layer's experts for aiter"
    return None


def _scales_refusal(weight_key: Any, activation_key: Any) -> str | None:
    if weight_key and activation_key and not activation_key.scale.static:
        groups = tuple(activation_key.scale.group_shape), tuple(weight_key.scale.group_shape)
        if groups == ((1, BLOCK), (BLOCK, BLOCK)):
            return None
    return "its scales are not dynamic 1x128 for inputs and 128x128 for weights"


def architecture(vllm_config: Any) -> str:
    return getattr(vllm_config.model_config, "architecture", None) or "an unnamed model"
