"""Going through a loaded model: plan its routers, and complete the report."""

from __future__ import annotations

from typing import Any

import torch

from ...report import Entry
from ..entries import left_to_engine
from ..planner import Gather, Planner
from .stand_aside import linear_refusal, switched_off


def survey(planner: Planner, model: torch.nn.Module, vllm_config: Any, gather: Gather) -> None:
    layers = planner.report.layers
    where = next(model.parameters()).device
    planner.host(where)

    def unhooked(operator: str) -> str | None:
        return switched_off(operator, planner.settings) or planner.missing_hooks.get(operator)

    # Every MoE layer is listed here, a draft model's too, in the same order on every rank.
    for name, layer in vllm_config.compilation_config.static_forward_context.items():
        router = getattr(layer, "router", None)
        if not hasattr(router, "select_experts"):
            continue
        if reason := unhooked("router") or _monolithic(layer):
            layers[name] = left_to_engine("router", type(router).__name__, reason)
        if not unhooked("router"):
            from .router import plan_router

            experts = layer.moe_config.num_logical_experts  # without EPLB's redundant ones
            plan = plan_router(planner, router, experts, where, vllm_config, gather)
            layers[name] = layers[name] if reason else plan.entry
        layers[f"{name}.routed_experts"] = _experts_entry(layer, unhooked("experts"))

    for layer in model.modules():
        kernel, name = linear_kernel(layer), getattr(layer, "prefix", None)
        if kernel is not None and name and name not in layers:
            reason = (
                unhooked("linear")
                or linear_refusal(kernel.config, vllm_config)
                or f"vLLM chose {type(kernel).__name__} (--linear-backend, VLLM_DISABLED_KERNELS)"
            )
            layers[name] = left_to_engine(
                "linear", "{}x{}".format(*kernel.config.weight_shape), reason
            )


def _experts_entry(layer: Any, unhooked: str | None) -> Entry:
    if not unhooked:
        from .experts import report_entry

        if entry := report_entry(layer):
            return entry
    config = layer.moe_config
    width = config.intermediate_size_per_partition
    shape = f"{config.num_local_experts} experts of {config.hidden_dim}x{width}"
    return left_to_engine("experts", shape, unhooked or "they are not from a block-FP8 checkpoint")


def linear_kernel(layer: torch.nn.Module) -> Any:
    """Return the layer's FP8 linear kernel, or None. Each checkpoint format keeps it elsewhere."""
    for owner in ("scheme", "quant_method"):
        for name in ("fp8_linear", "kernel"):
            kernel = getattr(getattr(layer, owner, None), name, None)
            if hasattr(getattr(kernel, "config", None), "weight_shape"):
                return kernel
    return None


def _monolithic(layer: Any) -> str | None:
    method = getattr(getattr(layer, "routed_experts", layer), "quant_method", None)
    return (
        "the experts' kernel does its own routing"
        if getattr(method, "is_monolithic", False)
        else None
    )
