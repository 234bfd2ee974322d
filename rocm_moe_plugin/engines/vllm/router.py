"""Serving vLLM's top-k routers: grouped (DeepSeek-V3), biased (MiniMax) and plain (Qwen3).

A loaded router gets a `_compute_routing` of its own. That runs inside vLLM's opaque MoE op, so no
compiled graph depends on it; CUDA graphs capture it, so it never waits for the GPU.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from importlib import import_module
from typing import Any, NamedTuple

import torch
from vllm import _aiter_ops, envs
from vllm.forward_context import ForwardContext, get_forward_context, is_forward_context_available

from ...forecast.fusion_rules import Part
from ...forecast.releases import as_guest
from ...planning.report import Entry, left_to_engine
from ...planning.selection import ENGINE, EngineKernel, backend_module
from ...runtime.tensors import dtype_name
from ...topk.case import pick_margins
from ...topk.dispatch import empty_outputs, run_router
from ...topk.operator import ROUTER
from ...topk.problem import RouterProblem, Routing
from ..bypass import Mixed, Seam, offer
from ..patches import MissingSeamError, Patch
from ..planner import Gather, Planner
from ..plans import PLANS, step_now
from ..trial import side_effect, unknown_argument
from . import compat, policy, shared_columns
from .layer_facts import compute_device, correction_bias, router_shape, routing_of

ROUTERS = "GroupedTopKRouter", "FusedTopKBiasRouter", "FusedTopKRouter"
_PACKAGE = "vllm.model_executor.layers.fused_moe.router"
_ARGUMENTS = "hidden_states", "router_logits", "indices_type", "input_ids"
_ONE_TOKEN_PAYS = "_flat_sigmoid_bias_topk_is_profitable"
_aiter_is_on = _aiter_ops.rocm_aiter_ops.is_fused_moe_enabled


class RouterPlan(NamedTuple):
    entry: Entry
    part: Part | None = None


def patches(planner: Planner) -> list[Patch]:
    """Return no patch, since only loaded layers are changed. Raises if vLLM lacks a seam."""
    if "is_padding" not in {field.name for field in fields(ForwardContext)}:
        raise MissingSeamError("ForwardContext has no is_padding")
    return []


class ServedRouter(Mixed):
    """Sends each call to the backend that the plan has for its batch size."""

    def __init__(self, router: Any, routing: Routing, key: str, stock: Callable[..., Any]) -> None:
        self.router, self.routing, self.key, self.stock = router, routing, key, stock

    def route(
        self,
        hidden_states: Any,
        router_logits: torch.Tensor,
        indices_type: Any,
        *,
        input_ids: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, experts = router_logits.shape
        backend = step_now(self.key, tokens).backend
        if self.notify:
            self.notify(backend == ENGINE)
        if backend == ENGINE or experts != self.routing.experts:
            return self.stock(hidden_states, router_logits, indices_type, input_ids=input_ids)
        router, routing, logits = self.router, self.routing, router_logits
        bias = correction_bias(router)
        if backend == "aiter" and _vllm_has_a_faster_kernel(logits, bias, routing):
            # Widened, or vLLM would round the bias to the logits' type.
            logits, _ = backend_module("rocm_moe_plugin.topk", "aiter").same_dtype(logits, bias)
            return self.stock(hidden_states, logits, indices_type, input_ids=input_ids)
        scale = vars(router).get("routed_scaling_factor", routing.scale)
        if (scale, router.top_k) != (routing.scale, routing.top_k):  # changed since loading
            routing = routing_of(router, routing.experts)
        return run_router(backend, logits, bias, routing, padding_mask(router, tokens))


def leave(router: Any, experts: int, reason: str) -> Entry:
    """Leave a router to vLLM, and return its entry in the report."""
    _unwrap(router)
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
) -> Entry | str:
    """Plan a router whose logits have `experts` columns, keep the plan on it, and report it.

    To enter it in the start-up race, give its name in the report and its logits' type.
    """
    _unwrap(router)
    if reason := _refusal(router, experts, vllm_config):
        return reason
    routing, bias = routing_of(router, experts), correction_bias(router)
    stock, dtype = router._compute_routing, vllm_config.model_config.dtype
    padding_mask(router, 0)  # raises now, and not while serving, if vLLM lacks what it reads
    problem = RouterProblem(
        routing=routing,
        max_tokens=vllm_config.scheduler_config.max_num_batched_tokens,
        logits_dtypes=tuple(dict.fromkeys(("float32", dtype_name(dtype)))),
        bias_dtype=None if bias is None else dtype_name(bias.dtype),
    )
    where = compute_device(where)
    if not planner.is_guest:
        engine = engine_kernel(router, routing, planner.host(where).device.arch)
    elif reason := side_effect(_bind(stock, dtype, torch.ones(1, experts, device=where)), [router]):
        return reason
    else:
        engine = as_guest(EngineKernel("vLLM", is_aiter=bool(_aiter_is_on())))
    decision = planner.plan(ROUTER, problem, engine, where, gather)
    entry, plan = decision.entry, decision.plan
    if problem.bias_dtype not in (None, "float32"):
        rounded = f"vLLM rounds the correction bias to {problem.bias_dtype}"
        entry = replace(entry, notes=(*entry.notes, rounded))
    router.rocm_moe_plan = RouterPlan(entry, Part(problem, plan))
    if "aiter" in (*plan.backends, *plan.contenders):
        compat.read(_aiter_ops, _ONE_TOKEN_PAYS)
    if plan.engine_layout or plan.backend != ENGINE:
        router._compute_routing = ServedRouter(router, routing, decision.key, stock).route
    if race:
        # In fp32, vLLM rounds neither the scores nor the bias.
        timed, compared = (
            functools.partial(_bind_served, router, t) for t in (race[1], torch.float32)
        )
        margin = functools.partial(pick_margins, bias=bias, routing=routing)
        planner.enter(
            decision,
            race[0],
            timed,
            compared=compared,
            margin=margin,
            stock=functools.partial(_bind, stock, race[1]),
            settled=functools.partial(_unwrap_if_lost, router, decision.key),
        )
    return entry


def engine_kernel(router: Any, routing: Routing, arch: str) -> EngineKernel:
    """Describe the router that vLLM would run."""
    dsv4 = import_module(f"{_PACKAGE}.fused_topk_bias_router").can_use_dsv4_topk(
        torch.empty(0, routing.experts, dtype=torch.float32),
        correction_bias(router),
        routing.top_k,
        routing.renormalize,
        torch.int32,
    )
    grouped, aiter = type(router).__name__ == "GroupedTopKRouter", bool(_aiter_is_on())
    return policy.router_kernel(routing, arch, grouped=grouped, aiter=aiter, dsv4=dsv4)


def offer_bypass(layer: Any) -> None:
    """Let vLLM's batches pass by what serves a MoE layer's router."""
    if served := _served(layer.router):
        offer(layer, served.key, served, Seam(layer.router, "_compute_routing", served.stock))


def _served(router: Any) -> ServedRouter | None:
    served = getattr(vars(router).get("_compute_routing"), "__self__", None)
    return served if isinstance(served, ServedRouter) else None


def _unwrap(router: Any) -> None:
    if _served(router):
        del router._compute_routing


def _unwrap_if_lost(router: Any, key: str) -> None:
    if PLANS[key].backends == {ENGINE}:
        _unwrap(router)


def _bind(route: Callable[..., Any], dtype: torch.dtype, logits: torch.Tensor) -> Callable[[], Any]:
    logits = logits.to(dtype)
    return functools.partial(route, logits, logits, None)


def _bind_served(router: Any, dtype: torch.dtype, logits: torch.Tensor) -> Callable[[], Any]:
    return _bind(router._compute_routing, dtype, logits)


def _refusal(router: Any, experts: int, vllm_config: Any) -> str | None:
    if (kind := type(router).__name__) == "AiterSharedRoutedFusedMoERouter":
        return policy.AITER_SHARED_ROUTER
    if kind not in ROUTERS or not type(router).__module__.startswith(_PACKAGE):
        return f"it serves {', '.join(ROUTERS)} only"
    if "_compute_routing" in vars(router):
        return "the model has replaced its routing"
    if reason := unknown_argument(router._compute_routing, _ARGUMENTS):
        return reason
    if kind == "FusedTopKBiasRouter":
        if router._hash_indices_table is not None:
            return "experts come from a table of token ids"
        if compat.read(router, "bias_vl") is not None:
            return "image tokens have a bias of their own"
    if kind == "GroupedTopKRouter" and router.num_expert_group >= experts:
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
    pays = compat.read(_aiter_ops, _ONE_TOKEN_PAYS)
    return pays(logits, bias, *outputs, routing.num_groups, routing.topk_groups)
