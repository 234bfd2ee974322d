"""Going through a loaded model to plan its routers, enter its layers in the race and report."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from ...planning.report import Entry, left_to_engine
from ..attempt import attempt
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


def survey(planner: Planner, model: torch.nn.Module, vllm_config: Any, gather: Gather) -> list[Any]:
    """Return the fused blocks, each of which is to be attached once the race has been run.

    An exception costs the layer that raised it, and no other.
    """
    return _Survey(planner, model, vllm_config, gather).run()


class _Survey:
    def __init__(self, planner: Planner, model: Any, vllm_config: Any, gather: Gather) -> None:
        self.planner, self.model, self.config, self.gather = planner, model, vllm_config, gather
        self.entries = planner.report.layers
        self.where = compute_device(next(model.parameters()).device)
        self.aside = attempt(planner, "this model", lambda _: engine_refusal(vllm_config))

    def run(self) -> list[Any]:
        planner = self.planner
        planner.host(self.where)
        # Every MoE layer is listed here, a draft model's too, in the same order on every rank.
        for name, layer in self.config.compilation_config.static_forward_context.items():
            if hasattr(layer, "routed_experts"):
                self._record("router", name, functools.partial(self._router, name, layer))
                name = f"{name}.routed_experts"
                self._record("experts", name, functools.partial(self._experts, name, layer))
        self._linears()
        if "norm_quant" not in planner.missing_hooks:
            from .norm_quant import plan_norms

            plan_norms(planner, self.model, self.config, self._unhooked("norm_quant"))
        if planner.missing_hooks.keys() & {"router", "experts", "block"}:  # it imports them
            return []
        from .block import plan_blocks

        return plan_blocks(planner, self.model, self.config, self.gather, self._unhooked("block"))

    def _unhooked(self, operator: str) -> str | None:
        switched_off = POLICY.switched_off(operator, self.planner.settings, os.environ)
        return switched_off or self.planner.missing_hooks.get(operator) or self.aside

    def _record(self, operator: str, name: str, plan: Any) -> None:
        entry = attempt(self.planner, f"the {operator}", lambda _: plan())
        if isinstance(entry, str):
            entry = left_to_engine(operator, "layer", entry)
        self.entries[name] = entry

    def _router(self, name: str, layer: Any) -> Entry:
        router, config = layer.router, layer.moe_config
        experts = config.num_logical_experts  # without EPLB's redundant ones
        reason = self._unhooked("router")
        if "router" in self.planner.missing_hooks:
            return left_to_engine("router", router_shape(router, experts), str(reason))
        from .router import leave, plan_router

        def plan(gather: Gather) -> Entry | str:
            if reason or layer.routed_experts.quant_method.is_monolithic:
                return reason or MONOLITHIC
            race = name, config.router_logits_dtype
            return plan_router(self.planner, router, experts, self.where, self.config, gather, race)

        entry = attempt(self.planner, "the router", plan, self.gather)
        return leave(router, experts, entry) if isinstance(entry, str) else entry

    def _experts(self, name: str, layer: Any) -> Entry:
        routed = layer.routed_experts
        if not (reason := self._unhooked("experts")):
            from .experts_choice import enter, report_entry

            enter(self.planner, name, routed)
            if entry := report_entry(routed):
                return entry
        shape = str(experts_problem(routed.moe_config))
        return left_to_engine("experts", shape, reason or OTHER_FORMAT)

    def _linears(self) -> None:
        if not (reason := self._unhooked("linear")):
            from .linear import RocmMoeLinearKernel

            for layer, kernel in RocmMoeLinearKernel.loaded.items():
                kernel.enter(layer)
        for layer in self.model.modules():
            kernel, name = linear_kernel(layer), getattr(layer, "prefix", None)
            if kernel is not None and name and name not in self.entries:
                self._record("linear", name, functools.partial(self._linear, kernel, reason))

    def _linear(self, kernel: Any, reason: str | None) -> Entry:
        chosen = f"vLLM chose {type(kernel).__name__} (--linear-backend, VLLM_DISABLED_KERNELS)"
        reason = reason or linear_refusal(kernel.config, self.config) or chosen
        return left_to_engine("linear", "{}x{}".format(*kernel.config.weight_shape), reason)
