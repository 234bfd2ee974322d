"""Planning SGLang's `FusedMoE` layers, and taking over those that the plugin serves.

FP8 and INT4 weights are planned as SGLang has prepared them, so either side can run any call.
MXFP4 is planned before SGLang would expand or swizzle it, and stays as the checkpoint has it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, fused_moe_triton_config
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher

from ... import device
from ...experts.operator import EXPERTS
from ...experts.problem import ExpertsProblem
from ...formats.spec import BPRESHUFFLE, CHANNEL_FP8, MXFP4, PLAIN, WeightFormat
from ...report import Entry, left_to_engine
from ...selection import ENGINE
from ...tensors import dtype_name
from ..patches import Patch, set_item
from ..planner import Planner
from . import expert_formats, model_load, policy, weights
from .expert_formats import GEMMS, NotServedError
from .experts_op import ServedExperts
from .hooks import Wrappers, find
from .server_facts import compute_device, max_tokens, option, release

_QUANTIZATION = "sglang.srt.layers.quantization"
_MXFP4_METHODS = (
    f"{_QUANTIZATION}.mxfp4.Mxfp4MoEMethod",
    f"{_QUANTIZATION}.fp8.Fp8MoEMethod",
    f"{_QUANTIZATION}.quark.schemes.QuarkW4A4MXFp4MoE",
)
_REFINE_BLOCKS = f"{_QUANTIZATION}.fp8._tp_refined_moe_block_sizes"
# Only where a layer states its runner do we know which ids and padding MXFP4 experts get.
_KNOWS_MXFP4 = bool(find(f"{_QUANTIZATION}.base_config.FusedMoEMethodBase.get_moe_runner_backend"))
# Except on NVIDIA or with aiter on, these multiply the experts' sum by the routed scale themselves.
_SCALING_BLOCKS = {
    "DeepseekV2MoE",
    "Glm4MoeLiteSparseMoeBlock",
    "Glm4MoeSparseMoeBlock",
    "MiniCPM5Moe",
}


def wrappers(planner: Planner) -> Wrappers:
    found: dict[str, Callable[..., Any]] = {}
    if find(_REFINE_BLOCKS):
        found[_REFINE_BLOCKS] = _square_blocks
    if _KNOWS_MXFP4:
        found |= {f"{cls}.process_weights_after_loading": _keep_mxfp4 for cls in _MXFP4_METHODS}
        found[f"{_MXFP4_METHODS[0]}.create_weights"] = _without_aiters_padding
        found[f"{_QUANTIZATION}.mxfp4.Mxfp4Config.from_config"] = _accept_mxfp4
        found |= weights.export_wrappers()
    return found


def patches() -> list[Patch]:
    """Return the patch that lists MXFP4 on GPUs where SGLang does not know the name."""
    package, config = find(_QUANTIZATION), find(f"{_QUANTIZATION}.mxfp4.Mxfp4Config")
    if not _KNOWS_MXFP4 or "mxfp4" in package.QUANTIZATION_METHODS:
        return []
    return [set_item(package, "QUANTIZATION_METHODS", "mxfp4", config)]


def _accept_mxfp4(from_config: Callable[..., Any], cls: Any, config: dict[str, Any]) -> Any:
    """Accept an MXFP4 checkpoint on any AMD GPU. SGLang does on gfx950 only."""
    if find(f"{cls.__module__}._is_hip") and config.get("quant_method") == "mxfp4":
        return cls(is_checkpoint_mxfp4_serialized=True)
    return from_config(cls, config)


def _without_aiters_padding(
    create: Callable[..., None], method: Any, *args: Any, **kwargs: Any
) -> None:
    """Put MXFP4 experts on the Triton runner where aiter has no kernel, or another is named."""
    if (load := model_load.current.get()) and utils.get_moe_runner_backend().is_auto():
        named = not load.off["experts"] and policy.names_our_experts(load.planner.settings)
        gpu = device.describe(compute_device(load.runner))
        if gpu.arch not in policy.MXFP4_ARCHS or named:
            method.use_aiter_moe = False
    create(method, *args, **kwargs)


def _square_blocks(refine: Callable[..., Any], **arguments: Any) -> Any:
    """Where TP cuts the scale blocks, have SGLang repeat the scales onto a square grid."""
    sizes = refine(**arguments)
    if not (sizes and arguments["runner_backend"].is_triton() and model_load.serving("experts")):
        return sizes
    side = math.gcd(*sizes[0], *sizes[1])
    return [side, side], [side, side]


def _keep_mxfp4(process: Callable[[Any, Any], None], method: Any, layer: Any) -> None:
    """Plan an MXFP4 layer at its first post-load call. If it is ours, skip SGLang's step."""
    load = model_load.serving("experts")
    if load and not hasattr(layer, "rocm_moe_entry") and _stays_mxfp4(method, layer):
        layer.rocm_moe_entry = _plan(load.planner, load.runner, layer)
        if layer.rocm_moe_entry.backend != ENGINE:
            expert_formats.lay_out_scales(layer, MXFP4)
            layer.rocm_moe_keeps_mxfp4 = True
    if not hasattr(layer, "rocm_moe_keeps_mxfp4"):
        process(method, layer)


def _stays_mxfp4(method: Any, layer: Any) -> bool:
    """Whether the layer has MXFP4 weights, which SGLANG_DSV4_FP4_DEQUANT does not turn into FP8."""
    try:
        is_mxfp4 = expert_formats.format_of(layer) == MXFP4
    except NotServedError:
        return False
    return is_mxfp4 and not getattr(method, "dequant_fp4_to_fp8", False)


def plan_experts(planner: Planner, runner: Any, layer: Any, name: str) -> Entry:
    """Plan a loaded `FusedMoE` layer, and send its calls to the kernels that were chosen."""
    entry = getattr(layer, "rocm_moe_entry", None) or _plan(planner, runner, layer)
    if planned := getattr(layer, "rocm_moe_decision", None):
        decision, problem = planned
        served = ServedExperts(layer, decision.key, problem, _runner_of(layer))
        layer.quant_method.apply = served
        if problem.format != MXFP4:
            expert_formats.lay_out_scales(layer, problem.format)
        planner.enter(decision, name, served.bind)
    return entry


def _plan(planner: Planner, runner: Any, layer: Any) -> Entry:
    where = compute_device(runner)
    try:
        problem = _problem(planner, runner, layer)
    except NotServedError as reason:
        return left_to_engine("experts", f"{layer.num_local_experts} experts", str(reason))
    engine = policy.experts_kernel(
        problem,
        _runner_of(layer),
        tuned=is_tuned(problem, where),
        four_bit_inputs=expert_formats.asks_for_four_bit_inputs(layer),
    )
    decision = planner.plan(EXPERTS, problem, engine, where)
    in_block = decision.plan.shared and planner.settings.preferred("block")
    if decision.plan.backends != {ENGINE} or decision.race or in_block:
        layer.rocm_moe_decision = decision, problem
    return decision.entry


def _problem(planner: Planner, runner: Any, layer: Any) -> ExpertsProblem:
    """Return what a layer computes, or raise `NotServedError`."""
    config, dtype = layer.moe_runner_config, runner.model_config.dtype
    format = expert_formats.format_of(layer)
    gpu, named = device.describe(compute_device(runner)), policy.names_our_experts(planner.settings)
    if reason := policy.runner_refusal(_runner_of(layer), format, gpu, named):
        raise NotServedError(reason)
    if type(layer.dispatcher) is not StandardDispatcher:
        raise NotServedError("an all-to-all backend arranges their tokens")
    if format == MXFP4 and not _KNOWS_MXFP4:
        raise NotServedError("the plugin serves MXFP4 from SGLang 1.0 on")
    if format == MXFP4 and (reason := policy.loader_refusal(option(runner, "load_format"))):
        raise NotServedError(reason)
    # No name tells this. A nightly's number is too low, which errs on the safe side.
    if format.is_fp8 and fused_moe._use_aiter and release(planner.settings) < (1, 0):
        raise NotServedError("with aiter on, SGLang before 1.0 may shuffle them for any runner")
    activation, biases = expert_formats.activation_of(config), expert_formats.biases(layer)
    if [bias.dtype for bias in biases] not in ([], [dtype, dtype]):
        raise NotServedError(f"their biases are not a pair in {dtype_name(dtype)}")
    experts, hidden, width = _shape(layer, format)
    fp8 = expert_formats.parameters(layer, "w2")[0].dtype
    return ExpertsProblem(
        experts=experts,
        hidden=hidden,
        width=width,
        top_k=config.top_k,
        fp8=dtype_name(fp8) if format.is_fp8 else gpu.fp8,
        dtype=dtype_name(dtype),
        max_tokens=max_tokens(runner),
        global_experts=config.num_experts if config.num_experts > experts else None,
        format=format,
        activation=activation,
        has_bias=bool(biases),
    )


def _shape(layer: Any, format: WeightFormat) -> tuple[int, ...]:
    """Return w2's logical shape, once both weights are found to be as their format prescribes."""
    if format == MXFP4:  # its scales get their type only once the layer is ours
        w13, w2 = (expert_formats.parameters(layer, gemm)[0] for gemm in GEMMS)
        shapes = [(*data.shape[:2], 2 * data.shape[2]) for data in (w13, w2)]
    else:
        layout = BPRESHUFFLE if _runner_of(layer) == "aiter" else PLAIN
        shapes = []
        for gemm in GEMMS:
            try:
                (weight := expert_formats.weight(layer, gemm, format)).check(gemm)
            except (TypeError, ValueError) as error:
                raise NotServedError(f"SGLang does not store them as {format}: {error}") from None
            if weight.layout != layout:
                raise NotServedError(f"SGLang has not laid them out as {layout}")
            shapes.append(weight.shape)
    experts, hidden, width = shapes[1]
    if hidden != layer.moe_runner_config.hidden_size or shapes[0] != (experts, 2 * width, hidden):
        raise NotServedError("SGLang has padded their hidden size")
    return shapes[1]


def is_tuned(problem: ExpertsProblem, where: torch.device) -> bool:
    """Whether SGLang has tuned its Triton experts for this AMD GPU, shape and format."""
    if problem.format == MXFP4 or not device.describe(where).is_amd:
        return False
    width, dtype, block = policy.triton_config_key(problem)
    per_channel = {"per_channel_quant": True} if problem.format == CHANNEL_FP8 else {}
    lookup = fused_moe_triton_config.get_moe_configs
    return bool(lookup(problem.experts, width, dtype, block, block, **per_channel))


def scales_twice(layer: Any, block: torch.nn.Module) -> bool:
    """Whether both SGLang's Triton experts and the `block` that holds them apply the scale."""
    block_scales = any(cls.__name__ in _SCALING_BLOCKS for cls in type(block).__mro__)
    experts_scale = (
        _runner_of(layer) == "triton"
        and type(layer.dispatcher) is StandardDispatcher
        and layer.moe_runner_config.routed_scaling_factor not in (None, 1)
    )
    return block_scales and experts_scale and not (fused_moe._is_cuda or fused_moe._use_aiter)


def _runner_of(layer: Any) -> str:
    """Return the name of a layer's MoE runner, as --moe-runner-backend spells it."""
    runner = getattr(expert_formats.method_of(layer), "runner", None)
    return runner.runner_backend.value if runner else policy.NO_RUNNER
