"""The class that vLLM's modular kernel calls for a layer whose experts we serve."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, ClassVar

import torch

from ...experts.dispatch import run_experts
from ...experts.problem import ExpertsProblem
from ...formats.spec import Part, WeightFormat, gemm_layouts
from ...formats.weight import Weight, view_weight
from ...planning.selection import ENGINE
from ..bypass import Mixed
from ..mxfp4_scales import SCALES
from ..plans import PLANS, step_now
from . import compat
from .layer_facts import layer_of

_OUTPUTS = "vllm.model_executor.layers.fused_moe.moe_output"


def as_weight(spec: WeightFormat, data: torch.Tensor, scale: torch.Tensor, layout: str) -> Weight:
    """Return a view of a layer's parameters as one of our weights."""
    return view_weight(spec, {"data": data, "scale": scale}, layout, small_scales=SCALES.small)


def experts_weights(
    experts: Any, spec: WeightFormat, values: Sequence[torch.Tensor], layout: str
) -> list[Weight]:
    """Return views of w13 and w2, with the other parts that one of vLLM's experts holds of them."""
    config = experts.quant_config
    scales = config.w1_scale, config.w2_scale
    if scales[0] is None and "scale" in spec.parts:  # its MXFP8 classes take them out of the config
        scales = experts.w1_scale_val, experts.w2_scale_val
    both: list[dict[Part, Any]] = [
        {"data": values[0], "scale": scales[0], "zero": config.w1_zp},
        {"data": values[1], "scale": scales[1], "zero": config.w2_zp},
    ]
    both[0]["global_scale"], both[1]["global_scale"] = config.g1_alphas, config.g2_alphas
    each = zip(both, gemm_layouts(layout), strict=True)
    return [view_weight(spec, parts, own, small_scales=SCALES.small) for parts, own in each]


def local_ids(moe_config: Any, given: torch.Tensor | None) -> torch.Tensor | None:
    """Return the map from global ids to local ones. For aiter's sake vLLM may give a mask."""
    is_mask = given is not None and moe_config.rocm_aiter_fmoe_enabled
    return layer_of(moe_config)._expert_map if is_mask else given


@functools.cache
def experts_class(stock: type, problem: ExpertsProblem, plan: str) -> type:
    """Return a subclass of one of vLLM's experts that follows the plan with this key.

    The plan is kept on the class because elastic expert parallelism builds new instances.
    """
    return type(
        "RocmMoeExperts", (ServedExperts, stock), {"problem": problem, "plan": plan, "stock": stock}
    )


@functools.cache
def _mixed_class(served: Any) -> type:
    """Return a subclass that answers vLLM's questions before each call with no code of ours."""
    questions = "workspace_shapes", "expects_unquantized_inputs"
    answers = {name: inspect.getattr_static(served.stock, name) for name in questions}
    if not served.problem.quantized_input:
        answers["expects_unquantized_inputs"] = True
    return type(served.__name__, (served,), answers)


class ServedExperts(Mixed):
    """Our kernels in place of those of the class that follows this one among the bases."""

    problem: ClassVar[ExpertsProblem]
    plan: ClassVar[str]
    stock: ClassVar[Any]
    moe_config: Any
    quant_config: Any

    def refusal(self) -> str | None:
        """Return why vLLM's kernel must run after all. Models ask for these things late."""
        if self._wants_each_result() and (
            PLANS[self.plan].engine_layout or self.problem.format.quantizes_inputs
        ):
            return "the model wants each expert's own result"
        return None if self.problem.format.is_packed else self._late_refusal

    def unwrapped(self) -> Any:
        """Return vLLM's own experts, on the same weights."""
        twin: Any = object.__new__(self.stock)
        vars(twin).update(vars(self))
        return twin

    def _wants_each_result(self) -> bool:
        return compat.read(self, "post_gemm2_hook") is not None

    @property
    def is_fusable(self) -> bool:
        return not (self._wants_each_result() or self.refusal())

    @functools.cached_property
    def _late_refusal(self) -> str | None:
        config, spec = self.quant_config, self.problem.format
        block = spec.scale_rows if spec.scale_rows > 1 else None
        if config.gemm1_clamp_limit not in (None, self.problem.activation.limit):
            return "the activation's clamp was set after the layer was built"
        if block and list(config.block_shape or ()) != [block, block]:
            return f"the scales are not for blocks of {block}x{block}"  # as vLLM had announced
        scales = (config.w1_scale, config.w2_scale) if spec.scale_bytes == 4 else ()
        if not all(scale.dtype == torch.float32 and scale.is_contiguous() for scale in scales):
            return "the scales are not dense fp32"
        return None

    @property
    def _stock(self) -> Any:
        return super()

    @property
    def expects_unquantized_inputs(self) -> bool:
        if super().expects_unquantized_inputs:  # type: ignore[misc]
            return True
        return not (self.problem.quantized_input or self.refusal())

    def workspace_shapes(self, M: int, N: int, K: int, *args: Any, **kwargs: Any) -> Any:
        if ENGINE in PLANS[self.plan].backends or self.refusal():
            return self._stock.workspace_shapes(M, N, K, *args, **kwargs)
        return (0,), (0,), (M, K)

    def settle_as_mixed(self) -> None:
        """Stop looking for a late refusal before each call: vLLM's kernel can run as it is."""
        self.__class__ = _mixed_class(type(self))  # type: ignore[arg-type]

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: torch.Tensor | None,
        a1q_scale: torch.Tensor | None,
        a2_scale: torch.Tensor | None,
        workspace13: torch.Tensor,
        workspace2: torch.Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> Any:
        step = step_now(self.plan, hidden_states.shape[0])
        if self.notify:
            self.notify(step.backend == ENGINE)
        if step.backend == ENGINE or self.refusal():
            # Spelt out, since packing so many keywords into a dict would double this call's cost.
            return self.stock.apply(
                self,
                output=output,
                hidden_states=hidden_states,
                w1=w1,
                w2=w2,
                topk_weights=topk_weights,
                topk_ids=topk_ids,
                activation=activation,
                global_num_experts=global_num_experts,
                expert_map=expert_map,
                a1q_scale=a1q_scale,
                a2_scale=a2_scale,
                workspace13=workspace13,
                workspace2=workspace2,
                expert_tokens_meta=expert_tokens_meta,
                apply_router_weight_on_input=apply_router_weight_on_input,
            )
        config, layout = self.quant_config, PLANS[self.plan].layout
        w13, w2_weight = experts_weights(self, self.problem.format, (w1, w2), layout)
        run = functools.partial(
            run_experts,
            step.backend,
            hidden_states,
            a1q_scale,
            w13,
            w2_weight,
            launch=step.launch,
            activation=self.problem.activation,
            w13_bias=config.w1_bias,
            w2_bias=config.w2_bias,
        )
        expert_map = local_ids(self.moe_config, expert_map)
        if self._wants_each_result():
            self._run_each_pick(run, hidden_states, (topk_weights, topk_ids, expert_map), output)
            return None
        weights = topk_weights.float()  # and int32 ids: the self-check compiled for those
        if apply_router_weight_on_input:  # vLLM has applied them
            weights = torch.ones_like(weights)
        run(weights, topk_ids.int(), expert_map, output)
        return None

    def _run_each_pick(
        self, run: Callable[..., Any], x: torch.Tensor, routed: tuple[Any, ...], out: torch.Tensor
    ) -> None:
        """Give the model's hook each pick's unweighted result, where no kernel of vLLM's can."""
        (_, ids, expert_map), outputs = routed, import_module(_OUTPUTS)
        each, ones = x.new_empty(ids.shape[1], *x.shape), torch.ones_like(ids, dtype=torch.float32)
        for slot, only in enumerate(torch.eye(ids.shape[1], dtype=torch.bool, device=x.device)):
            run(ones, ids.where(only, -1).int(), expert_map, each[slot])
        results = outputs.route_major_moe_output(each.transpose(0, 1).contiguous(), *routed)
        self._stock._run_post_gemm2_hook(results, out)
