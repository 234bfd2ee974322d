"""A layer's loaded experts: what rules ours out, their calls in the race, and giving them back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEKernel,
)
from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular

from ...planning.selection import ENGINE
from ..bypass import Seam, offer
from ..patches import set_on
from ..planner import Planner
from ..plans import PLANS
from . import options, policy
from .experts_kernel import ServedExperts
from .layer_facts import (
    activation_of,
    fused_shared_experts,
    is_resident,
    layer_of,
    values_name,
    values_of,
)


def config_refusal(config: Any, stock: Any, *, any_all2all: bool = False) -> str | None:
    """Return why experts with this configuration must stay with `stock`, vLLM's class.

    `any_all2all` says that whatever is set up round `stock` suits our subclass too.
    """
    parallel = config.moe_parallel_config
    if layer_of(config) is None:
        return "the model builds their quantisation method itself"
    if activation_of(config) is None:
        return f"it has no kernel for this {config.activation.value} activation"
    if config.is_lora_enabled:
        return options.LORA
    if stock and stock.activation_format() == FusedMoEActivationFormat.BatchedExperts:
        return options.BATCHED
    if parallel.use_ep and fused_shared_experts(config):
        return policy.SHARED_UNDER_EP
    if parallel.use_all2all_kernels and not (parallel.use_ag_rs_all2all_kernels or any_all2all):
        return options.all2all_refusal(parallel.all2all_backend)
    return None


def served_experts(routed: Any) -> ServedExperts | None:
    """Return the object that runs a layer's experts, if it is ours."""
    experts = getattr(getattr(routed.quant_method, "moe_kernel", None), "fused_experts", None)
    return experts if isinstance(experts, ServedExperts) else None


def enter(planner: Planner, name: str, routed: Any) -> None:
    """Offer a layer's loaded experts to the start-up race."""
    if hasattr(routed.quant_method, "enter_race"):  # `flydsl.RacedMethod`, which has no experts
        routed.quant_method.enter_race(planner, name, routed)
    experts = served_experts(routed)
    if experts is None or experts.refusal():
        return

    def settled() -> None:
        plan = PLANS[experts.plan]
        if plan.engine_layout and plan.backends == {ENGINE}:
            unwrap(routed)
            return
        if ENGINE in plan.backends:
            experts.settle_as_mixed()
        if plan.engine_layout:
            stock = experts.stock.apply.__get__(experts)
            offer(routed, experts.plan, experts, Seam(experts, "apply", stock))

    if is_resident(getattr(routed, values_name(routed, "w13"))):
        ours, stock = (functools.partial(bind, routed, e) for e in (experts, experts.unwrapped()))
        decision = routed.moe_config.rocm_moe_decision
        planner.enter(decision, name, ours, stock=stock, settled=settled)


def unwrap(routed: Any) -> None:
    """Put vLLM's own experts in place of ours."""
    holder = routed.quant_method.moe_kernel.impl
    set_on(holder, "fused_experts", holder.fused_experts.unwrapped()).apply()


def bind(
    routed: Any, experts: Any, x: torch.Tensor, scores: torch.Tensor, ids: torch.Tensor
) -> Callable[[], Any]:
    """Return a call of `experts` on a layer's weights, with no collective."""
    local = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), experts)
    return functools.partial(
        local.apply,
        x,
        *(values_of(routed, gemm) for gemm in ("w13", "w2")),
        scores,
        with_shared_picks(routed, ids),
        activation=routed.activation,
        apply_router_weight_on_input=False,
        global_num_experts=routed.global_num_experts,
        expert_map=routed.expert_map,
    )


def with_shared_picks(routed: Any, ids: torch.Tensor) -> torch.Tensor:
    """Return ids in whose last columns every token picks the fused shared experts."""
    if shared := fused_shared_experts(routed.moe_config):
        ids, end = ids.sort().values, len(values_of(routed, "w13"))
        ids[:, -shared:] = torch.arange(end - shared, end, device=ids.device)
    return ids
