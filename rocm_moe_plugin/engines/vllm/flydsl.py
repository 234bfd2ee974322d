"""INT4 experts under `--moe-backend flydsl`, whose method has no class of experts to replace.

vLLM lays the weights out, and keeps every call that the plan does not give to ours.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from ...experts.dispatch import run_experts
from ...experts.operator import EXPERTS
from ...experts.problem import ExpertsProblem
from ...formats.spec import FLYDSL, WeightFormat
from ...formats.weight import Weight, view_weight
from ...planning.selection import ENGINE
from ..bypass import Mixed, Seam, offer
from ..planner import Planner
from ..plans import PLANS, step_now
from . import compat, policy
from .layer_facts import compute_device, experts_problem, fused_shared_experts, is_resident

METHOD = "CompressedTensorsW4A16FlydslMoEMethod"


def refusal(layer: Any, spec: WeightFormat) -> str | None:
    """Return why a layer is not raced: mostly, what vLLM's FlyDSL kernel would ignore."""
    config = layer.moe_config
    if layer.apply_router_weight_on_input:
        return policy.NOT_ON_FLYDSL.format("routing weights on the input")
    problem, shared = experts_problem(config, spec), fused_shared_experts(config)
    return policy.flydsl_refusal(problem, config.dp_size, shared, compat.version().release)


def plan(planner: Planner, method: Any, spec: WeightFormat) -> None:
    """Plan a layer, and have its method follow the plan if any call may come to be ours."""
    config = method.moe
    problem, where = experts_problem(config, spec), compute_device(torch.device(config.device))
    decision = planner.plan(EXPERTS, problem, policy.FLYDSL_KERNEL, where)
    config.rocm_moe_entry, config.rocm_moe_decision = decision.entry, decision
    if decision.race:
        method.__class__ = _raced_class(method.__class__, problem, decision.key)


def weights(layer: Any, p: ExpertsProblem) -> list[Weight]:
    """Return views of w13 and w2, whose parameters vLLM has flattened."""
    values = layer.w13_weight_packed, layer.w2_weight_packed
    scales = layer.w13_weight_scale, layer.w2_weight_scale
    return [
        view_weight(
            p.format,
            {"data": data.view(p.experts, n, -1), "scale": scale.view(p.experts, n, -1)},
            FLYDSL,
        )
        for data, scale, (n, _) in zip(values, scales, p.shapes, strict=True)
    ]


@functools.cache
def _raced_class(stock: type, problem: ExpertsProblem, key: str) -> type:
    fields = {"stock": stock, "problem": problem, "key": key}
    return type(stock.__name__, (RacedMethod, stock), fields)  # vLLM's loaders go by the name


class RacedMethod(FusedMoEMethodBase, Mixed):
    """Sends each call to the kernel that the plan has for its batch size."""

    stock: Any
    problem: ExpertsProblem
    key: str

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        step = step_now(self.key, x.shape[0])
        if self.notify:
            self.notify(step.backend == ENGINE)
        if step.backend == ENGINE:
            return self.stock.apply(
                self, layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input
            )
        w13, w2 = weights(layer, self.problem)
        picks = topk_weights.float(), topk_ids.int()
        return run_experts(step.backend, x, None, w13, w2, *picks, None, None, step.launch)

    def enter_race(self, planner: Planner, name: str, layer: Any) -> None:
        """Offer the loaded layer to the start-up race."""

        def bind(cls: Any, *batch: torch.Tensor) -> Callable[[], torch.Tensor]:
            return functools.partial(cls.apply, self, layer, *batch, None, None)

        def unwrap_if_lost() -> None:
            if PLANS[self.key].backends == {ENGINE}:
                self.__class__ = self.stock

        if is_resident(layer.w13_weight_packed):
            offer(layer, self.key, self, Seam(self, "apply", self.stock.apply.__get__(self)))
            layer._ensure_moe_quant_config_init()  # as vLLM does before the layer's first call
            ours, stock = (functools.partial(bind, cls) for cls in (type(self), self.stock))
            planner.enter(
                self.moe.rocm_moe_decision, name, ours, stock=stock, settled=unwrap_if_lost
            )
