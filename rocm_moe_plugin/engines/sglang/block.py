"""Serving an MoE block's gate, router and experts in one call.

Each model has its own code round these three, for its shared expert, streams and all-reduce. That
code stays. For a batch that is ours, the gate and the router hand on a `Deferred` in place of
their results, and the experts' call does all the work.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput

from ...block.case import block_margins
from ...block.dispatch import LayerWeights, MoeWeights, run_moe
from ...block.operator import MOE
from ...forecast import fusion_rules
from ...forecast.fusion_rules import Block, Part, Parts
from ...models.families import served_family
from ...planning.selection import ENGINE
from ...runtime.tensors import dtype_name
from .. import skipped_code
from ..addresses import Addresses
from ..discovery import Found, Planned
from ..patches import Patch, applied, set_on, wrap
from ..planner import Gather, Planner
from ..plans import PLANS, step_now
from . import compat, expert_formats, policy
from .experts_op import ServedExperts
from .hooks import Wrappers
from .protocols import Runner
from .server_facts import architecture, compute_device

# Nothing but the router reads their logits, and nothing but the experts their picks.
_MODULES = ("DeepseekV2MoE", "Glm4MoeSparseMoeBlock", "GraniteMoeMoE", "MiniMaxM2MoE")
_in_piecewise_graph = compat.in_piecewise_graph()


def wrappers(planner: Planner) -> Wrappers:
    """Return no wrapper, since only loaded layers are changed."""
    return {}


def find(planner: Planner, runner: Runner, off: str | None) -> Iterator[Found]:
    """Yield a model's blocks. `off` is why none is to be fused."""
    for name, module in () if runner.is_draft_worker else runner.model.named_modules():
        if type(module).__name__ in _MODULES:
            plan = functools.partial(_plan, planner, runner, name, module, off)
            yield Found(MOE.name, name, fusion_rules.SHAPE, plan)


def _plan(
    planner: Planner, runner: Runner, name: str, module: Any, off: str | None, gather: Gather
) -> Planned | str | None:
    """Return a block's plan, or why its layers run apart, or None if its family is never fused."""
    if not served_family(architecture(runner), runner.model_config.hf_text_config).fused_gate:
        return None
    if planner.is_guest:
        off = off or skipped_code.unread(skipped(module), compat.READ_CODE)
    posed = off or _refusal(module) or _pose(planner, module)
    if isinstance(posed, str):
        return posed
    decision = planner.plan(MOE, posed.problem, posed.kernel, compute_device(runner), gather)
    block = ServedBlock(module, posed, decision.key)
    planner.enter(decision, name, block.bind, compared=block.bind_module, margin=block.margins)
    return decision.entry, block


def skipped(module: Any) -> Iterator[skipped_code.Skipped]:
    """Yield SGLang's functions that a fused call skips, or that are handed a `Deferred`."""
    yield module, "forward|forward_normal.*"
    yield type(module.topk), "forward_(cuda|hip|native)"
    yield topk, "select_experts|_post_process_topk_ids"
    yield module.experts, "forward|forward_impl|run_moe_core"
    yield module.experts.dispatcher, "dispatch"


def _refusal(module: Any) -> str | None:
    is_deepseeks = type(module).__name__ == "DeepseekV2MoE"
    if is_deepseeks and compat.read(module.gate, "e_score_correction_bias_vl") is not None:
        return "image tokens have a bias of their own"
    return policy.block_refusal(module.experts.moe_ep_size)


def _pose(planner: Planner, module: Any) -> Block | str:
    experts = module.experts.quant_method.apply
    parts = Parts(
        getattr(module.topk.topk_config, "rocm_moe_part", None),
        Part(experts.problem, PLANS[experts.key]) if isinstance(experts, ServedExperts) else None,
        gate_dtype=dtype_name(module.gate.weight.dtype),
    )
    if isinstance(block := fusion_rules.block_problem(parts, planner.settings), str):
        return block
    return fusion_rules.rescaled(block, experts.scale, shared_too=True)


class Deferred(NamedTuple):
    """In place of logits. It is no tensor, so that any other reader fails, and loudly."""

    hidden_states: torch.Tensor | None = None


class ServedBlock:
    """Sends each call to the fused kernels or to the block's own layers, by its batch size."""

    def __init__(self, module: Any, block: Block, key: str) -> None:
        self.module, self.problem, self.key = module, block.problem, key
        self.experts: ServedExperts = module.experts.quant_method.apply
        self.gate, self.topk = module.gate.forward, module.topk.forward
        self.gate_is_a_linear = isinstance(module.gate, LinearBase)  # which returns a pair
        config = module.topk.topk_config
        self._layer = LayerWeights(Addresses(module, lambda: config.correction_bias), self._weights)

    def attach(self) -> Any:
        """Take the three layers' calls, unless no batch is ours. Returns the experts, if it did."""
        if PLANS[self.key].backends == {ENGINE}:
            return None
        for patch in self._patches():
            patch.apply()
        return self.module.experts

    def _patches(self) -> list[Patch]:
        return [
            set_on(self.module.gate, "forward", self._gate),
            set_on(self.module.topk, "forward", self._topk),
            set_on(self.module.experts.quant_method, "apply", self._experts),
        ]

    def _gate(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        traced = torch.compiler.is_compiling() or _in_piecewise_graph()
        if traced or step_now(self.key, x.shape[0]).backend == ENGINE:
            return self.gate(x, *args, **kwargs)
        return (Deferred(), None) if self.gate_is_a_linear else Deferred()

    def _topk(self, x: torch.Tensor, logits: Any, **kwargs: Any) -> Any:
        if isinstance(logits, Deferred):
            return topk.StandardTopKOutput(None, None, Deferred(x))
        return self.topk(x, logits, **kwargs)

    def _experts(self, layer: Any, dispatch_output: Any) -> Any:
        if isinstance(logits := dispatch_output.topk_output.router_logits, Deferred):
            return StandardCombineInput(hidden_states=self.run(logits.hidden_states))
        return self.experts(layer, dispatch_output)

    def run(self, x: Any) -> torch.Tensor:
        """Return the experts' sum for the tokens x, and leave x as it is."""
        step, config = step_now(self.key, x.shape[0]), self.module.topk.topk_config
        if step.backend != ENGINE:
            return run_moe(step.backend, x, self._layer, self.problem.routing, None, step.launch)
        logits = self.gate(x.to(self.module.gate.weight.dtype))
        logits = logits[0] if self.gate_is_a_linear else logits
        picks = topk.select_experts(x, logits, config, layer_id=0)
        return self.experts.run(x, picks.topk_weights, picks.topk_ids)

    def _weights(self) -> MoeWeights:
        layer, p = self.module.experts, self.problem.experts
        bias = self.module.topk.topk_config.correction_bias
        w13, w2 = self.experts.weights()
        return MoeWeights(
            self.module.gate.weight.data,
            None if bias is None else bias.data,
            w13,
            w2,
            None,
            None,
            p.activation,
            *expert_formats.biases(layer),
        )

    def bind(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return a call for the race."""
        return functools.partial(self.run, x)

    def bind_module(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return a call of the model's own module, untouched if the plan is all SGLang's.

        It leaves out the all-reduce, since other ranks are busy with other layers.
        """

        def call() -> torch.Tensor:
            patches = [wrap(GroupCoordinator, "all_reduce", lambda _, group, summand: summand)]
            patches += self._patches() if PLANS[self.key].backends != {ENGINE} else ()
            with applied(patches):
                return self.module(x.clone())  # SGLang's experts may write over their input

        return call

    def margins(self, x: torch.Tensor) -> torch.Tensor:
        return block_margins(x, self._weights(), self.problem.routing)
