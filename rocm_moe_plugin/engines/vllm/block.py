"""Serving a whole MoE block, from the gate to the sum with the shared expert, in one call.

The block is planned after its layers, reads the weights as they have laid them out, and races
them. Only if it is to serve some batch size is the model changed, before vLLM traces it.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ...formats.spec import BLOCK_FP8
from ...formats.weight import Weight
from ...models.families import served_family
from ...moe.dispatch import run_moe
from ...moe.layer import MoeWeights
from ...report import left_to_engine
from ...selection import ENGINE
from ...tensors import dtype_name
from .. import block_policy
from ..block_policy import Block, Part, Parts
from ..patches import Patch, require
from ..planner import PLANS, Gather, Planner
from . import cache_key, policy, weights
from .experts_choice import served_experts
from .experts_kernel import as_weight
from .layer_facts import compute_device, is_resident, linear_kernel, values_name
from .router import correction_bias, padding_mask

# Their forward is the gate, if the runner does not hold it, and then the runner.
_MODULES = ("DeepseekV2MoE", "Glm4MoE", "GraniteMoeMoE", "MiniMaxM2MoE")


def patches(planner: Planner) -> list[Patch]:
    """Return no patch, since only loaded layers are changed. Raises if vLLM lacks a seam."""
    for name in "_forward_impl", "_select_forward":
        require(MoERunner, name)
    return []


def plan_blocks(
    planner: Planner, model: torch.nn.Module, vllm_config: Any, gather: Gather, off: str | None
) -> list[ServedBlock]:
    """Plan a model's blocks and enter them in the race. `off` is why none is to be fused."""
    model_config, blocks = vllm_config.model_config, []
    if not served_family(model_config.architecture, model_config.hf_text_config).fused_gate:
        return []
    for name, module in model.named_modules():
        if type(module).__name__ not in _MODULES:
            continue
        where = compute_device(module.gate.weight.device)
        posed = off or _refusal(module, vllm_config) or _pose(planner, module)
        decision = planner.plan_block(posed, where, gather)
        if isinstance(decision, str):
            planner.report.layers[name] = left_to_engine("block", block_policy.SHAPE, decision)
            continue
        assert isinstance(posed, Block)
        planner.report.layers[name] = decision.entry
        blocks.append(block := ServedBlock(module, posed, decision.key, vllm_config))
        if is_resident(block.weights().w13.data):
            planner.enter(decision, name, block.bind)
    return blocks


def _refusal(module: Any, vllm_config: Any) -> str | None:
    runner, parallel = module.experts, module.experts.moe_config.moe_parallel_config
    if type(runner) is not MoERunner:
        return f"the model runs it through its own {type(runner).__name__}"
    if parallel.dp_size > 1 or parallel.pcp_size > 1 or runner.moe_config.is_sequence_parallel:
        return "tokens are exchanged between ranks after the gate"
    if parallel.enable_eplb:
        return "EPLB maps the router's picks"
    if getattr(vllm_config.model_config, "enable_return_routed_experts", False):
        return "--enable-return-routed-experts records the router's picks"
    if vllm_config.lora_config:
        return "LoRA is enabled"
    gate = module.gate
    if getattr(gate, "bias", None) is not None or gate.weight.element_size() < 2:
        return "its gate is quantised or has a bias"
    if gate.weight.shape[1] != runner.moe_config.hidden_dim:
        return "vLLM pads the experts' input"
    return policy.block_refusal(dtype_name(runner.moe_config.in_dtype), bool(_shared(module)))


def _shared(module: Any) -> list[Any]:
    """Return the shared expert's two linears, if the block has one."""
    mlp = getattr(module, "shared_experts", None)
    return [] if mlp is None else [mlp.gate_up_proj, mlp.down_proj]


def _pose(planner: Planner, module: Any) -> Block | str:
    runner, experts = module.experts, served_experts(module.experts.routed_experts)
    router = getattr(runner.router, "rocm_moe_plan", None)
    parts = Parts(
        router and router.part,
        Part(experts.problem, PLANS[experts.plan]) if experts and not experts.refusal() else None,
        [_linear_part(linear_kernel(layer)) for layer in _shared(module)],
        dtype_name(module.gate.weight.dtype),
    )
    if isinstance(block := block_policy.pose_block(parts, planner.settings), str):
        return block
    stacked = block.problem.routing.shared_experts  # then the runner scales their part too
    if stacked != getattr(runner.router, "num_fused_shared_experts", 0):
        return "its router does not pick the fused shared experts"
    return block_policy.rescaled(block, runner.routed_scaling_factor, shared_too=bool(stacked))


def _linear_part(kernel: Any) -> Part | None:
    key = getattr(kernel, "plan", None)
    return Part(kernel.problem, PLANS[key]) if key else None


class ServedBlock:
    """Sends each call to the fused kernels or to vLLM's runner, by its batch size."""

    def __init__(self, module: Any, block: Block, key: str, vllm_config: Any) -> None:
        self.module, self.problem, self.key = module, block.problem, key
        self.runner, self.vllm_config = module.experts, vllm_config
        self.stock, self.scale = self.runner._forward_impl, self.runner.routed_scaling_factor
        self._unreserved = 0  # the longest unfused batch, until it has been run once

    def attach(self) -> None:
        """Move the gate, the scale and the final add from the traced graph into vLLM's MoE op."""
        if PLANS[self.key].backends == {ENGINE}:
            return
        runner, one_output = self.runner, types.SimpleNamespace(_shared_experts=None)
        spans = PLANS[self.key].spans(self.problem.max_tokens)
        self._unreserved = max((m[-1] for m, step in spans if step.backend == ENGINE), default=0)
        runner._forward_impl, runner.routed_scaling_factor = self, 1.0
        runner._forward_entry = MoERunner._select_forward(one_output)
        if runner.gate is None:
            self.module.forward = types.MethodType(_forward_without_gate, self.module)
        cache_key.traced[runner.layer_name] = "fused block"

    def __call__(self, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        step, router = PLANS[self.key].at(len(x)), self.runner.router
        if tokens := self._unreserved:
            # vLLM locks its workspace at the size that its first runs took, and they may be ours.
            self._unreserved = 0
            self._unfused(x.new_zeros(tokens, x.shape[1]))
        if step.backend == ENGINE:
            return self._unfused(x)
        padding = padding_mask(router, len(x))
        return run_moe(step.backend, x, self.weights(), self.problem.routing, padding, step.launch)

    def _unfused(self, x: torch.Tensor) -> torch.Tensor:
        logits = _logits(self.module.gate, x) if self.runner.gate is None else x
        if self.problem.shared_layouts:
            shared, routed = self.stock(x, logits, x)
            return torch.add(shared, routed, alpha=self.scale)
        routed = self.stock(x, logits, None)
        return routed if self.scale == 1 else routed * self.scale

    def weights(self) -> MoeWeights:
        """Return views of the parameters as they are now: a reload may have replaced them."""
        routed, p = self.runner.routed_experts, self.problem.experts
        experts: Any = served_experts(routed)
        config, layout = experts.quant_config, PLANS[self.key].layout
        w13, w2 = (
            as_weight(p.format, getattr(routed, values_name(routed, name)).data, scale, layout)
            for name, scale in (("w13", config.w1_scale), ("w2", config.w2_scale))
        )
        shared = list(map(_linear_weight, _shared(self.module), self.problem.shared_layouts or ()))
        return MoeWeights(
            self.module.gate.weight.data,
            correction_bias(self.runner.router),
            w13,
            w2,
            (shared[0], shared[1]) if shared else None,
            experts.local_ids(routed.expert_map),
            p.activation,
            config.w1_bias,
            config.w2_bias,
        )

    def bind(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return a call for the race."""

        def call() -> torch.Tensor:
            with set_forward_context(None, self.vllm_config, num_tokens=len(x)):
                return self(x)

        return call


def _logits(gate: Any, x: torch.Tensor) -> torch.Tensor:
    if isinstance(gate, torch.nn.Linear):  # GLM-4's, in older releases
        return gate(x.to(gate.weight.dtype))
    logits, _ = gate(x)
    return logits


def _linear_weight(layer: Any, layout: str) -> Weight:
    scale = getattr(layer, weights.scale_name(layer))
    return as_weight(BLOCK_FP8, layer.weight.data, scale.data, layout)


def _forward_without_gate(module: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    return module.experts(hidden_states=hidden_states, router_logits=hidden_states)
