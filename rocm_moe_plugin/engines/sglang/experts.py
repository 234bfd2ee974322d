"""Our fused experts, where SGLang would run its Triton ones. The weights stay SGLang's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, fused_moe_triton_config

from ... import device
from ...experts.dispatch import run_experts
from ...experts.operator import EXPERTS
from ...experts.problem import ExpertsProblem
from ...formats.fp8 import FP8_LIMITS
from ...gemm.problem import BLOCK, PLAIN, blocks
from ...gemm.weight import BlockScaleWeight
from ...report import Entry, left_to_engine
from ...selection import ENGINE, EngineKernel, Plan
from ...tensors import dtype_name
from ..planner import Planner
from . import policy
from .hooks import Wrappers, by_name, hand_back
from .server_facts import compute_device, max_tokens, release

Shape = tuple[int, int, int, int]  # experts, hidden, width, top_k

# The settings of SGLang's runner that make it compute anything but a plain SwiGLU MLP.
_PLAIN_SWIGLU = {
    "activation": "silu",
    "apply_router_weight_on_input": False,
    "gemm1_alpha": None,
    "gemm1_clamp_limit": None,
    "is_gated": True,
    "no_combine": False,
    "swiglu_limit": None,
}
# Arguments that may be set. `a1_q` is an FP8 copy of the input, and `a1_scale` then its scales.
_UNDERSTOOD = {
    "a1_q",
    "block_shape",
    "hidden_states",
    "moe_runner_config",
    "topk_output",
    "use_fp8_w8a8",
    "w1",
    "w1_scale",
    "w2",
    "w2_block_shape",
    "w2_scale",
}
# Except on NVIDIA or with aiter on, these multiply the experts' sum by the routed scale themselves.
_SCALING_BLOCKS = {
    "DeepseekV2MoE",
    "Glm4MoeLiteSparseMoeBlock",
    "Glm4MoeSparseMoeBlock",
    "MiniCPM5Moe",
}

served: dict[Shape, tuple[Plan, torch.Tensor | None]] = {}  # with the expert map


def wrappers(planner: Planner) -> Wrappers:
    return {f"{fused_moe.__name__}.fused_experts": _fused_experts}


def plan_experts(planner: Planner, runner: Any, layer: Any) -> Entry:
    """Choose a backend for a `FusedMoE` layer."""
    config = layer.moe_runner_config
    if reason := _layer_refusal(planner, layer) or _config_refusal(config):
        return left_to_engine("experts", f"{config.num_local_experts} experts", reason)
    experts, hidden, width, top_k = shape = _shape(layer.w2_weight, config.top_k)
    problem = ExpertsProblem(
        experts=experts,
        hidden=hidden,
        width=width,
        top_k=top_k,
        fp8=dtype_name(layer.w2_weight.dtype),
        dtype=dtype_name(runner.model_config.dtype),
        max_tokens=max_tokens(runner),
        global_experts=config.num_experts if config.num_experts > experts else None,
    )
    where = compute_device(runner)
    decision = planner.plan(EXPERTS, problem, describe_experts(problem, where), where)
    if decision.plan.backend != ENGINE:
        served[shape] = decision.plan, _expert_map(problem, where)
    return decision.entry


def describe_experts(problem: ExpertsProblem, where: torch.device) -> EngineKernel:
    """SGLang's Triton experts, and whether it has tuned them for this AMD GPU and shape."""
    lookup = (problem.experts, problem.width, "fp8_w8a8", BLOCK, BLOCK)
    tuned = device.describe(where).is_amd and fused_moe_triton_config.get_moe_configs(*lookup)
    return EngineKernel(policy.TRITON_EXPERTS, is_tuned=bool(tuned))


def scales_twice(layer: Any, block: torch.nn.Module) -> bool:
    """Whether both SGLang's Triton experts and the `block` that holds them apply the scale."""
    block_scales = any(cls.__name__ in _SCALING_BLOCKS for cls in type(block).__mro__)
    experts_scale = not _runner_refusal(layer) and _scale(layer.moe_runner_config) != 1
    return block_scales and experts_scale and not fused_moe._is_cuda


def _shape(w2: torch.Tensor, top_k: int) -> Shape:
    experts, hidden, width = w2.shape
    return experts, hidden, width, top_k


def _expert_map(problem: ExpertsProblem, where: torch.device) -> torch.Tensor | None:
    """An identity map, since SGLang's ids are local already. Its length sizes the launches."""
    if problem.global_experts is None:
        return None
    ids = torch.arange(problem.global_experts, dtype=torch.int32, device=where)
    return ids.masked_fill(ids >= problem.experts, -1)


def _scale(config: Any) -> float:
    """The factor by which SGLang's kernel multiplies the sum. With aiter on, it does not."""
    factor = config.routed_scaling_factor
    return 1.0 if fused_moe._use_aiter or factor is None else factor


def _runner_refusal(layer: Any) -> str | None:
    """Why this layer never calls the `fused_experts` that we hook."""
    method = getattr(layer, "scheme", None) or layer.quant_method
    runner: Any = getattr(method, "runner", None)
    name = runner.runner_backend.value if runner else type(method).__name__
    if reason := policy.runner_refusal(name):
        return reason
    return "an all-to-all backend arranges their tokens" if runner.fused_func is None else None


def _layer_refusal(planner: Planner, layer: Any) -> str | None:
    if reason := _runner_refusal(layer):
        return reason
    # No name tells this. A nightly's number is too low, which errs on the safe side.
    if fused_moe._use_aiter and release(planner.settings) < (1, 0):
        return "with aiter on, SGLang before 1.0 may shuffle their weights for any runner"
    for name in ("w13_weight", "w2_weight"):
        weight = getattr(layer, name, None)
        scale = getattr(layer, f"{name}_scale_inv", getattr(layer, f"{name}_scale", None))
        if weight is None or not _is_block_fp8(weight, scale):
            return f"their weights are not FP8 in blocks of {BLOCK}x{BLOCK}"
        if getattr(layer, f"{name}_bias", None) is not None:
            return "they have biases"
    return None


def _is_block_fp8(weight: torch.Tensor, scale: torch.Tensor | None) -> bool:
    if weight.dtype not in FP8_LIMITS or scale is None:
        return False
    experts, n, k = weight.shape
    return (scale.dtype, scale.shape) == (torch.float32, (experts, blocks(n), blocks(k)))


def _config_refusal(config: Any) -> str | None:
    for name, plain in _PLAIN_SWIGLU.items():
        if (value := getattr(config, name, plain)) != plain:
            return f"the model sets {name}={value!r}"
    return None


def _fused_experts(
    stock: Callable[..., torch.Tensor], /, *args: Any, **kwargs: Any
) -> torch.Tensor:
    call = by_name(stock, args, kwargs) if served else {}
    if not call.get("use_fp8_w8a8"):
        return stock(*args, **kwargs)
    x, config = call["hidden_states"], call["moe_runner_config"]
    weights, ids = call["topk_output"][:2]
    if _shape(call["w2"], ids.shape[1]) not in served:
        return stock(*args, **kwargs)
    if reason := _config_refusal(config) or _call_refusal(call):
        hand_back("experts", reason)
        return stock(*args, **kwargs)
    if (scale := _scale(config)) != 1:
        weights = weights * scale
    out = x if config.inplace else torch.empty_like(x)
    run = _experts_op if torch.compiler.is_compiling() else _experts
    w13, w13_scale, w2, w2_scale = (call[n].data for n in ("w1", "w1_scale", "w2", "w2_scale"))
    run(out, None if config.inplace else x, w13, w13_scale, w2, w2_scale, weights, ids)
    return out


def _call_refusal(call: dict[str, Any]) -> str | None:
    for name, value in call.items():
        understood = name in _UNDERSTOOD or (name == "a1_scale" and call.get("a1_q") is not None)
        if not (understood or value is None or value is False):
            return f"it passes {name}"
    sizes = (*(call.get("block_shape") or [None]), *(call.get("w2_block_shape") or []))
    return None if all(size == BLOCK for size in sizes) else f"its blocks are not {BLOCK}x{BLOCK}"


def _experts(
    out: torch.Tensor,
    x: torch.Tensor | None,  # None to work in place
    w13: torch.Tensor,
    w13_scale: torch.Tensor,
    w2: torch.Tensor,
    w2_scale: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,  # this rank's own, and -1 for another's
) -> None:
    plan, expert_map = served[_shape(w2, topk_ids.shape[1])]
    weights = BlockScaleWeight(w13, w13_scale, PLAIN), BlockScaleWeight(w2, w2_scale, PLAIN)
    source = out if x is None else x
    _, backend, launch, _ = plan.at(len(out))
    run_experts(backend, source, None, *weights, topk_weights, topk_ids, expert_map, out, launch)


_experts_op = torch.library.custom_op("rocm_moe::sglang_experts", _experts, mutates_args=("out",))
