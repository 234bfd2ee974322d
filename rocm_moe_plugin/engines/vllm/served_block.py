"""A fused block's calls, inside vLLM's MoE op or the one that stands in for it.

That op is handed the gate's input where the logits would be. A shared expert is one of the block's
picks if it can be. Otherwise vLLM's runner goes on running it, on its own stream and in its own op,
and the block stands in for the runner's gate, router and experts. A block that takes vLLM's logits
changes nothing outside that op.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context, override_forward_context, set_forward_context

from ...block.case import block_margins, experts_input
from ...block.dispatch import LayerWeights, MoeWeights, run_moe
from ...forecast.fusion_rules import Block
from ...formats.spec import BLOCK_FP8, FLYDSL
from ...formats.weight import Weight
from ...planning.selection import ANY_SIZE, ENGINE, Step
from .. import block_norm, bypass
from ..addresses import Addresses
from ..block_norm import BlockNorm
from ..block_site import BlockSite
from ..bypass import Mixed, Seam
from ..patches import Patch, applied, set_on
from ..plans import PLANS, step_now
from . import (
    block_norm_op,
    block_op,
    cache_key,
    compat,
    compile_ranges,
    flydsl,
    norm_pad_pass,
    weights,
)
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


class ServedBlock(Mixed):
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
        self._has_gate = self.runner.gate is not None

    @property
    def _keeps_graph(self) -> bool:
        """Whether all of the block is inside vLLM's MoE op, so that it needs no compile range."""
        return self._leaves_shared and self._has_gate

    @property
    def _range_key(self) -> str:
        return f"the norm of {self.key}" if self._keeps_graph else self.key

    def offer(self) -> None:
        """Ask for compile ranges, once the race is over: for the block, or else for its norm."""
        name = self.site.name
        if self._keeps_graph:
            if not self._norm:
                return
            longer = range(self._norm.tokens + 1, ANY_SIZE)
            captured, eager = (PLANS[self.key].in_mode(eager=each) for each in (False, True))
            PLANS[self._range_key] = captured.giving_up(longer).with_eager(eager.giving_up(longer))
            name += block_norm.PATH
        compile_ranges.offer(self._range_key, name, self.vllm_config, is_block=True)

    def attach(self) -> None:
        """Move the gate into the MoE op, and the scale and the final add if they are ours."""
        if PLANS[self.key].backends == {ENGINE}:
            return
        self._unreserved = self._longest_unreserved()
        ours, normed = compile_ranges.ours.get(self._range_key), None
        patches = list(self._patches(None if self._keeps_graph else ours))
        # Elsewhere a graph may have left the gate to us, and vLLM's call would get no logits.
        seams = [Seam(self.runner, "_forward_impl", self.stock)] * self._keeps_graph
        if self._norm and (joins := self._last_joined(self._norm)):
            if compile_ranges.compiles_by_range(self.vllm_config):
                normed = [1, joins] if ours is None else compile_ranges.up_to(ours, joins)
            forward = block_norm_op.forward(self._norm, normed)
            patches.append(set_on(self._norm.module, "forward", forward))
            seams.append(Seam(self._norm.module, "forward", self._norm.stock))
        for patch in patches:
            patch.apply()
        bypass.offer(self.runner, self.key, self, *seams)
        if self._padding:
            norm_pad_pass.sizes.add((self._columns, self._columns + self._padding))
        targets = [patch.target for patch in patches]
        cache_key.traced[self.runner.layer_name] = f"{targets} {ours} {normed}"

    def _longest_unreserved(self) -> int:
        """Return the longest unfused batch, or 0 if vLLM's first run, the longest, is unfused."""
        plan, limit = PLANS[self.key], self.problem.max_tokens
        if plan.in_mode(eager=True).at(limit).backend == ENGINE:
            return 0
        spans = (span for mode in plan.modes() for span in mode.spans(limit))
        return max((m[-1] for m, step in spans if step.backend == ENGINE), default=0)

    def _last_joined(self, norm: BlockNorm) -> int:
        """Return the longest batch for which the norm may run the gate too, or 0."""
        spans = (span for mode in PLANS[self.key].modes() for span in mode.spans(norm.tokens))
        return max((m[-1] for m, step in spans if step.backend != ENGINE), default=0)

    def _patches(self, ours: list[int] | None = None) -> Iterator[Patch]:
        """Yield the changes to the model. With `ours`, a traced graph keeps vLLM's gate."""
        runner, module, gate = self.runner, self.site.module, self.site.gate
        has_input = self.problem.has_gate_input  # which our op needs, so the entry traces the gate
        if self._leaves_shared and ours is not None:
            yield set_on(runner, "_forward_entry", block_op.entry_to_vllms_op(ours))
            yield set_on(runner, "_forward_impl", self._run_by_range)
        elif self._leaves_shared:
            yield set_on(runner, "_forward_impl", self.run)
        else:
            runner.rocm_moe_block = self.run
            entry = block_op.entry(runner, self.scale, ours, self._gate if has_input else None)
            yield set_on(runner, "routed_scaling_factor", 1.0)
            yield set_on(runner, "_forward_entry", entry)
        if self._has_gate:
            return
        forward: Callable[..., Any]
        owner, forward = gate, _gate_if_traced
        if self.site.record.replaces_forward:
            owner = module
            forward = _padded_forward_without_gate if self._padding else _forward_without_gate
        owner.rocm_moe_traces_gate = ours is not None and not has_input
        yield set_on(owner, "forward", types.MethodType(forward, owner))

    def _stand_ins(self) -> Iterator[Patch]:
        """Yield the patches under which the runner's own code makes one fused call."""
        runner, gate = self.runner, self.site.gate
        if self._has_gate:
            yield set_on(gate, "forward", types.MethodType(_input_as_logits, gate))
        yield set_on(runner.router, "select_experts", lambda *_, **__: (None, None))
        yield set_on(runner.routed_experts, "forward_modular", self._in_place_of_the_experts)

    def run(self, x: Any, gate_input: Any, shared_input: Any, input_ids: Any = None) -> Any:
        """Return the result of the MoE op."""
        step = step_now(self.key, x.shape[0])
        if self.notify:
            self.notify(step.backend == ENGINE)
        if step.backend == ENGINE or self.runner.router.capture_fn is not None:  # it is bound late
            return self._unfused(x, gate_input, shared_input, input_ids)
        if tokens := self._unreserved:
            # vLLM locks its workspace at the size that its first run took, and that one is ours.
            self._unreserved = 0
            self._unfused(*self._op_inputs(x.new_zeros(tokens, x.shape[1])), None)
        if not self._leaves_shared:
            return self._fused(step, x, gate_input if self.problem.has_gate_input else None)
        with applied(self._stand_ins()):
            return self.stock(x, gate_input, shared_input, input_ids)

    def _run_by_range(self, x: Any, logits: Any, shared_input: Any, input_ids: Any = None) -> Any:
        if logits.dim() == 2:  # the range is vLLM's, and its graph has run the gate
            return self.stock(x, logits, shared_input, input_ids)
        return self.run(x, x, shared_input, input_ids)

    def _in_place_of_the_experts(self, x: torch.Tensor, **_: Any) -> torch.Tensor:
        return self._fused(step_now(self.key, x.shape[0]), x, None)

    def _op_inputs(self, x: torch.Tensor) -> tuple[Any, Any, Any]:
        """Return the arguments of vLLM's MoE op, for a call of our own on the experts' input x."""
        return x, x, x if self._has_shared else None

    def _fused(
        self, step: Step, x: torch.Tensor, gate_input: Any, logits: torch.Tensor | None = None
    ) -> torch.Tensor:
        routing, padding = self.problem.routing, padding_mask(self.runner.router, x.shape[0])
        rest = step.launch, gate_input, self._norm.gated(x) if self._norm else None
        return run_moe(step.backend, x, self._layer, routing, padding, *rest, logits=logits)

    def _unfused(self, x: Any, gate_input: Any, shared_input: Any, input_ids: Any) -> Any:
        logits = gate_input if self._has_gate else self._logits(gate_input)
        result = self.stock(x, logits, shared_input, input_ids)
        if self._leaves_shared:
            return result
        # In place, as vLLM's own scale is.
        if self._has_shared:
            shared, routed = result
            return torch.add(shared, routed, alpha=self.scale, out=routed)
        return result if self.scale == 1 else result.mul_(self.scale)

    def _logits(self, gate_input: torch.Tensor) -> torch.Tensor:
        return self._gate(gate_input[:, : self._columns] if self._padding else gate_input)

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
        if self._leaves_shared:  # both sides are inside vLLM's op
            return self._in_context(self.run, x)
        self.runner.rocm_moe_block = self.run
        op, name = torch.ops.rocm_moe.vllm_block.default, self._name()
        return self._in_context(lambda x, gate, shared: op(x, gate, shared, None, name), x)

    def bind_stock(self, x: torch.Tensor) -> Callable[[], Any]:
        """Return vLLM's call. Its final add counts only if an all-reduce keeps it from the norm."""
        parallel = self.runner.moe_config
        adds = self._has_shared and not self._leaves_shared
        adds &= parallel.tp_size > 1 or parallel.ep_size > 1
        op = self.stock if self._leaves_shared else block_op.vllms_op(has_shared=self._has_shared)
        rest = () if self._leaves_shared else (None, self._name(), 0)

        def run(x: Any, gate_input: Any, shared_input: Any) -> Any:
            logits = gate_input if self._has_gate else self._logits(gate_input)
            result = op(x, logits, shared_input, *rest)
            return torch.add(*result) if adds else result

        return self._in_context(run, x)

    def _name(self) -> Any:
        """Return the layer's name as the MoE ops take it."""
        with override_forward_context(None):  # or it may stand for "the next layer"
            return self.runner._encode_layer_name()

    def _in_context(self, run: Callable[..., Any], x: torch.Tensor) -> Callable[[], Any]:
        with set_forward_context(None, self.vllm_config, num_tokens=len(x)):
            context = get_forward_context()

        def call(x: torch.Tensor) -> Any:
            with override_forward_context(context):
                return run(x, x, x if self._has_shared else None)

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
        self._has_gate = True  # or it has run already

    def _patches(self, ours: list[int] | None = None) -> Iterator[Patch]:
        yield set_on(self.runner, "_forward_impl", self.run)

    def _stand_ins(self) -> Iterator[Patch]:
        def select_experts(*, router_logits: torch.Tensor, **_: Any) -> tuple[Any, None]:
            return router_logits, None

        def experts(x: torch.Tensor, topk_weights: torch.Tensor, **_: Any) -> torch.Tensor:
            return self._fused(step_now(self.key, x.shape[0]), x, None, logits=topk_weights)

        yield set_on(self.runner.router, "select_experts", select_experts)
        yield set_on(self.runner.routed_experts, "forward_modular", experts)

    def run(self, x: Any, gate_input: Any, shared_input: Any, input_ids: Any = None) -> Any:
        tokens, columns = x.shape
        is_projected = columns != self.problem.experts.hidden  # by vLLM's experts
        if is_projected or step_now(self.key, tokens).backend == ENGINE:
            if self.notify:
                self.notify(True)
            return self.stock(x, gate_input, shared_input, input_ids)
        return super().run(x, gate_input, shared_input, input_ids)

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
    """Run a block's module, but for its gate. A graph that is compiled by range keeps the gate."""
    if module.rocm_moe_traces_gate and is_dynamo_compiling():
        return type(module).forward(module, hidden_states)
    return module.experts(hidden_states=hidden_states, router_logits=hidden_states)


def _padded_forward_without_gate(module: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    """Pad before the runner would, so that the gate too reads the padded rows."""
    if module.rocm_moe_traces_gate and is_dynamo_compiling():
        return type(module).forward(module, hidden_states)
    columns = hidden_states.shape[1]
    x = torch.nn.functional.pad(hidden_states, (0, module.experts.moe_config.hidden_dim - columns))
    return _forward_without_gate(module, x)[:, :columns]


def _gate_if_traced(gate: Any, x: torch.Tensor) -> Any:
    is_traced = gate.rocm_moe_traces_gate and is_dynamo_compiling()
    return type(gate).forward(gate, x) if is_traced else (x, None)


def _input_as_logits(gate: Any, x: torch.Tensor) -> tuple[torch.Tensor, None]:
    return x, None
