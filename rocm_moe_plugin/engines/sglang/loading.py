"""The hook on loading a model: verify the other hooks, plan every layer, and report."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from torch import distributed

from ...report import Entry, left_to_engine
from ..patches import Patch
from ..planner import Gather, Planner, alone, warn_or_raise
from . import model_load, policy
from .hooks import Hook, Wrappers, stand_down_if_unapplied
from .server_facts import compute_device, option, replica, tp_group
from .weights import block_fp8_method, is_served, lay_out

MISREAD = "SGLang's aiter kernel would read this plain weight as a shuffled one"
SCALED_TWICE = "SGLang would apply the routed scale twice, here and in the model"


def wrappers(planner: Planner, hooks: Mapping[str, list[Hook | Patch]]) -> Wrappers:
    target = "sglang.srt.model_executor.model_runner.ModelRunner.load_model"
    return {target: functools.partial(_load_model, planner, hooks)}


def _load_model(
    planner: Planner,
    hooks: Mapping[str, list[Hook | Patch]],
    load: Callable[[Any], None],
    runner: Any,
) -> None:
    stand_down_if_unapplied(planner, hooks)
    token = model_load.current.set(this := model_load.ModelLoad(planner, runner))
    try:
        load(runner)
    finally:
        model_load.current.reset(token)
    # Last, so that whatever a loader derives from the weights, it derives from plain ones.
    lay_out(runner.model)

    norms: list[Any] = []
    if hooks.keys() >= {"linear", "norm_quant"}:  # before the linears enter the race
        from .norm_quant import plan_norms

        norms = plan_norms(planner, runner, this.off["norm_quant"])
    _Survey(this, importable=hooks).run()
    blocks = []
    if hooks.keys() >= {"router", "experts", "block"}:
        from .block import plan_blocks

        blocks = plan_blocks(planner, runner, _gather_for(runner), this.off["block"])
    planner.race(_gather_for(runner))
    for served in (*blocks, *norms):
        served.attach()
    planner.report.rank = replica(runner) * distributed.get_world_size() + distributed.get_rank()
    planner.publish(log=tp_group().rank_in_group == 0)


class _Survey:
    """One pass over a loaded model: plans its routers and experts, and reports every layer.

    An operator's module is imported only if SGLang has the seams that it imports.
    """

    def __init__(self, load: model_load.ModelLoad, importable: Container[str]) -> None:
        self._planner, self._runner, self.off = load.planner, load.runner, load.off
        self._importable = importable
        self._unrepaired: dict[str, str] = {}  # operator: the fault of SGLang's that remains

    def run(self) -> None:
        """Ranks that share tokens hold the same routers in the same order, as gathering needs."""
        planner, runner = self._planner, self._runner
        planner.host(compute_device(runner))
        for path, layer in runner.model.named_modules():
            name = f"draft.{path}" if runner.is_draft_worker else path
            if isinstance(layer, TopK):
                entry = self._router(layer, name)
            elif hasattr(layer, "tid2eid"):
                entry = left_to_engine("router", f"top-{layer.topk}", policy.HASH_ROUTER)
            elif isinstance(layer, FusedMoE):
                entry = self._experts(
                    layer, name, runner.model.get_submodule(path.rpartition(".")[0])
                )
            elif method := block_fp8_method(layer):
                entry = self._linear(method, layer, name)
            else:
                continue
            planner.report.layers[name] = entry
        for operator, fault in self._unrepaired.items():
            warn_or_raise(
                planner.settings, f"wrong results ahead, as {self.off[operator]}: {fault}"
            )

    def _router(self, layer: Any, name: str) -> Entry:
        if reason := self.off["router"]:
            return left_to_engine("router", f"top-{layer.topk_config.top_k}", reason)
        from .router import plan_router

        gather = _gather_for(self._runner)
        return plan_router(self._planner, self._runner, layer.topk_config, gather, name)

    def _experts(self, layer: Any, name: str, block: Any) -> Entry:
        entry = left_to_engine(
            "experts", f"{layer.num_local_experts} experts", self.off["experts"] or ""
        )
        if "experts" not in self._importable:
            return entry
        from . import experts

        if not self.off["experts"]:
            entry = experts.plan_experts(self._planner, self._runner, layer, name)
        if not experts.scales_twice(layer, block):
            return entry
        if self._may_repair("experts", SCALED_TWICE):
            layer.moe_runner_config.routed_scaling_factor = None
        return self._noted(entry, SCALED_TWICE)

    def _linear(self, method: Any, layer: Any, name: str) -> Entry:
        reason = self.off["linear"] or "the model has a method of its own"
        unplanned = left_to_engine("linear", "x".join(map(str, layer.weight.shape)), reason)
        entry = getattr(layer, "rocm_moe_entry", unplanned)
        if "linear" not in self._importable:
            return entry
        from . import linear

        linear.enter_race(self._planner, layer, name)
        if not (getattr(layer, "rocm_moe_misread", False) or linear.is_misread(method, layer)):
            return entry
        if not is_served(layer) and self._may_repair("linear", MISREAD):
            linear.repair(method)
        return self._noted(entry, MISREAD)

    def _may_repair(self, operator: str, fault: str) -> bool:
        """A fault of SGLang's is repaired even where we stand aside, unless the user said off."""
        if self._planner.settings.mode(operator) == "off":
            self._unrepaired[operator] = fault
        return operator not in self._unrepaired

    def _noted(self, entry: Entry, fault: str) -> Entry:
        outcome = "not repaired" if entry.operator in self._unrepaired else "repaired"
        return replace(entry, notes=(*entry.notes, f"{outcome}: {fault}"))


def _gather_for(runner: Any) -> Gather:
    """A rank that joins an elastic deployment loads alone, and would wait for ever to gather."""
    return alone if option(runner, "elastic_ep_backend") else _gather


def _gather(own: Any) -> list[Any]:
    group = tp_group()
    heard = [own] * group.world_size
    if group.world_size > 1:
        distributed.all_gather_object(heard, own, group=group.cpu_group)
    return heard
