"""SGLang's own router, linear and experts, with no server."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from sglang.srt import server_args
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe import MoeRunner, MoeRunnerBackend, MoeRunnerConfig, topk
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod

from ...experts.problem import ExpertsProblem
from ...formats.block_fp8 import BlockScaleWeight
from ...formats.layout import shuffle
from ...formats.spec import BLOCK, PLAIN, SILU
from ...gemm.linear.problem import LinearProblem
from ...planning.selection import EngineKernel, Ownership
from ...topk.problem import RouterProblem
from ..standalone import Standalone, as_in_a_checkpoint
from . import compat, policy, stock
from .experts import is_tuned
from .formats import ROWS


@functools.cache
def _take_default_options() -> None:
    options = server_args.ServerArgs(model_path="dummy")  # SGLang's name for no model
    compat.read(options, "resolve_once")()
    server_args.set_global_server_args_for_scheduler(options)


def router(problem: RouterProblem, bias: torch.Tensor | None) -> Standalone:
    _take_default_options()
    routing, grouped = problem.routing, problem.grouped
    config = topk.TopKConfig(
        top_k=routing.columns,
        use_grouped_topk=grouped,
        num_expert_group=routing.num_groups if grouped else None,
        topk_group=routing.topk_groups if grouped else None,
        renormalize=routing.renormalize,
        scoring_func=routing.scoring,
        correction_bias=bias,
        routed_scaling_factor=routing.scale,
        apply_routed_scaling_factor_on_output=routing.scale != 1,
        **compat.with_shared_slots(topk, routing.shared_experts),
    )

    def run(logits: torch.Tensor) -> Any:
        return topk.select_experts(logits, logits, config, layer_id=0)[:2]

    return Standalone(
        EngineKernel("SGLang", weights=Ownership("shared", PLAIN)), run, takes_every_form=True
    )


def linear(problem: LinearProblem, weight: BlockScaleWeight) -> Standalone:
    _take_default_options()
    method = Fp8LinearMethod(Fp8Config(True, weight_block_size=[BLOCK, BLOCK]))
    n, k, dtype = problem.n, problem.k, getattr(torch, problem.out_dtype)
    layer = LinearBase(k, n, params_dtype=dtype)  # the method reads its defaults
    with torch.device(weight.data.device):
        method.create_weights(layer, k, [n], k, n, dtype, skip_block_quant_check=True)
    layer.weight.data, layer.weight_scale_inv.data = as_in_a_checkpoint(weight)
    kernel = stock.describe_linear(method.w8a8_block_fp8_linear, layer.weight)
    shuffles = stock.shuffles(method.w8a8_block_fp8_linear, layer.weight)
    method.process_weights_after_loading(layer)
    kernel = replace(kernel, same_as="aiter" if kernel.is_aiter else None)
    return Standalone(policy.with_layout(kernel, shuffles), lambda x, _: method.apply(layer, x))


def experts(problem: ExpertsProblem, w13: Any, w2: Any, *biases: torch.Tensor) -> Standalone:
    """Build the runner that SGLang gives FP8 or INT4 experts by default."""
    row, plain_mlp = ROWS.get(problem.format), problem.activation == SILU and not biases
    if problem.global_experts or not (row and row.built_alone and plain_mlp):
        raise NotImplementedError("only a server builds these experts")
    _take_default_options()
    counts = {"num_experts": problem.experts, "num_local_experts": problem.experts}
    config = MoeRunnerConfig(**counts, top_k=problem.top_k, inplace=False)  # x is timed again
    on_aiter = topk._use_aiter and bool(row.aiter_methods) and problem.format.group in (None, BLOCK)
    name = "aiter" if on_aiter else "triton"
    weights = (_for_aiter if on_aiter else _for_triton)(w13, w2)
    runner = MoeRunner(MoeRunnerBackend(name), config)

    def run(x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> torch.Tensor:
        picks = topk.StandardTopKOutput(topk_weights, topk_ids, None)
        call = StandardDispatchOutput(hidden_states=x, hidden_states_scale=None, topk_output=picks)
        return runner.run(call, weights).hidden_states

    tuned = not on_aiter and is_tuned(problem, w13.data.device)
    return Standalone(policy.experts_kernel(problem, name, tuned=tuned), run)


def _scales(w13: Any, w2: Any) -> dict[str, torch.Tensor]:
    """Return the scales in the shapes that SGLang's parameters have."""
    scales = {"w13_scale": w13.scale, "w2_scale": w2.scale}
    return {name: s if w13.spec.group else s[..., None] for name, s in scales.items()}


def _for_aiter(w13: Any, w2: Any) -> Any:
    from sglang.srt.layers.moe.moe_runner.aiter import AiterMoeQuantInfo, AiterQuantType

    kind = AiterQuantType.PER_128X128 if w13.spec.group else AiterQuantType.PER_TOKEN
    first, second = shuffle(w13.data), shuffle(w2.data)
    first.is_shuffled = second.is_shuffled = True  # type: ignore[attr-defined]
    return AiterMoeQuantInfo(first, second, quant_type=kind, **_scales(w13, w2))


def _for_triton(w13: Any, w2: Any) -> Any:
    from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo

    format = w13.spec
    data = [w.data if format.quantizes_inputs else w.data.view(torch.uint8) for w in (w13, w2)]
    return TritonMoeQuantInfo(
        *data,
        use_fp8_w8a8=format.quantizes_inputs,
        use_int4_w4a16=format.is_packed,
        w13_zp=w13.parts().get("zero"),
        w2_zp=w2.parts().get("zero"),
        per_channel_quant=not format.group,
        block_shape=format.group and [format.group if format.quantizes_inputs else 0, format.group],
        **_scales(w13, w2),
    )
