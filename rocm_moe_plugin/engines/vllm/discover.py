"""Finding the layers of a loaded vLLM model that the plugin plans, races or reports."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ...planning.report import Entry, left_to_engine
from ..discovery import Found, attempt
from ..planner import Gather, Planner
from .formats import OTHER_FORMAT
from .layer_facts import (
    compute_device,
    engine_refusal,
    experts_problem,
    linear_kernel,
    linear_refusal,
    router_shape,
)
from .policy import MONOLITHIC, POLICY
from .protocols import VllmConfig


def discover(planner: Planner, model: torch.nn.Module, vllm_config: VllmConfig) -> Iterator[Found]:
    """Yield a loaded model's layers, in the same order on every rank, and fused ones last."""
    return _Model(planner, model, vllm_config).layers()


class _Model:
    def __init__(self, planner: Planner, model: Any, vllm_config: VllmConfig) -> None:
        self.planner, self.model, self.config = planner, model, vllm_config
        self.where = compute_device(next(model.parameters()).device)
        # Kernels that read vLLM's weights find them unchanged by a guest.
        self.aside = None
        if not planner.is_guest:
            self.aside = attempt(planner, "this model", lambda _: engine_refusal(vllm_config))

    def layers(self) -> Iterator[Found]:
        planner, missing = self.planner, self.planner.missing_hooks.keys()
        planner.host(self.where)
        # Every MoE layer is listed here, a draft model's too.
        for name, layer in self.config.compilation_config.static_forward_context.items():
            if hasattr(layer, "routed_experts"):
                plan, undo = partial(self._router, name, layer), partial(self._leave_router, layer)
                yield Found("router", name, "router", plan, undo)
                yield self._found_experts(f"{name}.routed_experts", layer.routed_experts)
        yield from self._linears()
        if "norm_quant" not in missing:
            from . import norm_quant

            yield from norm_quant.find(
                planner, self.model, self.config, self._unhooked("norm_quant")
            )
        if not missing & {"router", "experts", "block"}:  # it imports them
            from . import block

            yield from block.find(planner, self.model, self.config, self._unhooked("block"))

    def _unhooked(self, operator: str) -> str | None:
        switched_off = POLICY.switched_off(operator, self.planner.settings, os.environ)
        return switched_off or self.planner.missing_hooks.get(operator) or self.aside

    def _router(self, name: str, layer: Any, gather: Gather) -> Entry | str:
        if reason := self._unhooked("router"):
            return reason
        if layer.routed_experts.quant_method.is_monolithic:
            return MONOLITHIC
        from .router import offer_bypass, plan_router

        experts = layer.moe_config.num_logical_experts  # without EPLB's redundant ones
        race = name, layer.moe_config.router_logits_dtype
        entry = plan_router(
            self.planner, layer.router, experts, self.where, self.config, gather, race
        )
        offer_bypass(layer)
        return entry

    def _leave_router(self, layer: Any, reason: str) -> Entry:
        router, experts = layer.router, getattr(layer.moe_config, "num_logical_experts", 0)
        if "router" in self.planner.missing_hooks:
            return left_to_engine("router", router_shape(router, experts), reason)
        from .router import leave

        return leave(router, experts, reason)

    def _found_experts(self, name: str, routed: Any) -> Found:
        found = partial(Found, "experts", name, "routed experts")
        if self._unhooked("experts") or not self.planner.is_guest:
            return found(partial(self._experts, name, routed))
        from .guest_experts import give_back, plan

        return found(
            lambda _: plan(self.planner, name, routed, self.config), lambda _: give_back(routed)
        )

    def _experts(self, name: str, routed: Any, _: Gather) -> Entry:
        if not (reason := self._unhooked("experts")):
            from .experts_choice import report_entry
            from .loaded_experts import enter

            enter(self.planner, name, routed)
            if entry := report_entry(routed):
                return entry
        shape = str(experts_problem(routed.moe_config))
        return left_to_engine("experts", shape, reason or OTHER_FORMAT)

    def _linears(self) -> Iterator[Found]:
        reason, is_guest = self._unhooked("linear"), self.planner.is_guest
        if not (reason or is_guest):
            from .linear import RocmMoeLinearKernel

            for layer, kernel in RocmMoeLinearKernel.loaded.items():
                kernel.enter(layer)
        for layer in self.model.modules():
            kernel, name = linear_kernel(layer), getattr(layer, "prefix", None)
            if kernel is None or not name or name in self.planner.report.layers:
                continue
            if is_guest and not reason:
                yield self._guest_linear(name, layer, kernel)
            else:
                yield Found("linear", name, "linear", partial(self._linear, kernel, reason))

    def _guest_linear(self, name: str, layer: Any, kernel: Any) -> Found:
        from .guest_linear import give_back, plan

        found = partial(Found, "linear", name, "{}x{}".format(*kernel.config.weight_shape))
        return found(lambda _: plan(self.planner, layer, self.config), lambda _: give_back(layer))

    def _linear(self, kernel: Any, reason: str | None, _: Gather) -> Entry:
        chosen = f"vLLM chose {type(kernel).__name__} (VLLM_DISABLED_KERNELS)"
        reason = reason or linear_refusal(kernel.config, self.config) or chosen
        return left_to_engine("linear", "{}x{}".format(*kernel.config.weight_shape), reason)
