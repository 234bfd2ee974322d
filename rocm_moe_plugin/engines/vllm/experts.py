"""Our entry among vLLM's modular experts, for block-FP8 checkpoints.

vLLM asks `select_fp8_moe_backend` for a class as it builds each layer. We let it answer, so that
the choice knows what it would replace, and give a subclass of its Triton experts instead. The
weights then stay in vLLM's plain layout, and its own kernel can stand in for any call.
"""

from __future__ import annotations

import functools
from importlib import import_module
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.platforms import current_platform

from ...experts.dispatch import run_experts
from ...experts.problem import ExpertsProblem
from ...gemm.choose import EngineKernel
from ...gemm.problem import BLOCK, PLAIN
from ...gemm.weight import BlockScaleWeight
from ...libraries import missing
from ...report import Entry
from ...selection import Choice
from ...tensors import dtype_name
from ..entries import experts_entry, left_to_engine
from ..patches import Patch, wrap
from ..planner import Planner
from .stand_aside import experts_refusal

_QUANTIZATION = "vllm.model_executor.layers.quantization"
_SELECTOR = "select_fp8_moe_backend"
_IMPORTERS = (  # of the selector, each under its own name for it
    "fp8",
    "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8",
    "quark.quark_moe",
    "online.fp8",
)

# By `_shape`, since elastic expert parallelism gives a layer a new config and new experts.
_choices: dict[tuple[Any, ...], Choice] = {}


def patches(planner: Planner) -> list[Patch]:
    hook = functools.partial(_select, planner)
    modules = [import_module(f"{_QUANTIZATION}.{name}") for name in _IMPORTERS]
    return [wrap(m, _SELECTOR, hook, "config", "weight_key", "activation_key") for m in modules]


def _select(
    planner: Planner, stock: Any, config: Any, weight_key: Any, activation_key: Any, **options: Any
) -> tuple[Fp8MoeBackend, type | None]:
    backend, cls = stock(config, weight_key, activation_key, **options)
    problem, named = _problem(config), planner.settings.preferred("experts")
    if reason := experts_refusal(config, weight_key, activation_key, backend, cls, named):
        config.rocm_moe_entry = left_to_engine("experts", str(problem), reason)
        return backend, cls
    engine = engine_kernel(backend, cls, problem)
    choice = planner.plan_experts(problem, engine, _device(config))
    config.rocm_moe_entry = experts_entry(problem, choice, engine.name)
    if choice.backend == "engine":
        return backend, cls
    _choices[_shape(config)] = choice
    return Fp8MoeBackend.TRITON, RocmMoeExperts


def _shape(config: Any) -> tuple[Any, ...]:
    width, top_k = config.intermediate_size_per_partition, config.experts_per_token
    return config.num_local_experts, config.hidden_dim, width, top_k, config.in_dtype


def _problem(config: Any) -> ExpertsProblem:
    return ExpertsProblem(
        experts=config.num_local_experts,
        hidden=config.hidden_dim,
        width=config.intermediate_size_per_partition,
        top_k=config.experts_per_token,
        fp8=dtype_name(current_platform.fp8_dtype()),
        dtype=dtype_name(config.in_dtype),
        max_tokens=config.max_num_tokens * config.dp_size,
        global_experts=config.num_experts if config.ep_size > 1 else None,
        quantized_input=_sends_tokens(config),
    )


def _sends_tokens(config: Any) -> bool:
    """Whether inputs cross to other ranks first. vLLM then quantises them, to send half as much."""
    return config.dp_size > 1 or config.moe_parallel_config.use_all2all_kernels


def engine_kernel(backend: Fp8MoeBackend, cls: type, problem: ExpertsProblem) -> EngineKernel:
    tuned = (
        current_platform.is_rocm()
        and cls is TritonExperts
        and get_moe_configs(problem.experts, problem.width, "fp8_w8a8", BLOCK, BLOCK) is not None
    )
    is_aiter = backend == Fp8MoeBackend.AITER and not missing("aiter")
    return EngineKernel(cls.__name__, is_aiter=is_aiter, is_tuned=tuned)


def _device(config: Any) -> torch.device:
    on_gpu = torch.device(config.device).type == "cuda"
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def report_entry(layer: Any) -> Entry | None:
    """What was decided for a loaded MoE layer, or None if its checkpoint is not FP8."""
    routed = getattr(layer, "routed_experts", layer)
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
        return not _sends_tokens(self.moe_config) or super().expects_unquantized_inputs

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
        run_experts(
            _choices[_shape(self.moe_config)].backend,
            hidden_states,
            call["a1q_scale"],
            BlockScaleWeight(call["w1"], self.w1_scale, PLAIN),
            BlockScaleWeight(call["w2"], self.w2_scale, PLAIN),
            weights,
            call["topk_ids"].int(),
            call["expert_map"],
            output,
        )
        return None
