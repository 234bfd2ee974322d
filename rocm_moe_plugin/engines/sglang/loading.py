"""The hook on loading a model: verify the other hooks, plan every layer, and report."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from torch import distributed

from ...planning.report import Entry, left_to_engine
from ..attempt import attempt
from ..patches import Patch
from ..planner import Planner, warn_or_raise
from . import compat, model_load, policy, weights
from .hooks import Hook, Wrappers, stand_down_if_unapplied
from .server_facts import compute_device, replica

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

    fused: list[Any] = []
    if hooks.keys() >= {"linear", "norm_quant"}:  # before the linears enter the race
        from .norm_quant import plan_norms

        fused += plan_norms(planner, runner, this.off["norm_quant"])
    (survey := _Survey(this, importable=hooks)).run()
    if hooks.keys() >= {"router", "experts", "block"}:
        from .block import plan_blocks

        fused += plan_blocks(planner, runner, this.gather, this.off["block"])
    # EPLB is recording already, and takes a call outside any layer for a call of all of them.
    with get_global_expert_distribution_recorder().disable_this_region():
        planner.race(this.gather)
    survey.give_back_losers(needed=[served.attach() for served in fused])
    weights.settle_exports(runner, this.gather, built_otherwise=this.built_otherwise)

    placed = attempt(planner, "the report's rank", lambda _: _place(runner))
    planner.report.rank, logs = (
        (distributed.get_rank(), True) if isinstance(placed, str) else placed
    )
    planner.publish(log=logs)


def _place(runner: Any) -> tuple[int, bool]:
    """Return this rank's number over all replicas, and whether it is the first of its group."""
    rank = replica(runner) * distributed.get_world_size() + distributed.get_rank()
    return rank, compat.tp_group().rank_in_group == 0


class _Survey:
    """One pass over a loaded model: plans its routers and experts, and reports every layer.

    An operator's module is imported only if SGLang has the seams that it imports.
    """

    def __init__(self, load: model_load.ModelLoad, importable: Container[str]) -> None:
        self._load, self._planner, self.off = load, load.planner, load.off
        self._importable = importable
        self._layers: dict[str, list[Any]] = {"router": [], "experts": [], "linear": []}
        self._notes: dict[str, str] = {}  # by layer, on a fault of SGLang's
        self._unrepaired: dict[str, str] = {}  # operator: the fault of SGLang's that remains

    def run(self) -> None:
        """Ranks that share tokens hold the same routers in the same order, as gathering needs."""
        planner, runner = self._planner, self._load.runner
        planner.host(compute_device(runner))
        for path, layer in runner.model.named_modules():
            name = f"draft.{path}" if runner.is_draft_worker else path
            if isinstance(layer, TopK):
                entry = self._router(layer, name)
            elif hasattr(layer, "tid2eid"):
                entry = self._try("router", _hash_router, layer)
            elif isinstance(layer, FusedMoE):
                block = runner.model.get_submodule(path.rpartition(".")[0])
                entry = self._try("experts", self._experts, layer, name, block)
            elif method := weights.block_fp8_method(layer):
                entry = self._try("linear", self._linear, layer, name, method)
            else:
                continue
            if note := self._notes.get(name):
                entry = replace(entry, notes=(*entry.notes, note))
            planner.report.layers[name] = entry
        for operator, fault in self._unrepaired.items():
            warn_or_raise(
                planner.settings, f"wrong results ahead, as {self.off[operator]}: {fault}"
            )

    def give_back_losers(self, needed: Container[Any]) -> None:
        """Unhook each layer whose batches are all SGLang's, but those `needed` by fused layers."""
        for operator, layers in self._layers.items():
            if layers:
                _adapter(operator).give_back_losers([it for it in layers if it not in needed])

    def _try(self, operator: str, step: Callable[..., Entry], layer: Any, *arguments: Any) -> Entry:
        """Return a step's entry. If it raises, undo what we did to the layer, but for a repair.

        A step enters the race last, since that cannot be undone.
        """
        entry = attempt(self._planner, f"the {operator}", lambda _: step(layer, *arguments))
        if not isinstance(entry, str):
            return entry
        if operator != "router" and operator in self._importable:
            _adapter(operator).give_back(layer)
        return left_to_engine(operator, type(layer).__name__, entry)

    def _router(self, layer: Any, name: str) -> Entry:
        if "router" not in self._importable:
            return left_to_engine("router", type(layer).__name__, self.off["router"] or "")
        from .router import plan_router

        self._layers["router"].append(layer)
        load = self._load
        return plan_router(load.planner, load.runner, layer, load.gather, name, self.off["router"])

    def _experts(self, layer: Any, name: str, block: Any) -> Entry:
        if "experts" in self._importable:
            from . import experts

            scales_twice = experts.scales_twice(layer, block)
            if scales_twice and self._may_repair("experts", name, SCALED_TWICE):
                layer.moe_runner_config.routed_scaling_factor = None
            if not self.off["experts"]:
                self._layers["experts"].append(layer)
                return experts.plan_experts(self._load, layer, name)
        shape = f"{layer.num_local_experts} experts"
        return left_to_engine("experts", shape, self.off["experts"] or "")

    def _linear(self, layer: Any, name: str, method: Any) -> Entry:
        if "linear" in self._importable:
            from . import linear

            misread = getattr(layer, "rocm_moe_misread", False) or linear.is_misread(method, layer)
            if misread and self._may_repair("linear", name, MISREAD):
                linear.repair(layer, method)
            if hasattr(layer, "rocm_moe_entry"):
                self._layers["linear"].append(layer)
                linear.serve(self._planner, layer, name)
                return layer.rocm_moe_entry
        reason = self.off["linear"] or "the model has a method of its own"
        return left_to_engine("linear", "x".join(map(str, layer.weight.shape)), reason)

    def _may_repair(self, operator: str, layer: str, fault: str) -> bool:
        """A fault of SGLang's is repaired even where we stand aside, unless the user said off."""
        may = self._planner.settings.mode(operator) != "off"
        if not may:
            self._unrepaired[operator] = fault
        self._notes[layer] = f"{'repaired' if may else 'not repaired'}: {fault}"
        return may


def _hash_router(layer: Any) -> Entry:
    return left_to_engine("router", f"top-{layer.topk}", policy.HASH_ROUTER)


def _adapter(operator: str) -> Any:
    return import_module(f".{operator}", __package__)
