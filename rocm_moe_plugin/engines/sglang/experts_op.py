"""What a served `FusedMoE` layer calls in place of its quantisation method's `apply`."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.token_dispatcher.standard import (
    StandardCombineInput,
    StandardDispatchOutput,
)
from sglang.srt.layers.moe.topk import StandardTopKOutput
from torch.compiler import is_dynamo_compiling

from ...experts.dispatch import run_experts
from ...experts.problem import ExpertsProblem
from ...formats.weight import Weight
from ...planning.selection import ENGINE, Step
from ..bypass import Mixed, Seam, offer
from ..plans import PLANS, step_now
from . import compat, expert_formats, four_bit_methods, policy
from .expert_formats import GEMMS
from .formats import ROWS
from .hooks import hand_back

_numbers = itertools.count()
_served: weakref.WeakValueDictionary[int, ServedExperts] = weakref.WeakValueDictionary()


class ServedExperts(Mixed):
    """Sends each call to the kernel that the plan has for its batch size."""

    def __init__(
        self, layer: Any, key: str, problem: ExpertsProblem, runner: str, where: torch.device
    ) -> None:
        self.layer, self.key, self.problem = layer, key, problem
        self.stock = layer.quant_method.apply
        self._scales = not fused_moe._use_aiter and (runner == "triton" or fused_moe._is_cuda)
        self.expert_map = expert_map(layer, problem, where, global_ids=runner == "aiter")
        self.number = next(_numbers)  # how a compiled graph names this layer
        _served[self.number] = self

    def offer_bypass(self, caller: Any) -> None:
        """Let SGLang's batches pass by, where `caller.apply` is this object."""
        offer(self.layer, self.key, self, Seam(caller, "apply", self.stock))

    @property
    def scale(self) -> float:
        """The routed scale, where it is the experts' to apply, as in SGLang's Triton runner."""
        return (self._scales and self.layer.moe_runner_config.routed_scaling_factor) or 1.0

    def weights(self) -> list[Weight]:
        """Return views of w13 and w2 as the layer has them now, in the planned layout."""
        format, layout = self.problem.format, PLANS[self.key].layout
        return [expert_formats.weight(self.layer, gemm, format, layout) for gemm in GEMMS]

    def __call__(self, layer: Any, dispatch_output: Any) -> Any:
        x, picks = dispatch_output.hidden_states, dispatch_output.topk_output
        if dispatch_output.hidden_states_scale is not None:
            return self._on_quantized_input(dispatch_output)
        if is_dynamo_compiling():
            y = _experts_op(x, picks.topk_weights, picks.topk_ids, self.number)
            return StandardCombineInput(hidden_states=y)
        is_sglangs = (tokens := x.shape[0]) > 0 and step_now(self.key, tokens).backend == ENGINE
        if self.notify:
            self.notify(is_sglangs)
        if is_sglangs:
            return self.stock(layer=layer, dispatch_output=dispatch_output)
        return StandardCombineInput(hidden_states=self._ours(x, picks.topk_weights, picks.topk_ids))

    def run(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Return the experts' sum, and leave x as it is. The ids are the dispatcher's."""
        if not (tokens := x.shape[0]) or step_now(self.key, tokens).backend != ENGINE:
            return self._ours(x, weights, ids)
        picks = StandardTopKOutput(weights, ids, None)
        call = StandardDispatchOutput(hidden_states=x, hidden_states_scale=None, topk_output=picks)
        return out_of_place(self.stock, self.layer, call)

    def bind(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
    ) -> Callable[[], torch.Tensor]:
        """Return a call for the race, from the ids that a router would give."""
        picks = dispatched(self.layer, x, weights, ids).topk_output
        return lambda: self.run(x, picks.topk_weights, picks.topk_ids)

    def bind_stock(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
    ) -> Callable[[], torch.Tensor]:
        """Return SGLang's own call for the race."""
        call = dispatched(self.layer, x, weights, ids)
        return functools.partial(out_of_place, self.stock, self.layer, call)

    def _ours(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return self.compute(step_now(self.key, x.shape[0]), self.weights(), x, weights, ids)

    def compute(
        self,
        step: Step,
        matrices: Sequence[Weight],
        x: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
    ) -> torch.Tensor:
        """Return the experts' sum by one of our backends. The ids are the dispatcher's."""
        layer, problem, (w13, w2) = self.layer, self.problem, matrices
        if self.scale != 1:
            weights = weights * self.scale
        options: dict[str, Any] = {"activation": problem.activation}
        if problem.has_bias:
            options["w13_bias"], options["w2_bias"] = expert_formats.biases(layer)
        x, launch = self.fitted(x), step.launch if ids.shape[1] == problem.top_k else None
        return run_experts(
            step.backend, x, None, w13, w2, weights, ids, self.expert_map, None, launch, **options
        )

    def fitted(self, x: torch.Tensor) -> torch.Tensor:
        """Return x with as many columns as the weights have."""
        if x.shape[1] > self.problem.hidden:  # gpt-oss's norm has padded it for aiter
            return x[:, : self.problem.hidden]
        if x.shape[1] < self.problem.hidden:  # as SGLang does for aiter; the layer drops the rest
            return torch.nn.functional.pad(x, (0, self.problem.hidden_padding))
        return x

    def _on_quantized_input(self, dispatch_output: Any) -> Any:
        if not PLANS[self.key].engine_layout and ROWS[self.problem.format].repacks:
            raise ValueError(
                f"the plugin's {self.problem.format} experts take 16-bit input; "
                f"got {dispatch_output.hidden_states.dtype}. "
                "ROCM_MOE_EXPERTS=off leaves them to SGLang."
            )
        hand_back("experts", "its input is quantised")
        return self.stock(layer=self.layer, dispatch_output=dispatch_output)


def served_experts(layer: Any) -> ServedExperts | None:
    """Return what takes a layer's calls, if that is ours."""
    apply = getattr(getattr(layer, "quant_method", None), "apply", None)
    return apply if isinstance(apply, ServedExperts) else None


def is_lost(layer: Any) -> bool:
    """Return whether a layer's calls pass through us, and all go on to SGLang."""
    served = served_experts(layer)
    return bool(served and PLANS[served.key].backends == {ENGINE})


def dispatched(layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> Any:
    """Return the argument of a layer's `apply`, from the ids that a router would give."""
    return layer.dispatcher.dispatch(x, StandardTopKOutput(weights, ids, None))


def out_of_place(apply: Callable[..., Any], layer: Any, call: Any) -> torch.Tensor:
    """Return the result of SGLang's `apply`, and keep it from writing over its input."""
    return keeping_input(layer, lambda: apply(layer=layer, dispatch_output=call)).hidden_states


def keeping_input(layer: Any, call: Callable[[], Any]) -> Any:
    """Return the result of a call in which the layer's experts do not write over their input."""
    config = layer.moe_runner_config
    inplace, config.inplace = config.inplace, False
    try:
        return call()
    finally:
        config.inplace = inplace


def runner_of(layer: Any) -> str:
    """Return the name of a layer's MoE runner, as --moe-runner-backend spells it."""
    method = expert_formats.method_of(layer)
    is_16_bit = type(method).__name__ == "UnquantizedFusedMoEMethod"
    if is_16_bit and compat.read(method, "_aiter_runner"):
        return "aiter"
    if runner := compat.read(method, "runner"):
        name = runner.runner_backend.value
        is_absent = name == "marlin" and compat.read(four_bit_methods.COMPRESSED, "_is_hip")
        return policy.NO_RUNNER if is_absent else name
    named = utils.get_moe_runner_backend().value  # some are called directly, with no runner
    return policy.NO_RUNNER if named in ("auto", "aiter", "triton") else named


def expert_map(
    layer: Any, problem: ExpertsProblem, where: torch.device, *, global_ids: bool
) -> torch.Tensor | None:
    """Return this rank's index of each id that its dispatcher passes on, or -1.

    Ids are local already unless the runner is aiter. The map's length then only sizes the launches.
    """
    if problem.global_experts is None:
        return None
    total, shared = problem.global_experts, layer.moe_runner_config.num_fused_shared_experts or 0
    held, routed = list(range(problem.experts)), problem.experts - shared
    if global_ids:
        first = layer.moe_ep_rank * routed
        held = [*range(first, first + routed), *range(total - shared, total)]
    local = torch.full((total,), -1, dtype=torch.int32, device=where)
    local[held] = torch.arange(problem.experts, dtype=torch.int32, device=where)
    return local


@torch.library.custom_op("rocm_moe::sglang_experts", mutates_args=())
def _experts_op(
    x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, number: int
) -> torch.Tensor:
    return _served[number].run(x, weights, ids)


@_experts_op.register_fake
def _(x: torch.Tensor, weights: Any, ids: Any, number: int) -> torch.Tensor:
    return x.new_empty((x.shape[0], _served[number].problem.hidden))
