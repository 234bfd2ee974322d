"""Serving a whole MoE block, from the gate to the sum with the shared expert, in one call.

The block is planned after its layers, reads the weights as they have laid them out, and races
them. Only if it is to serve some batch size is the model changed, before vLLM traces it.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context, override_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ...block.case import block_margins
from ...block.dispatch import LayerWeights, MoeWeights, run_moe
from ...block.operator import MOE
from ...forecast import fusion_rules
from ...forecast.fusion_rules import Block, Part, Parts
from ...formats.spec import BLOCK_FP8
from ...formats.weight import Weight
from ...models.families import served_family
from ...planning.selection import ENGINE
from ...runtime.tensors import dtype_name
from .. import skipped_code
from ..addresses import Addresses
from ..discovery import Found, Planned
from ..patches import Patch, applied, require, set_on
from ..planner import Gather, Planner
from ..plans import PLANS, step_now
from . import cache_key, compat, options, policy, weights
from .experts_kernel import as_weight, experts_weights, local_ids
from .flydsl import RacedMethod
from .layer_facts import (
    compute_device,
    correction_bias,
    is_resident,
    routing_of,
    values_name,
)
from .loaded_experts import served_experts
from .protocols import VllmConfig
from .release import READ_CODE
from .router import padding_mask
from .served_linear import served_linear

# Their forward is the gate, if the runner does not hold it, and then the runner.
_MODULES = ("DeepseekV2MoE", "Glm4MoE", "GraniteMoeMoE", "MiniMaxM2MoE")


def patches(planner: Planner) -> list[Patch]:
    """Return no patch, since only loaded layers are changed. Raises if vLLM lacks a seam."""
    for name in "_forward_impl", "_select_forward":
        require(MoERunner, name)
    return []


def find(planner: Planner, model: Any, vllm_config: VllmConfig, off: str | None) -> Iterator[Found]:
    """Yield a model's blocks. `off` is why none is to be fused."""
    config = vllm_config.model_config
    if served_family(config.architecture, config.hf_text_config).fused_gate:
        for name, module in model.named_modules():
            if type(module).__name__ in _MODULES:
                plan = functools.partial(_plan, planner, name, module, vllm_config, off)
                yield Found(MOE.name, name, fusion_rules.SHAPE, plan)


def _plan(
    planner: Planner,
    name: str,
    module: Any,
    vllm_config: VllmConfig,
    off: str | None,
    gather: Gather,
) -> Planned | str:
    if planner.is_guest:
        off = off or skipped_code.unread(skipped(module), READ_CODE)
    if isinstance(posed := off or _refusal(module, vllm_config) or _pose(planner, module), str):
        return posed
    where = compute_device(module.gate.weight.device)
    decision = planner.plan(MOE, posed.problem, posed.kernel, where, gather)
    block = ServedBlock(module, posed, decision.key, vllm_config)
    if is_resident(block.weights().w13.data):
        planner.enter(
            decision,
            name,
            block.bind,
            compared=block.bind_module,
            margin=block.margins,
            stock=block.bind_stock,
        )
    return decision.entry, block


def skipped(module: Any) -> Iterator[skipped_code.Skipped]:
    """Yield vLLM's functions that a fused call skips or counts on, but for kernels' launches."""
    runner = module.experts
    yield module, "forward"
    yield runner, "forward|_select_forward|_forward_impl|_apply_quant_method"
    yield runner, "_maybe_(dispatch|combine|apply_shared_experts|apply_routed_scale_to_output)"
    yield runner.router, "_?select_experts"
    yield runner.routed_experts, "forward_modular"
    if _shared(module):
        yield module.shared_experts, "forward"


def _refusal(module: Any, vllm_config: VllmConfig) -> str | None:
    runner, parallel = module.experts, module.experts.moe_config.moe_parallel_config
    for part, plain in (runner, MoERunner), (runner.routed_experts, RoutedExperts):
        if type(part) is not plain:
            return f"the model runs it through its own {type(part).__name__}"
    if parallel.dp_size > 1 or parallel.pcp_size > 1 or runner.moe_config.is_sequence_parallel:
        return fusion_rules.EXCHANGED
    if parallel.enable_eplb:
        return options.EPLB
    if compat.records_routing(vllm_config) or runner.router.capture_fn is not None:
        return options.RECORDED
    if vllm_config.lora_config:
        return options.LORA
    gate = module.gate
    if gate.bias is not None or gate.weight.element_size() < 2:
        return "its gate is quantised or has a bias"
    if gate.weight.shape[1] != runner.moe_config.hidden_dim:
        return "vLLM pads the experts' input"
    inner = module.shared_experts.modules() if _shared(module) else ()
    if reason := skipped_code.hooked([gate, *inner]):
        return reason
    return policy.block_refusal(dtype_name(runner.moe_config.in_dtype), bool(_shared(module)))


def _shared(module: Any) -> list[Any]:
    """Return the shared expert's two linears, if the block has one."""
    mlp = module.shared_experts if module.experts._shared_experts else None
    return [] if mlp is None else [mlp.gate_up_proj, mlp.down_proj]


def _pose(planner: Planner, module: Any) -> Block | str:
    runner, experts = module.experts, served_experts(module.experts.routed_experts)
    router = getattr(runner.router, "rocm_moe_plan", None)
    routed = Part(experts.problem, PLANS[experts.plan]) if experts and experts.is_fusable else None
    if isinstance(method := runner.routed_experts.quant_method, RacedMethod):
        routed = Part(method.problem, PLANS[method.key])
    parts = Parts(
        router and router.part,
        routed,
        [_linear_part(layer) for layer in _shared(module)],
        dtype_name(module.gate.weight.dtype),
    )
    if isinstance(block := fusion_rules.block_problem(parts, planner.settings), str):
        return block
    stacked = block.problem.routing.shared_experts  # then the runner scales their part too
    if stacked != routing_of(runner.router, block.problem.routing.experts).shared_experts:
        return "its router does not pick the fused shared experts"
    return fusion_rules.rescaled(block, runner.routed_scaling_factor, shared_too=bool(stacked))


def _linear_part(layer: Any) -> Part | None:
    served = served_linear(layer)
    return Part(served.problem, PLANS[served.plan]) if served and served.plan else None


class ServedBlock:
    """Sends each call to the fused kernels or to vLLM's runner, by its batch size."""

    def __init__(self, module: Any, block: Block, key: str, vllm_config: VllmConfig) -> None:
        self.module, self.problem, self.key = module, block.problem, key
        self.runner, self.vllm_config = module.experts, vllm_config
        self.stock, self.scale = self.runner._forward_impl, self.runner.routed_scaling_factor
        bias = functools.partial(correction_bias, self.runner.router)
        self._layer = LayerWeights(Addresses(module, bias), self.weights)
        self._unreserved = 0  # the longest unfused batch, until it has been run once

    def attach(self) -> None:
        """Move the gate, the scale and the final add from the traced graph into vLLM's MoE op."""
        if PLANS[self.key].backends == {ENGINE}:
            return
        spans = (s for mode in PLANS[self.key].modes() for s in mode.spans(self.problem.max_tokens))
        self._unreserved = max((m[-1] for m, step in spans if step.backend == ENGINE), default=0)
        for patch in self._patches():
            patch.apply()
        cache_key.traced[self.runner.layer_name] = "fused block"

    def _patches(self) -> Iterator[Patch]:
        runner, one_output = self.runner, types.SimpleNamespace(_shared_experts=None)
        yield set_on(runner, "_forward_impl", self)
        yield set_on(runner, "routed_scaling_factor", 1.0)
        yield set_on(runner, "_forward_entry", MoERunner._select_forward(one_output))
        if runner.gate is None:
            forward = types.MethodType(_forward_without_gate, self.module)
            yield set_on(self.module, "forward", forward)

    def __call__(self, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        step, router = step_now(self.key, x.shape[0]), self.runner.router
        if tokens := self._unreserved:
            # vLLM locks its workspace at the size that its first runs took, and they may be ours.
            self._unreserved = 0
            self._unfused(x.new_zeros(tokens, x.shape[1]))
        if step.backend == ENGINE or router.capture_fn is not None:  # vLLM binds that late
            return self._unfused(x)
        padding = padding_mask(router, x.shape[0])
        return run_moe(step.backend, x, self._layer, self.problem.routing, padding, step.launch)

    def _unfused(self, x: torch.Tensor) -> torch.Tensor:
        result = self._runners_call(x)
        if self.problem.shared_layouts:
            return torch.add(*result, alpha=self.scale)
        return result if self.scale == 1 else result * self.scale

    def _runners_call(self, x: torch.Tensor) -> Any:
        """Return the routed experts' sum, after the shared expert's result if there is one."""
        logits = compat.gate_logits(self.module.gate, x) if self.runner.gate is None else x
        return self.stock(x, logits, x if self.problem.shared_layouts else None)

    def weights(self) -> MoeWeights:
        """Return views of the parameters as they are now: a reload may have replaced them."""
        routed, p = self.runner.routed_experts, self.problem.experts
        experts = routed.quant_method.moe_kernel.fused_experts
        config, layout = experts.quant_config, PLANS[self.key].layout
        values = [getattr(routed, values_name(routed, name)).data for name in ("w13", "w2")]
        w13, w2 = experts_weights(experts, p.format, values, layout)
        shared = list(map(_linear_weight, _shared(self.module), self.problem.shared_layouts or ()))
        return MoeWeights(
            self.module.gate.weight.data,
            correction_bias(self.runner.router),
            w13,
            w2,
            (shared[0], shared[1]) if shared else None,
            local_ids(routed.moe_config, routed.expert_map),
            p.activation,
            config.w1_bias,
            config.w2_bias,
        )

    def bind(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return a call for the race."""
        return self._in_context(self, x)

    def bind_stock(self, x: torch.Tensor) -> Callable[[], Any]:
        """Return vLLM's call without the final add, which its compiler may fuse away."""
        return self._in_context(self._runners_call, x)

    def _in_context(self, run: Callable[[torch.Tensor], Any], x: torch.Tensor) -> Callable[[], Any]:
        with set_forward_context(None, self.vllm_config, num_tokens=len(x)):
            context = get_forward_context()

        def call() -> Any:
            with override_forward_context(context):
                return run(x)

        return call

    def bind_module(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return a call of the model's own module, untouched if the plan is all the engine's.

        It leaves out the all-reduce, since other ranks are busy with other layers.
        """

        def call() -> torch.Tensor:
            patches = [set_on(get_tp_group(), "all_reduce", lambda summand: summand)]
            patches += self._patches() if PLANS[self.key].backends != {ENGINE} else ()
            with applied(patches), set_forward_context(None, self.vllm_config, num_tokens=len(x)):
                get_forward_context().all_moe_layers = None  # or it takes this for the first layer
                return self.module(x)

        return call

    def margins(self, x: torch.Tensor) -> torch.Tensor:
        return block_margins(x, self.weights(), self.problem.routing)


def _linear_weight(layer: Any, layout: str) -> Weight:
    scale = getattr(layer, weights.scale_name(layer))
    return as_weight(BLOCK_FP8, layer.weight.data, scale.data, layout)


def _forward_without_gate(module: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    return module.experts(hidden_states=hidden_states, router_logits=hidden_states)
