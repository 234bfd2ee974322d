"""The hook on vLLM's top-k routers: grouped (DeepSeek-V3), biased (MiniMax) and plain (Qwen3).

`_compute_routing` is the same seam in every supported release. It runs inside vLLM's opaque MoE
op, so no compiled graph depends on it; CUDA graphs capture it, so it never waits for the GPU.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from vllm import _aiter_ops, envs
from vllm.config import get_current_vllm_config_or_none
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.router import fused_topk_bias_router as ungrouped
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

from ...report import Entry
from ...selection import backend_module
from ...tensors import dtype_name
from ...topk.dispatch import run_router
from ...topk.outputs import empty_outputs
from ...topk.routing import Routing
from ..entries import left_to_engine
from ..patches import Patch, wrap
from ..planner import Gather, Planner, RouterProblem, alone
from .layer_facts import max_tokens

ROUTERS = (GroupedTopKRouter, ungrouped.FusedTopKBiasRouter, FusedTopKRouter)
Routed = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class RouterPlan:
    entry: Entry
    routing: Routing | None = None  # None where the engine routes


def patches(planner: Planner) -> list[Patch]:
    hook = functools.partial(_compute_routing, planner)
    parameters = "self", "hidden_states", "router_logits", "indices_type"
    return [wrap(cls, "_compute_routing", hook, *parameters) for cls in ROUTERS]


def _compute_routing(
    planner: Planner,
    stock: Any,
    router: Any,
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    indices_type: torch.dtype | None,
    **kwargs: Any,
) -> Routed:
    logits, bias = router_logits, _bias(router)
    plan = getattr(router, "rocm_moe_plan", None)
    if plan is None:  # a layer used on its own, outside any worker
        config = get_current_vllm_config_or_none()
        plan = plan_router(planner, router, logits.shape[1], logits.device, config, alone)
    routing = plan.routing
    if routing is None or logits.shape[1] != routing.experts:
        return stock(router, hidden_states, logits, indices_type, **kwargs)
    if _scale(router) != routing.scale or router.top_k != routing.top_k:
        routing = _routing(router, routing.experts)  # changed after the model was loaded

    backend = plan.entry.choice.backend
    if backend == "aiter" and _has_one_token_kernel(logits, bias, routing):
        logits, _ = backend_module("rocm_moe_plugin.topk", "aiter").same_dtype(logits, bias)
        return stock(router, hidden_states, logits, indices_type, **kwargs)
    return run_router(backend, logits, bias, routing, _padding(router, len(logits)))


def plan_router(
    planner: Planner,
    router: Any,
    experts: int,
    where: torch.device,
    vllm_config: Any,
    gather: Gather,
) -> RouterPlan:
    """Plan a router whose logits have `experts` columns, and keep the plan on it."""
    try:
        routing = _routing(router, experts)
    except (TypeError, ValueError) as reason:
        plan = RouterPlan(left_to_engine("router", type(router).__name__, str(reason)))
    else:
        bias = _bias(router)
        model = getattr(vllm_config, "model_config", None)
        dtypes = tuple(dict.fromkeys((torch.float32, getattr(model, "dtype", torch.bfloat16))))
        tokens = max_tokens(vllm_config) if vllm_config else 16
        problem = RouterProblem(routing, tokens, dtypes, None if bias is None else bias.dtype)
        choice = planner.plan_router(problem, _routing_device(where), gather)
        notes: tuple[str, ...] = ()
        if bias is not None and bias.dtype != torch.float32:
            notes = (f"vLLM rounds the correction bias to {dtype_name(bias.dtype)}",)
        entry = Entry("router", str(routing), choice, notes=notes)
        plan = RouterPlan(entry, None if choice.backend == "engine" else routing)
    router.rocm_moe_plan = plan
    return plan


def _routing(router: Any, experts: int) -> Routing:
    """What the router computes. Raises, saying why, for anything that we leave to vLLM."""
    if type(router) not in ROUTERS:
        raise ValueError(f"it serves {', '.join(cls.__name__ for cls in ROUTERS)} only")
    if getattr(router, "num_fused_shared_experts", 0):
        raise ValueError("shared experts are fused into the routing")
    if getattr(router, "_hash_indices_table", None) is not None:
        raise ValueError("experts come from a table of token ids")
    if getattr(router, "bias_vl", None) is not None:
        raise ValueError("image tokens have a bias of their own")
    groups = getattr(router, "num_expert_group", 1)
    if groups >= experts:
        raise ValueError(f"vLLM ignores {groups} groups of {experts} experts")
    return Routing(
        experts=experts,
        top_k=router.top_k,
        num_groups=groups,
        topk_groups=getattr(router, "topk_group", 1),
        renormalize=router.renormalize,
        scale=_scale(router),
        scoring=router.scoring_func,
        has_bias=_bias(router) is not None,
    )


def _bias(router: Any) -> torch.Tensor | None:
    bias = getattr(router, "e_score_correction_bias", None)
    return None if bias is None else bias.data


def _scale(router: Any) -> float:
    return getattr(router, "routed_scaling_factor", 1.0)


def _routing_device(where: torch.device) -> torch.device:
    """Return the device that routes: offloaded weights wait on the CPU, and run on the GPU."""
    if where.type == "cpu" and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return where


def _padding(router: Any, tokens: int) -> torch.Tensor | None:
    """The rows that this router has promised vLLM to give id -1."""
    if not (
        _masks_padding(router) and envs.VLLM_MOE_SKIP_PADDING and is_forward_context_available()
    ):
        return None
    mask = getattr(get_forward_context(), "is_padding", None)
    # Gathered from all data-parallel ranks, a batch is longer than this rank's mask.
    return mask[:tokens] if mask is not None and len(mask) >= tokens else None


def _masks_padding(router: Any) -> bool:
    if hasattr(router, "masks_padding"):
        return router.masks_padding
    # Before 0.35, each class had its own rule, or none.
    if isinstance(router, GroupedTopKRouter):
        return getattr(router, "skip_padding", False)
    masks = hasattr(ungrouped, "_get_padding_mask") or hasattr(ungrouped, "get_moe_padding_mask")
    return masks and not _aiter_ops.rocm_aiter_ops.is_fused_moe_enabled()


def _has_one_token_kernel(logits: torch.Tensor, bias: Any, routing: Routing) -> bool:
    """Whether vLLM would capture its own Triton kernel here, which beats aiter's on one token."""
    profitable = getattr(_aiter_ops, "_flat_sigmoid_bias_topk_is_profitable", None)
    if routing.scoring != "sigmoid" or bias is None:
        return False
    if len(logits) != 1 or not profitable or not _aiter_ops.rocm_aiter_ops.is_fused_moe_enabled():
        return False
    outputs = empty_outputs(logits, routing.top_k)
    return profitable(logits, bias, *outputs, routing.num_groups, routing.topk_groups)
