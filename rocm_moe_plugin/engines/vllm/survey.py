"""Going through a loaded model to plan its routers, enter its layers in the race and report."""

from __future__ import annotations

import os
from typing import Any

import torch

from ...report import Entry, left_to_engine
from ..planner import Gather, Planner
from .layer_facts import (
    compute_device,
    experts_problem,
    linear_kernel,
    linear_refusal,
    router_shape,
)
from .policy import MONOLITHIC, OTHER_FORMAT, POLICY


def survey(planner: Planner, model: torch.nn.Module, vllm_config: Any, gather: Gather) -> list[Any]:
    """Return the fused blocks, each of which is to be attached once the race has been run."""
    entries, where = planner.report.layers, compute_device(next(model.parameters()).device)
    planner.host(where)

    def unhooked(operator: str) -> str | None:
        switched_off = POLICY.switched_off(operator, planner.settings, os.environ)
        return switched_off or planner.missing_hooks.get(operator)

    # Every MoE layer is listed here, a draft model's too, in the same order on every rank.
    for name, layer in vllm_config.compilation_config.static_forward_context.items():
        router, routed = getattr(layer, "router", None), getattr(layer, "routed_experts", layer)
        if not hasattr(router, "select_experts"):
            continue
        experts = layer.moe_config.num_logical_experts  # without EPLB's redundant ones
        monolithic = getattr(routed.quant_method, "is_monolithic", False)
        if not (reason := unhooked("router")):
            from .router import plan_router

            race = None if monolithic else (name, layer.moe_config.router_logits_dtype)
            entries[name] = plan_router(planner, router, experts, where, vllm_config, gather, race)
        if reason or monolithic:
            shape = router_shape(router, experts)
            entries[name] = left_to_engine("router", shape, reason or MONOLITHIC)
        name = f"{name}.routed_experts"
        entries[name] = _experts_entry(planner, name, routed, unhooked("experts"))

    for layer in model.modules():
        kernel, name = linear_kernel(layer), getattr(layer, "prefix", None)
        if hasattr(kernel, "enter") and name:
            kernel.enter(layer)
        if kernel is not None and name and name not in entries:
            reason = (
                unhooked("linear")
                or linear_refusal(kernel.config, vllm_config)
                or f"vLLM chose {type(kernel).__name__} (--linear-backend, VLLM_DISABLED_KERNELS)"
            )
            shape = "{}x{}".format(*kernel.config.weight_shape)
            entries[name] = left_to_engine("linear", shape, reason)

    if "norm_quant" not in planner.missing_hooks:
        from .norm_quant import plan_norms

        plan_norms(planner, model, vllm_config, unhooked("norm_quant"))

    if planner.missing_hooks.keys() & {"router", "experts", "block"}:  # it imports their modules
        return []
    from .block import plan_blocks

    return plan_blocks(planner, model, vllm_config, gather, unhooked("block"))


def _experts_entry(planner: Planner, name: str, routed: Any, unhooked: str | None) -> Entry:
    if not unhooked:
        from .experts_choice import enter, report_entry

        enter(planner, name, routed)
        if entry := report_entry(routed):
            return entry
    reason = unhooked or OTHER_FORMAT
    return left_to_engine("experts", str(experts_problem(routed.moe_config)), reason)
