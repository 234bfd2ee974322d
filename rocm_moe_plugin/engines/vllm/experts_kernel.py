"""The class that vLLM's modular kernel calls for a layer whose experts we serve."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib import import_module
from typing import Any, ClassVar

import torch

from ...experts.dispatch import run_experts
from ...experts.problem import ExpertsProblem
from ...formats.spec import Part, WeightFormat, gemm_layouts
from ...formats.weight import Weight, view_weight
from ...planning.selection import ENGINE, Step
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


class ServedExperts:
    """Our kernels in place of those of the class that follows this one among the bases."""

    problem: ClassVar[ExpertsProblem]
    plan: ClassVar[str]
    stock: ClassVar[type]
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
        quantizes = not (self.problem.quantized_input or self.refusal())
        return quantizes or self._stock.expects_unquantized_inputs

    def workspace_shapes(self, M: int, N: int, K: int, *args: Any, **kwargs: Any) -> Any:
        if ENGINE in PLANS[self.plan].backends or self.refusal():
            return self._stock.workspace_shapes(M, N, K, *args, **kwargs)
        return (0,), (0,), (M, K)

    def apply(self, output: torch.Tensor, hidden_states: torch.Tensor, **call: Any) -> Any:
        step = step_now(self.plan, hidden_states.shape[0])
        if step.backend == ENGINE or self.refusal():
            return self._stock.apply(output, hidden_states, **call)
        weights = call["topk_weights"].float()  # and int32 ids: the self-check compiled for those
        if call["apply_router_weight_on_input"]:  # vLLM has applied them
            weights = torch.ones_like(weights)
        if self._wants_each_result():
            self._run_each_pick(step, hidden_states, call, output)
        else:
            self._run(step, hidden_states, weights, call, output)
        return None

    def _run(
        self, step: Step, x: torch.Tensor, weights: torch.Tensor, call: Any, out: torch.Tensor
    ) -> None:
        config, layout = self.quant_config, PLANS[self.plan].layout
        w13, w2 = experts_weights(self, self.problem.format, (call["w1"], call["w2"]), layout)
        run_experts(
            step.backend,
            x,
            call["a1q_scale"],
            w13,
            w2,
            weights,
            call["topk_ids"].int(),
            local_ids(self.moe_config, call["expert_map"]),
            out,
            step.launch,
            activation=self.problem.activation,
            w13_bias=config.w1_bias,
            w2_bias=config.w2_bias,
        )

    def _run_each_pick(self, step: Step, x: torch.Tensor, call: Any, out: torch.Tensor) -> None:
        """Give the model's hook each pick's unweighted result, where no kernel of vLLM's can."""
        ids, outputs = call["topk_ids"], import_module(_OUTPUTS)
        each = x.new_empty(ids.shape[1], *x.shape)
        for slot, only in enumerate(torch.eye(ids.shape[1], dtype=torch.bool, device=x.device)):
            alone = call | {"topk_ids": ids.where(only, -1)}
            self._run(step, x, torch.ones_like(ids, dtype=torch.float32), alone, each[slot])
        routed = call["topk_weights"], ids, local_ids(self.moe_config, call["expert_map"])
        results = outputs.route_major_moe_output(each.transpose(0, 1).contiguous(), *routed)
        self._stock._run_post_gemm2_hook(results, out)
