"""The hook on vLLM's top-k routers: grouped (DeepSeek-V3), biased (MiniMax) and plain (Qwen3).

`_compute_routing` is the same seam in every supported release. It runs inside vLLM's opaque MoE
op, so no compiled graph depends on it; CUDA graphs capture it, so it never waits for the GPU.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch
from vllm import _aiter_ops, envs
from vllm.config import get_current_vllm_config_or_none
from vllm.forward_context import ForwardContext, get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.router import fused_topk_bias_router as biased
from vllm.model_executor.layers.fused_moe.router import fused_topk_router as unbiased
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

from ...forecast.fusion_rules import Part
from ...planning.report import Entry, left_to_engine
from ...planning.selection import ENGINE, EngineKernel, backend_module
from ...runtime.tensors import dtype_name
from ...topk.case import pick_margins
from ...topk.dispatch import empty_outputs, run_router
from ...topk.operator import ROUTER
from ...topk.problem import RouterProblem, Routing
from ..patches import MissingSeamError, Patch, require, wrap
from ..planner import Gather, Planner, alone
from ..plans import PLANS, step_now
from . import compat, policy, shared_columns
from .layer_facts import compute_device, correction_bias, router_shape, routing_of

ROUTERS = (
    GroupedTopKRouter,
    require(biased, "FusedTopKBiasRouter"),
    require(unbiased, "FusedTopKRouter"),
)
_aiter_is_on = _aiter_ops.rocm_aiter_ops.is_fused_moe_enabled
_one_token_pays = compat.read(_aiter_ops, "_flat_sigmoid_bias_topk_is_profitable")


class RouterPlan(NamedTuple):
    entry: Entry
    routing: Routing | None = None  # None where vLLM routes every batch
    key: str = ""
    part: Part | None = None


_UNPLANNED = RouterPlan(left_to_engine("router", "", "it was not there at start-up"))


def patches(planner: Planner) -> list[Patch]:
    if "is_padding" not in {field.name for field in fields(ForwardContext)}:
        raise MissingSeamError("ForwardContext has no is_padding")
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
) -> tuple[torch.Tensor, torch.Tensor]:
    logits = router_logits
    if not (hasattr(router, "rocm_moe_plan") or planner.started):  # used outside any worker
        config = get_current_vllm_config_or_none()
        plan_router(planner, router, logits.shape[1], logits.device, config, alone)
    _, routing, key, _ = getattr(router, "rocm_moe_plan", _UNPLANNED)
    backend = step_now(key, logits.shape[0]).backend if routing else ENGINE
    if routing is None or backend == ENGINE or logits.shape[1] != routing.experts:
        return stock(router, hidden_states, logits, indices_type, **kwargs)
    bias = correction_bias(router)
    if backend == "aiter" and _vllm_has_a_faster_kernel(logits, bias, routing):
        # Widened, or vLLM would round the bias to the logits' type.
        logits, _ = backend_module("rocm_moe_plugin.topk", "aiter").same_dtype(logits, bias)
        return stock(router, hidden_states, logits, indices_type, **kwargs)
    scale = vars(router).get("routed_scaling_factor", routing.scale)
    if (scale, router.top_k) != (routing.scale, routing.top_k):  # changed since loading
        routing = routing_of(router, routing.experts)
    return run_router(backend, logits, bias, routing, padding_mask(router, logits.shape[0]))


def leave(router: Any, experts: int, reason: str) -> Entry:
    """Leave a router to vLLM, and return its entry in the report."""
    router.rocm_moe_plan = RouterPlan(
        left_to_engine("router", router_shape(router, experts), reason)
    )
    return router.rocm_moe_plan.entry


def plan_router(
    planner: Planner,
    router: Any,
    experts: int,
    where: torch.device,
    vllm_config: Any,
    gather: Gather,
    race: tuple[str, torch.dtype] | None = None,
) -> Entry:
    """Plan a router whose logits have `experts` columns, keep the plan on it, and report it.

    To enter it in the start-up race, give its name in the report and its logits' type.
    """
    if reason := _refusal(router, experts, vllm_config):
        return leave(router, experts, reason)
    vars(router).pop("_compute_routing", None)  # an earlier plan may have unwrapped it
    routing, bias = routing_of(router, experts), correction_bias(router)
    padding_mask(router, 0)  # raises now, and not while serving, if vLLM lacks what it reads
    model = vllm_config and vllm_config.model_config
    dtype = model.dtype if model else torch.bfloat16
    problem = RouterProblem(
        routing=routing,
        max_tokens=vllm_config.scheduler_config.max_num_batched_tokens if vllm_config else 16,
        logits_dtypes=tuple(dict.fromkeys(("float32", dtype_name(dtype)))),
        bias_dtype=None if bias is None else dtype_name(bias.dtype),
    )
    where = compute_device(where)
    engine = engine_kernel(router, routing, planner.host(where).device.arch)
    decision = planner.plan(ROUTER, problem, engine, where, gather)
    entry, plan = decision.entry, decision.plan
    if problem.bias_dtype not in (None, "float32"):
        rounded = f"vLLM rounds the correction bias to {problem.bias_dtype}"
        entry = replace(entry, notes=(*entry.notes, rounded))
    served = plan.engine_layout or plan.backend != ENGINE
    router.rocm_moe_plan = RouterPlan(
        entry, routing if served else None, decision.key, Part(problem, plan)
    )
    if race:
        # In fp32, vLLM rounds neither the scores nor the bias.
        timed, compared = (
            functools.partial(_bind, router._compute_routing, t) for t in (race[1], torch.float32)
        )
        margin = functools.partial(pick_margins, bias=bias, routing=routing)
        planner.enter(
            decision,
            race[0],
            timed,
            compared=compared,
            margin=margin,
            stock=functools.partial(_bind, _stock(router), race[1]),
            settled=functools.partial(_unwrap_if_lost, router, decision.key),
        )
    return entry


def engine_kernel(router: Any, routing: Routing, arch: str) -> EngineKernel:
    """Describe the router that vLLM would run."""
    dsv4 = biased.can_use_dsv4_topk(
        torch.empty(0, routing.experts, dtype=torch.float32),
        correction_bias(router),
        routing.top_k,
        routing.renormalize,
        torch.int32,
    )
    grouped, aiter = isinstance(router, GroupedTopKRouter), bool(_aiter_is_on())
    return policy.router_kernel(routing, arch, grouped=grouped, aiter=aiter, dsv4=dsv4)


def _stock(router: Any) -> Callable[..., Any]:
    """Return vLLM's own `_compute_routing`, bound to a router."""
    return types.MethodType(type(router)._compute_routing.__wrapped__, router)


def _unwrap_if_lost(router: Any, key: str) -> None:
    if PLANS[key].backends == {ENGINE}:
        router._compute_routing = _stock(router)


def _bind(route: Callable[..., Any], dtype: torch.dtype, logits: torch.Tensor) -> Callable[[], Any]:
    logits = logits.to(dtype)
    return functools.partial(route, logits, logits, None)


def _refusal(router: Any, experts: int, vllm_config: Any) -> str | None:
    if type(router).__name__ == "AiterSharedRoutedFusedMoERouter":
        return policy.AITER_SHARED_ROUTER
    if type(router) not in ROUTERS:
        return f"it serves {', '.join(cls.__name__ for cls in ROUTERS)} only"
    if type(router) is biased.FusedTopKBiasRouter:
        if router._hash_indices_table is not None:
            return "experts come from a table of token ids"
        if compat.read(router, "bias_vl") is not None:
            return "image tokens have a bias of their own"
    if type(router) is GroupedTopKRouter and router.num_expert_group >= experts:
        return f"vLLM ignores {router.num_expert_group} groups of {experts} experts"
    try:
        routing = routing_of(router, experts)
    except (TypeError, ValueError) as error:
        return str(error)
    return shared_columns.refusal(router, routing, vllm_config)


def padding_mask(router: Any, tokens: int) -> torch.Tensor | None:
    """Return the mask of the padding rows that must get id -1, if this router masks them."""
    masks = compat.masks_padding(router, sys.modules[type(router).__module__], aiter=_aiter_is_on())
    if not (masks and envs.VLLM_MOE_SKIP_PADDING and is_forward_context_available()):
        return None
    mask = get_forward_context().is_padding
    # Gathered from all data-parallel ranks, a batch is longer than this rank's mask.
    return mask[:tokens] if mask is not None and len(mask) >= tokens else None


def _vllm_has_a_faster_kernel(logits: torch.Tensor, bias: Any, routing: Routing) -> bool:
    """Return whether vLLM, on its own measurements, would not call our aiter kernel here."""
    if len(logits) != 1 or routing.scoring != "sigmoid" or not _aiter_is_on():
        return False
    outputs = empty_outputs(logits, routing.top_k)
    return _one_token_pays(logits, bias, *outputs, routing.num_groups, routing.topk_groups)
