"""A fused block's calls, inside vLLM's MoE op.

The traced graph hands that op the gate's input where the logits would be. A shared expert is one of
the block's picks if it can be. Otherwise vLLM's runner goes on running it, on its own stream, and
the block stands in for the runner's gate, router and experts. A block that takes vLLM's logits
changes nothing outside that op.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context, override_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ...block.case import block_margins, experts_input
from ...block.dispatch import LayerWeights, MoeWeights, run_moe
from ...forecast.fusion_rules import Block
from ...formats.spec import BLOCK_FP8, FLYDSL
from ...formats.weight import Weight
from ...planning.selection import ENGINE, Step
from ..addresses import Addresses
from ..block_norm import BlockNorm
from ..block_site import BlockSite
from ..patches import Patch, applied, set_on
from ..plans import PLANS, step_now
from . import block_norm_op, cache_key, compat, flydsl, norm_pad_pass, weights
from .experts_kernel import as_weight, experts_weights, local_ids
from .layer_facts import correction_bias, values_name
from .protocols import VllmConfig
from .router import padding_mask


def shared_expert(runner: Any) -> Any:
    """Return the MLP that a runner runs beside its experts, or None."""
    return runner._shared_experts and runner._shared_experts._layer


def shared_linears(runner: Any) -> list[Any]:
    mlp = shared_expert(runner)
    return [mlp.gate_up_proj, mlp.down_proj]


class ServedBlock:
    """Sends each call to the fused kernels or to vLLM's runner, by its batch size."""

    def __init__(self, site: BlockSite, block: Block, key: str, vllm_config: VllmConfig) -> None:
        self.site, self.problem, self.key = site, block.problem, key
        self.runner, self.vllm_config = site.module.experts, vllm_config
        self.stock, self.scale = self.runner._forward_impl, self.runner.routed_scaling_factor
        self._gate = functools.partial(compat.gate_logits, site.gate, site.gate.forward)
        self._columns, self._padding = (
            site.gate.weight.shape[1],
            self.problem.experts.hidden_padding,
        )
        self._layer = LayerWeights(Addresses(site.holders(), self._bias), self.weights)
        self._norm = BlockNorm.of(site, self.problem, key, self._layer)
        self._unreserved = 0  # the longest unfused batch, until it has been run once
        self._has_shared = shared_expert(self.runner) is not None
        self._leaves_shared = self._has_shared and not self.problem.shared_layouts

    def attach(self) -> None:
        """Move the gate into vLLM's MoE op, and the scale and the final add if they are ours."""
        if PLANS[self.key].backends == {ENGINE}:
            return
        spans = (s for mode in PLANS[self.key].modes() for s in mode.spans(self.problem.max_tokens))
        self._unreserved = max((m[-1] for m, step in spans if step.backend == ENGINE), default=0)
        patches = list(self._patches())
        if self._norm and any(map(self._is_ever_ours, range(1, self._norm.tokens + 1))):
            patches.append(set_on(self._norm.module, "forward", block_norm_op.forward(self._norm)))
        for patch in patches:
            patch.apply()
        if self._padding:
            norm_pad_pass.sizes.add((self._columns, self._columns + self._padding))
        cache_key.traced[self.runner.layer_name] = " ".join(patch.target for patch in patches)

    def _is_ever_ours(self, tokens: int) -> bool:
        return any(mode.at(tokens).backend != ENGINE for mode in PLANS[self.key].modes())

    def _patches(self) -> Iterator[Patch]:
        runner, module, gate = self.runner, self.site.module, self.site.gate
        yield set_on(runner, "_forward_impl", self)
        if not self._leaves_shared:
            one_output = types.SimpleNamespace(_shared_experts=None)
            yield set_on(runner, "routed_scaling_factor", 1.0)
            yield set_on(runner, "_forward_entry", MoERunner._select_forward(one_output))
        if runner.gate is None and self.site.record.replaces_forward:
            forward = _padded_forward_without_gate if self._padding else _forward_without_gate
            yield set_on(module, "forward", types.MethodType(forward, module))
        elif runner.gate is None:
            yield set_on(gate, "forward", types.MethodType(_input_as_logits, gate))

    def _stand_ins(self) -> Iterator[Patch]:
        """Yield the patches under which the runner's own code makes one fused call."""
        runner, gate = self.runner, self.site.gate
        if runner.gate is not None:
            yield set_on(gate, "forward", types.MethodType(_input_as_logits, gate))
        yield set_on(runner.router, "select_experts", lambda *_, **__: (None, None))
        yield set_on(runner.routed_experts, "forward_modular", self._in_place_of_the_experts)

    def __call__(self, x: Any, gate_input: Any, shared_input: Any, input_ids: Any = None) -> Any:
        if tokens := self._unreserved:
            # vLLM locks its workspace at the size that its first runs took, and they may be ours.
            self._unreserved = 0
            self._unfused(*self._op_inputs(x.new_zeros(tokens, x.shape[1])))
        step = step_now(self.key, x.shape[0])
        if step.backend == ENGINE or self.runner.router.capture_fn is not None:  # it is bound late
            return self._unfused(x, gate_input, shared_input, input_ids)
        if not self._leaves_shared:
            return self._fused(step, x, gate_input if self.problem.has_gate_input else None)
        with applied(self._stand_ins()):
            return self.stock(x, gate_input, shared_input, input_ids)

    def _in_place_of_the_experts(self, x: torch.Tensor, **_: Any) -> torch.Tensor:
        return self._fused(step_now(self.key, x.shape[0]), x, None)

    def _op_inputs(self, x: torch.Tensor) -> tuple[Any, Any, Any]:
        """Return the arguments of vLLM's MoE op, for a call of our own on the experts' input x."""
        return x, x, x

    def _fused(
        self, step: Step, x: torch.Tensor, gate_input: Any, logits: torch.Tensor | None = None
    ) -> torch.Tensor:
        routing, padding = self.problem.routing, padding_mask(self.runner.router, x.shape[0])
        rest = step.launch, gate_input, self._norm.gated(x) if self._norm else None
        return run_moe(step.backend, x, self._layer, routing, padding, *rest, logits=logits)

    def _unfused(self, *inputs: Any) -> Any:
        result = self._runners_call(*inputs)
        if self._leaves_shared:
            return result
        if self._has_shared:
            return torch.add(*result, alpha=self.scale)
        return result if self.scale == 1 else result * self.scale

    def _runners_call(
        self, x: Any, gate_input: Any, shared_input: Any, input_ids: Any = None
    ) -> Any:
        """Return the routed experts' sum, after the shared expert's result if there is one."""
        if self._padding:
            gate_input = gate_input[:, : self._columns]
        logits = self._gate(gate_input) if self.runner.gate is None else gate_input
        return self.stock(x, logits, shared_input if self._has_shared else None, input_ids)

    def _bias(self) -> torch.Tensor | None:
        return correction_bias(self.runner.router) if self.problem.routing.has_bias else None

    def weights(self) -> MoeWeights:
        """Return views of the parameters as they are now: a reload may have replaced them."""
        routed, p, shared = self.runner.routed_experts, self.problem.experts, None
        if (layout := PLANS[self.key].layout) == FLYDSL:
            (w13, w2), biases = flydsl.weights(routed, p), (None, None)
        else:
            experts = routed.quant_method.moe_kernel.fused_experts
            values = [getattr(routed, values_name(routed, name)).data for name in ("w13", "w2")]
            w13, w2 = experts_weights(experts, p.format, values, layout)
            biases = experts.quant_config.w1_bias, experts.quant_config.w2_bias
        if layouts := self.problem.shared_layouts:
            gate_up, down = map(_linear_weight, shared_linears(self.runner), layouts)
            shared = gate_up, down
        return MoeWeights(
            bias=self._bias(),
            w13=w13,
            w2=w2,
            shared=shared,
            expert_map=local_ids(routed.moe_config, routed.expert_map),
            activation=p.activation,
            w13_bias=biases[0],
            w2_bias=biases[1],
            **self.site.gate_tensors(self.problem),
        )

    def bind(self, x: torch.Tensor) -> Callable[[], Any]:
        """Return a call for the race."""
        return self._in_context(self, x)

    def bind_stock(self, x: torch.Tensor) -> Callable[[], Any]:
        """Return vLLM's call without the final add, which its compiler may fuse away."""
        return self._in_context(self._runners_call, x)

    def _in_context(self, run: Callable[..., Any], x: torch.Tensor) -> Callable[[], Any]:
        with set_forward_context(None, self.vllm_config, num_tokens=len(x)):
            context = get_forward_context()

        def call(x: torch.Tensor) -> Any:
            with override_forward_context(context):
                return run(x, x, x)

        if not self._norm:
            return functools.partial(call, x)
        # On vLLM's side, ours stands in for Inductor's norm, which exists only inside a graph.
        return self._norm.then(call, x, block_norm_op.forward(self._norm))

    def bind_module(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return a call of the model's own module, untouched if the plan is all the engine's.

        It leaves out the all-reduce, since other ranks are busy with other layers.
        """

        def call() -> torch.Tensor:
            patches = [set_on(get_tp_group(), "all_reduce", lambda summand: summand)]
            patches += self._patches() if PLANS[self.key].backends != {ENGINE} else ()
            with applied(patches), set_forward_context(None, self.vllm_config, num_tokens=len(x)):
                get_forward_context().all_moe_layers = None  # or it takes this for the first layer
                return self._models_call(x)

        return call

    def _models_call(self, x: torch.Tensor) -> torch.Tensor:
        """Return the result of all of the model's code that the patches are in."""
        if self.problem.has_gate_input:  # the module is a whole decoder layer
            return self.runner(experts_input(self.problem, x), self.site.gate(x)[0])
        return self.site.module(x[:, : self._columns])

    def margins(self, x: torch.Tensor) -> torch.Tensor:
        return block_margins(x, self.weights(), self.problem.routing)


class ServedAfterGate(ServedBlock):
    """A block that takes vLLM's logits, whether its gate ran alone or merged with other GEMMs."""

    def __init__(self, site: BlockSite, block: Block, key: str, vllm_config: VllmConfig) -> None:
        super().__init__(site, block, key, vllm_config)
        self._leaves_shared = True  # and the scale, even if there is no shared expert

    def _patches(self) -> Iterator[Patch]:
        yield set_on(self.runner, "_forward_impl", self)

    def _stand_ins(self) -> Iterator[Patch]:
        def select_experts(*, router_logits: torch.Tensor, **_: Any) -> tuple[Any, None]:
            return router_logits, None

        def experts(x: torch.Tensor, topk_weights: torch.Tensor, **_: Any) -> torch.Tensor:
            return self._fused(step_now(self.key, x.shape[0]), x, None, logits=topk_weights)

        yield set_on(self.runner.router, "select_experts", select_experts)
        yield set_on(self.runner.routed_experts, "forward_modular", experts)

    def __call__(self, x: Any, gate_input: Any, shared_input: Any, input_ids: Any = None) -> Any:
        if x.shape[1] != self.problem.experts.hidden:  # vLLM's experts are to project it
            return self.stock(x, gate_input, shared_input, input_ids)
        return super().__call__(x, gate_input, shared_input, input_ids)

    def _runners_call(
        self, x: Any, gate_input: Any, shared_input: Any, input_ids: Any = None
    ) -> Any:
        return self.stock(x, gate_input, shared_input, input_ids)

    def _op_inputs(self, x: torch.Tensor) -> tuple[Any, Any, Any]:
        wide = torch.nn.functional.pad(x, (0, self._columns - x.shape[1]))
        return x, self.site.sample_logits(self.problem, x), wide if self._has_shared else None

    def _in_context(self, run: Callable[..., Any], x: torch.Tensor) -> Callable[[], Any]:
        inputs = self._op_inputs(x)  # the gate is on neither side of the race
        return super()._in_context(lambda *_: run(*inputs), x)

    def _models_call(self, x: torch.Tensor) -> torch.Tensor:
        result = self.runner._forward_impl(*self._op_inputs(x))
        return result[1] if self._has_shared else result


def _linear_weight(layer: Any, layout: str) -> Weight:
    scale = getattr(layer, weights.scale_name(layer))
    return as_weight(BLOCK_FP8, layer.weight.data, scale.data, layout)


def _forward_without_gate(module: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    return module.experts(hidden_states=hidden_states, router_logits=hidden_states)


def _padded_forward_without_gate(module: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    """Pad before the runner would, so that the gate too reads the padded rows."""
    columns = hidden_states.shape[1]
    x = torch.nn.functional.pad(hidden_states, (0, module.experts.moe_config.hidden_dim - columns))
    return _forward_without_gate(module, x)[:, :columns]


def _input_as_logits(gate: Any, x: torch.Tensor) -> tuple[torch.Tensor, None]:
    return x, None
