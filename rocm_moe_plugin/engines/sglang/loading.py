"""The hook on loading a model: verify the other hooks, plan every layer, and report."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from torch import distributed

from ...planning.report import Entry, left_to_engine
from .. import bypass
from ..discovery import Found, attempt, finish, plan_layers
from ..patches import Patch
from ..planner import Gather, Planner, warn_or_raise
from ..plans import follow_captures
from ..sample_race import loading
from . import compat, model_load, policy, weights
from .hooks import Hook, Wrappers, adapter, stand_down_if_unapplied
from .protocols import Runner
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
    runner: Runner,
) -> None:
    stand_down_if_unapplied(planner, hooks)
    token = model_load.current.set(this := model_load.ModelLoad(planner, runner))
    try:
        with loading(planner, this.gather):
            load(runner)
    finally:
        model_load.current.reset(token)
    finish(planner, functools.partial(_start_up, this, hooks))


def _start_up(this: model_load.ModelLoad, importable: Collection[str]) -> None:
    """Plan, race and report a runner's loaded layers."""
    planner, runner, model = this.planner, this.runner, _Model(this, importable)
    # EPLB is recording already, and takes a call outside any layer for a call of all of them.
    with get_global_expert_distribution_recorder().disable_this_region():
        fused = plan_layers(planner, model.discover(), this.gather)
        model.warn_of_faults()
        planner.race(this.gather)
    model.give_back_losers(needed=[served.attach() for served in fused])
    bypass.link(runner.model)
    attempt(planner, "graph capture", lambda _: follow_captures(compat.tp_group()))
    weights.settle_exports(runner, this.gather, built_otherwise=this.built_otherwise)

    placed = attempt(planner, "the report's rank", lambda _: _place(runner))
    planner.report.rank, logs = (
        (distributed.get_rank(), True) if isinstance(placed, str) else placed
    )
    planner.publish(log=logs)


def _place(runner: Runner) -> tuple[int, bool]:
    """Return this rank's number over all replicas, and whether it is the first of its group."""
    rank = replica(runner) * distributed.get_world_size() + distributed.get_rank()
    return rank, compat.tp_group().rank_in_group == 0


class _Model:
    """A loaded model, and the faults of SGLang's that were found in it.

    An operator's module is imported only if SGLang has the seams that it imports.
    """

    def __init__(self, load: model_load.ModelLoad, importable: Collection[str]) -> None:
        self._load, self._planner, self.off = load, load.planner, load.off
        self._importable = importable
        self._layers: dict[str, list[Any]] = {"router": [], "experts": [], "linear": []}
        self._notes: dict[str, str] = {}  # by layer, on a fault of SGLang's
        self._unrepaired: dict[str, str] = {}  # operator: the fault of SGLang's that remains

    def discover(self) -> Iterator[Found]:
        """Yield the layers, in the same order on all ranks that share tokens."""
        planner, runner, hooked = self._planner, self._load.runner, self._importable
        planner.host(compute_device(runner))
        if {"linear", "norm_quant"}.issubset(hooked):  # before the linears enter the race
            yield from adapter("norm_quant", self._planner).find(
                planner, runner, self.off["norm_quant"]
            )
        for path, layer in runner.model.named_modules():
            name = f"draft.{path}" if runner.is_draft_worker else path
            if isinstance(layer, TopK):
                plan = functools.partial(self._router, layer, name)
                yield Found("router", name, type(layer).__name__, plan)
            elif hasattr(layer, "tid2eid"):
                yield self._found("router", _hash_router, layer, name)
            elif isinstance(layer, FusedMoE):
                block = runner.model.get_submodule(path.rpartition(".")[0])
                yield self._found("experts", self._experts, layer, name, block)
            elif method := weights.block_fp8_method(layer):
                yield self._found("linear", self._linear, layer, name, method)
        if {"router", "experts", "block"}.issubset(hooked):
            yield from adapter("block", self._planner).find(planner, runner, self.off["block"])

    def warn_of_faults(self) -> None:
        """Note each of SGLang's faults in the report, and warn of those that remain."""
        planner, entries = self._planner, self._planner.report.layers
        for name, note in self._notes.items():
            entries[name] = replace(entries[name], notes=(*entries[name].notes, note))
        for operator, fault in self._unrepaired.items():
            warn_or_raise(
                planner.settings, f"wrong results ahead, as {self.off[operator]}: {fault}"
            )

    def give_back_losers(self, needed: Container[Any]) -> None:
        """Unhook each layer whose batches are all SGLang's, but those `needed` by fused layers."""
        for operator, layers in self._layers.items():
            if layers:
                adapter(operator, self._planner).give_back_losers(
                    [it for it in layers if it not in needed]
                )

    def _found(
        self,
        operator: str,
        step: Callable[..., Entry | str],
        layer: Any,
        name: str,
        *arguments: Any,
    ) -> Found:
        """Return a layer that gets back to SGLang if its step raises, but for a repair.

        A step enters the race last, since that cannot be undone.
        """

        def undo(reason: str) -> None:
            if operator != "router" and operator in self._importable:
                adapter(operator, self._planner).give_back(layer)

        return Found(
            operator, name, type(layer).__name__, lambda _: step(layer, name, *arguments), undo
        )

    def _router(self, layer: Any, name: str, _: Gather) -> Entry | str:
        if "router" not in self._importable:
            return self.off["router"] or ""
        from .router import plan_router

        self._layers["router"].append(layer)
        load = self._load  # it gathers for itself, to change the layer only once all ranks agree
        return plan_router(load.planner, load.runner, layer, load.gather, name, self.off["router"])

    def _experts(self, layer: Any, name: str, block: Any) -> Entry | str:
        if self._planner.is_guest and not self.off["experts"]:
            self._layers["experts"].append(layer)
            return adapter("experts", self._planner).plan_experts(self._load, layer, name)
        if "experts" in self._importable and not self._planner.is_guest:
            from . import experts

            scales_twice = experts.scales_twice(layer, block)
            if scales_twice and self._may_repair("experts", name, SCALED_TWICE):
                layer.moe_runner_config.routed_scaling_factor = None
            if not self.off["experts"]:
                self._layers["experts"].append(layer)
                return experts.plan_experts(self._load, layer, name)
        shape = f"{layer.num_local_experts} experts"
        return left_to_engine("experts", shape, self.off["experts"] or "")

    def _linear(self, layer: Any, name: str, method: Any) -> Entry | str:
        if self._planner.is_guest and not self.off["linear"]:
            self._layers["linear"].append(layer)
            return adapter("linear", self._planner).plan_linear(self._load, layer, name)
        if "linear" in self._importable and not self._planner.is_guest:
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
        """Return whether to repair a fault of SGLang's: always, unless the user said off."""
        may = self._planner.settings.mode(operator) != "off"
        if not may:
            self._unrepaired[operator] = fault
        self._notes[layer] = f"{'repaired' if may else 'not repaired'}: {fault}"
        return may


def _hash_router(layer: Any, name: str) -> Entry:
    return left_to_engine("router", f"top-{layer.topk}", policy.HASH_ROUTER)
