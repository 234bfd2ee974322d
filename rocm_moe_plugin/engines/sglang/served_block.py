"""A fused block's calls, in one of SGLang's models.

Each model has its own code round the gate, the router and the experts, for its shared expert,
streams and all-reduce. That code stays.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.token_dispatcher.standard import (
    StandardCombineInput,
    StandardDispatchOutput,
)
from torch.compiler import is_dynamo_compiling

from ...block.case import block_margins, experts_input
from ...block.dispatch import LayerWeights, MoeWeights, run_moe
from ...forecast.fusion_rules import Block
from ...norm_quant.dispatch import operands_refusal
from ...planning.selection import ENGINE
from ..addresses import Addresses
from ..block_norm import BlockNorm
from ..block_site import BlockSite
from ..bypass import Mixed, Seam, offer
from ..patches import Patch, applied, set_on, wrap
from ..plans import PLANS, step_now
from . import compat, expert_formats
from .experts_op import ServedExperts, dispatched, expert_map, keeping_input

_in_piecewise_graph = compat.in_piecewise_graph()


class ServedBlock(Mixed, ABC):
    """Sends each call to the fused kernels or to the block's own layers, by its batch size."""

    def __init__(self, site: BlockSite, block: Block, key: str) -> None:
        self.site, self.module, self.problem, self.key = site, site.module, block.problem, key
        self.experts: ServedExperts = site.module.experts.quant_method.apply
        self.config, where = site.module.topk.topk_config, site.gate.weight.device
        self._map = expert_map(site.module.experts, self.problem.experts, where, global_ids=True)
        addresses = Addresses(site.holders(), lambda: self.config.correction_bias)
        self._layer = LayerWeights(addresses, self._weights)
        self._norm = BlockNorm.of(site, self.problem, key, self._layer)
        self._own_kernels_from = own_kernels_from(site.module) or 0

    @abstractmethod
    def _patches(self) -> list[Patch]:
        """Return the changes that bring the model's calls here."""

    @abstractmethod
    def _unfused(self, x: torch.Tensor) -> torch.Tensor:
        """Return the experts' sum by the block's own layers, and leave x as it is."""

    @abstractmethod
    def _models_call(self, x: torch.Tensor) -> torch.Tensor:
        """Return the result of all of the model's code that the patches are in."""

    def attach(self) -> Any:
        """Take the model's calls, unless no batch is ours. Returns the experts, if it did."""
        if PLANS[self.key].backends == {ENGINE}:
            return None
        patches = self._patches()
        if self._norm:
            patches.append(set_on(self._norm.module, "forward", self._norm_forward))
        # The experts have a bypass of their own, and two must not share a seam.
        own = (patch for patch in patches if patch.key != "apply")
        seams = [Seam(patch.owner, patch.key, getattr(patch.owner, patch.key)) for patch in own]
        for patch in patches:
            patch.apply()
        offer(self.module, self.key, self, *seams)
        return self.module.experts

    def _norm_forward(
        self, x: torch.Tensor, residual: Any = None, *rest: Any, **options: Any
    ) -> Any:
        """Return what the norm's own `forward` does."""
        norm = self._norm
        assert norm
        if is_dynamo_compiling() or (tokens := x.shape[0]) > norm.tokens or not norm.joins(tokens):
            return norm.stock(x, residual, *rest, **options)
        is_plain = residual is not None and all(v is None for v in (*rest, *options.values()))
        if not is_plain or operands_refusal(x, residual, norm.module.weight):
            return norm.stock(x, residual, *rest, **options)
        return norm.with_gate(x, residual)

    def _is_sglangs(self, tokens: int) -> bool:
        if is_dynamo_compiling():
            return True
        is_lost = tokens >= self._own_kernels_from or step_now(self.key, tokens).backend == ENGINE
        is_sglangs = is_lost or _in_piecewise_graph()
        if self.notify:
            self.notify(is_sglangs)
        return is_sglangs

    def _fused(self, x: torch.Tensor, gate_input: torch.Tensor | None = None) -> torch.Tensor:
        step, routing = step_now(self.key, x.shape[0]), self.problem.routing
        inputs = gate_input, self._norm.gated(x) if self._norm else None
        return run_moe(step.backend, x, self._layer, routing, None, step.launch, *inputs)

    def _weights(self) -> MoeWeights:
        (w13, w2), bias = self.experts.weights(), self.config.correction_bias
        w13_bias, w2_bias = expert_formats.biases(self.module.experts) or (None, None)
        return MoeWeights(
            bias=None if bias is None else bias.data,
            w13=w13,
            w2=w2,
            expert_map=self._map,
            activation=self.problem.experts.activation,
            w13_bias=w13_bias,
            w2_bias=w2_bias,
            **self.site.gate_tensors(self.problem),
        )

    def bind(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return a call for the race."""

        def call(x: torch.Tensor) -> torch.Tensor:
            return self._unfused(x) if self._is_sglangs(x.shape[0]) else self._fused(x)

        return self._norm.then(call, x, self._norm_forward) if self._norm else lambda: call(x)

    def bind_module(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return a call of the model's own code, untouched if the plan is all SGLang's.

        It leaves out the all-reduce, since other ranks are busy with other layers.
        """

        def call() -> torch.Tensor:
            patches = [wrap(GroupCoordinator, "all_reduce", lambda _, group, summand: summand)]
            patches += self._patches() if PLANS[self.key].backends != {ENGINE} else ()
            with applied(patches):  # SGLang's experts may write over their input
                return self._models_call(x[:, : self.site.gate.weight.shape[1]].clone())

        return call

    def margins(self, x: torch.Tensor) -> torch.Tensor:
        return block_margins(x, self._weights(), self.problem.routing)


class ServedMethod(ServedBlock):
    """A block whose module runs the gate, the router and the experts in one method."""

    def __init__(self, site: BlockSite, block: Block, key: str) -> None:
        super().__init__(site, block, key)
        self._name = str(site.record.method)
        self._stock = getattr(site.module, self._name)

    def _patches(self) -> list[Patch]:
        return [set_on(self.module, self._name, self._call)]

    def _call(self, x: torch.Tensor, **options: Any) -> Any:
        if self._is_sglangs(x.shape[0]) or any(options.values()):
            return self._stock(x, **options)
        return self._fused(self.experts.fitted(x))[:, : x.shape[1]].contiguous()

    def _unfused(self, x: torch.Tensor) -> torch.Tensor:
        return keeping_input(self.module.experts, functools.partial(self._stock, x))

    def _models_call(self, x: torch.Tensor) -> torch.Tensor:
        return getattr(self.module, self._name)(x)


class Deferred(NamedTuple):
    """In place of logits. It is no tensor, so that any other reader fails, and loudly."""

    gate_input: torch.Tensor | None  # None: the same as the experts'
    hidden_states: Any = None


class ServedLayers(ServedBlock):
    """A block whose gate and router hand on a `Deferred`, so that the experts' call does it all."""

    def __init__(self, site: BlockSite, block: Block, key: str) -> None:
        super().__init__(site, block, key)
        self.gate, self.topk = site.gate.forward, self.module.topk.forward
        self.dispatch = self.module.experts.dispatcher.dispatch
        self.gate_is_a_linear = isinstance(site.gate, LinearBase)  # which returns a pair
        self.apply: Callable[..., Any] = self.experts  # for the batches that are not fused

    def attach(self) -> Any:
        if layer := super().attach():
            self.experts.offer_bypass(self)
        return layer

    def _patches(self) -> list[Patch]:
        return [set_on(self.site.gate, "forward", self._gate), *self._patches_after_gate()]

    def _patches_after_gate(self) -> list[Patch]:
        layer = self.module.experts
        patches = [
            set_on(self.module.topk, "forward", self._topk),
            set_on(layer.quant_method, "apply", self._experts),
        ]
        maps_ids = self._map is not None
        return patches + [set_on(layer.dispatcher, "dispatch", self._dispatch)] * maps_ids

    def _gate(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._is_sglangs(x.shape[0]):
            return self.gate(x, *args, **kwargs)
        deferred = Deferred(x if self.problem.has_gate_input else None)
        return (deferred, None) if self.gate_is_a_linear else deferred

    def _topk(self, x: torch.Tensor, logits: Any, **kwargs: Any) -> Any:
        if isinstance(logits, Deferred):
            return topk.StandardTopKOutput(None, None, Deferred(logits.gate_input, x))
        return self.topk(x, logits, **kwargs)

    def _dispatch(self, hidden_states: torch.Tensor, topk_output: Any) -> Any:
        if not isinstance(topk_output.router_logits, Deferred):
            return self.dispatch(hidden_states=hidden_states, topk_output=topk_output)
        return StandardDispatchOutput(
            hidden_states=hidden_states, hidden_states_scale=None, topk_output=topk_output
        )

    def _experts(self, layer: Any, dispatch_output: Any) -> Any:
        if not isinstance(deferred := dispatch_output.topk_output.router_logits, Deferred):
            return self.apply(layer=layer, dispatch_output=dispatch_output)
        x = deferred.hidden_states
        if self.problem.experts.hidden_padding:  # gpt-oss's router gets a view without it
            x = self.experts.fitted(dispatch_output.hidden_states)
        return StandardCombineInput(hidden_states=self._fused(x, deferred.gate_input))

    def _logits(self, x: torch.Tensor, forward: Callable[..., Any]) -> Any:
        weight = self.site.gate.weight
        logits = forward(x[:, : weight.shape[1]].to(weight.dtype))
        return logits[0] if self.gate_is_a_linear else logits

    def _unfused(self, x: torch.Tensor) -> torch.Tensor:
        return self._unfused_on(x, self._logits(x, self.gate))

    def _unfused_on(self, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        picks = topk.select_experts(x, logits, self.config, layer_id=0)
        if self._map is not None:
            picks = dispatched(self.module.experts, x, *picks[:2]).topk_output
        return self.experts.run(x, picks.topk_weights, picks.topk_ids)

    def _models_call(self, x: torch.Tensor) -> torch.Tensor:
        if self.problem.has_gate_input:
            return self.module(experts_input(self.problem, x), self._logits(x, self.site.gate))
        return self.module(x)


class ServedAfterGate(ServedLayers):
    """A block that takes SGLang's logits, whether its gate ran alone or merged with other GEMMs.

    Its router hands them on in a `Deferred`, as the `gate_input`.
    """

    def __init__(self, site: BlockSite, block: Block, key: str) -> None:
        super().__init__(site, block, key)
        self._output = compat.moe_output()

    def _patches(self) -> list[Patch]:
        return self._patches_after_gate()

    def _topk(self, x: torch.Tensor, logits: Any, **kwargs: Any) -> Any:
        if self._is_sglangs(x.shape[0]):
            return self.topk(x, logits, **kwargs)
        return topk.StandardTopKOutput(None, None, Deferred(logits))

    def _experts(self, layer: Any, dispatch_output: Any) -> Any:
        if not isinstance(deferred := dispatch_output.topk_output.router_logits, Deferred):
            return self.apply(layer=layer, dispatch_output=dispatch_output)
        x = self.experts.fitted(dispatch_output.hidden_states)
        return StandardCombineInput(hidden_states=self._fused_on(x, deferred.gate_input))

    def _fused_on(self, x: torch.Tensor, logits: torch.Tensor | None) -> torch.Tensor:
        step, routing = step_now(self.key, x.shape[0]), self.problem.routing
        out = self._output(x)  # the model would copy any other result there
        return run_moe(
            step.backend, x, self._layer, routing, None, step.launch, logits=logits, out=out
        )

    def bind(self, x: torch.Tensor) -> Callable[[], torch.Tensor]:
        logits = self.site.sample_logits(self.problem, x)  # the gate is on neither side of the race
        return lambda: (self._unfused_on if self._is_sglangs(len(x)) else self._fused_on)(x, logits)

    def _models_call(self, x: torch.Tensor) -> torch.Tensor:
        picks = self.module.topk(x, self.site.sample_logits(self.problem, x))
        p = self.problem.experts
        return self.module.experts(x[:, : p.hidden - p.hidden_padding].contiguous(), picks)


def own_kernels_from(module: Any) -> float | None:
    """Return the batch size from which a block reads its router's picks, or None if not known.

    On gfx950, Kimi-K3 gives those of a long batch to GEMMs of its own.
    """
    try:
        paths = module._hip if type(module).__name__ == "KimiK3MoE" else None
        return (paths and paths._a8w4_moe_min_tokens) or math.inf
    except AttributeError:
        return None
