"""Our entry among vLLM's modular experts, for block-FP8 checkpoints.

vLLM asks `select_fp8_moe_backend` for a class as it builds each layer. We let it answer, so that
the choice knows what it would replace, and give a subclass of its Triton experts instead. The
weights then stay in vLLM's plain layout, and its own kernel can stand in for any call.
"""

from __future__ import annotations

import functools
import os
from importlib import import_module
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.platforms import current_platform

from ...experts.dispatch import run_experts
from ...experts.operator import EXPERTS
from ...experts.problem import ExpertsProblem
from ...gemm.problem import BLOCK, PLAIN
from ...gemm.weight import BlockScaleWeight
from ...libraries import missing
from ...report import Entry, left_to_engine
from ...selection import ENGINE, EngineKernel, Plan
from ..patches import Patch, wrap
from ..planner import Planner
from . import policy
from .layer_facts import compute_device, experts_problem, scales_refusal, sends_tokens

_QUANTIZATION = "vllm.model_executor.layers.quantization"
_SELECTOR = "select_fp8_moe_backend"
_IMPORTERS = (  # of the selector, each under its own name for it
    "fp8",
    "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8",
    "quark.quark_moe",
    "online.fp8",
)

# By `_shape`, since elastic expert parallelism gives a layer a new config and new experts.
_plans: dict[tuple[Any, ...], Plan] = {}


def patches(planner: Planner) -> list[Patch]:
    hook = functools.partial(_select, planner)
    modules = [import_module(f"{_QUANTIZATION}.{name}") for name in _IMPORTERS]
    return [wrap(m, _SELECTOR, hook, "config", "weight_key", "activation_key") for m in modules]


def _select(
    planner: Planner, stock: Any, config: Any, weight_key: Any, activation_key: Any, **options: Any
) -> tuple[Fp8MoeBackend, type | None]:
    backend, cls = stock(config, weight_key, activation_key, **options)
    problem, named = experts_problem(config), planner.settings.preferred("experts")
    if reason := (
        policy.experts_refusal(problem)
        or scales_refusal(weight_key, activation_key)
        or config_refusal(config, backend, cls, named)
    ):
        config.rocm_moe_entry = left_to_engine("experts", str(problem), reason)
        return backend, cls
    engine, where = engine_kernel(backend, cls, problem), torch.device(config.device)
    decision = planner.plan(EXPERTS, problem, engine, compute_device(where))
    config.rocm_moe_entry = decision.entry
    if decision.plan.backend == ENGINE:
        return backend, cls
    _plans[_shape(config)] = decision.plan
    return Fp8MoeBackend.TRITON, RocmMoeExperts


def config_refusal(config: Any, backend: Any, stock: Any, named: str | None) -> str | None:
    """Return why experts with this configuration must stay with `stock`, vLLM's class."""
    parallel = config.moe_parallel_config
    if backend == Fp8MoeBackend.NONE:
        return "vLLM runs no FP8 kernel on these weights"
    if config.activation.value != "silu" or config.has_bias or config.swiglu_limit is not None:
        return policy.NOT_PLAIN_SILU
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
    fuses_shared = policy.POLICY.flag(os.environ, "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS")
    if config.rocm_aiter_fmoe_enabled and (
        fuses_shared or not hasattr(stock, "consumes_expert_mask")
    ):
        return "vLLM has arranged this layer's experts for aiter"
    return None


def _shape(config: Any) -> tuple[Any, ...]:
    width, top_k = config.intermediate_size_per_partition, config.experts_per_token
    return config.num_local_experts, config.hidden_dim, width, top_k, config.in_dtype


def engine_kernel(backend: Fp8MoeBackend, cls: type, problem: ExpertsProblem) -> EngineKernel:
    tuned = (
        current_platform.is_rocm()
        and cls is TritonExperts
        and get_moe_configs(problem.experts, problem.width, "fp8_w8a8", BLOCK, BLOCK) is not None
    )
    is_aiter = backend == Fp8MoeBackend.AITER and not missing("aiter")
    return EngineKernel(cls.__name__, is_aiter=is_aiter, is_tuned=tuned)


def report_entry(routed: Any) -> Entry | None:
    """Return what was decided for a layer's loaded experts, or None if they are not FP8."""
    entry = getattr(routed.moe_config, "rocm_moe_entry", None)
    experts = getattr(getattr(routed.quant_method, "moe_kernel", None), "fused_experts", None)
    if entry and isinstance(experts, RocmMoeExperts) and (reason := experts.refusal()):
        return left_to_engine("experts", entry.shape, reason)
    return entry


class RocmMoeExperts(TritonExperts):
    """vLLM's Triton experts, with our kernels in place of its own."""

    def refusal(self) -> str | None:
        """Return why vLLM's kernel must run after all. Models ask for these things late."""
        if getattr(self, "post_gemm2_hook", None) or getattr(self, "_lora_context", None):
            return "the model wants each expert's own result"
        return self._weights_refusal

    @functools.cached_property
    def _weights_refusal(self) -> str | None:
        if self.quant_config.gemm1_clamp_limit is not None:
            return "the activation is clamped"
        if list(self.block_shape or ()) != [BLOCK, BLOCK]:  # vLLM announces any blocks as these
            return f"the scales are not for blocks of {BLOCK}x{BLOCK}"
        if not all(
            s.dtype == torch.float32 and s.is_contiguous() for s in (self.w1_scale, self.w2_scale)
        ):
            return "the scales are not dense fp32"
        return None

    @property
    def expects_unquantized_inputs(self) -> bool:
        return not sends_tokens(self.moe_config) or super().expects_unquantized_inputs

    def workspace_shapes(self, M: int, N: int, K: int, *args: Any, **kwargs: Any) -> Any:
        if self.refusal():
            return super().workspace_shapes(M, N, K, *args, **kwargs)
        return (0,), (0,), (M, K)

    def apply(self, output: torch.Tensor, hidden_states: torch.Tensor, **call: Any) -> Any:
        if self.refusal():
            return super().apply(output, hidden_states, **call)
        weights = call["topk_weights"].float()  # and int32 ids: the self-check compiled for those
        if call["apply_router_weight_on_input"]:  # vLLM has applied them
            weights = torch.ones_like(weights)
        step = _plans[_shape(self.moe_config)].at(len(hidden_states))
        run_experts(
            step.backend,
            hidden_states,
            call["a1q_scale"],
            BlockScaleWeight(call["w1"], self.w1_scale, PLAIN),
            BlockScaleWeight(call["w2"], self.w2_scale, PLAIN),
            weights,
            call["topk_ids"].int(),
            call["expert_map"],
            output,
            step.launch,
        )
        return None
