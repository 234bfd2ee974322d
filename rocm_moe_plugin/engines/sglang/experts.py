"""Planning SGLang's `FusedMoE` layers, and taking over those that the plugin serves.

Most weights are planned as SGLang has prepared them, so either side can run any call.
But for aiter's MXFP4 on gfx950, FP4 is planned before SGLang would expand or swizzle it, and stays
as the checkpoint has it.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.layers import quantization
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, fused_moe_triton_config
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher
from sglang.srt.layers.quantization import mxfp4

from ...experts.operator import EXPERTS
from ...experts.problem import ExpertsProblem
from ...formats.spec import BPRESHUFFLE, PLAIN, WeightFormat
from ...planning.report import Entry, left_to_engine
from ...planning.selection import ENGINE
from ...runtime import device
from ...runtime.tensors import dtype_name
from ..discovery import attempt
from ..mx_sharing import Sharing
from ..patches import Patch, set_item
from ..planner import Planner
from . import (
    compat,
    expert_formats,
    formats,
    four_bit_methods,
    model_load,
    policy,
    sample_layer,
    tried_experts,
    weights,
)
from .expert_formats import GEMMS
from .experts_op import ServedExperts, is_lost, runner_of, served_experts
from .formats import MXFP4_ARCHS, ROWS, NotServedError, tuning_key
from .hooks import Wrappers
from .model_load import ModelLoad
from .sample_layer import Process
from .server_facts import compute_device, max_tokens, option

_QUANTIZATION = "sglang.srt.layers.quantization"
_FP4_METHODS = (
    f"{_QUANTIZATION}.mxfp4.Mxfp4MoEMethod",
    f"{_QUANTIZATION}.fp8.Fp8MoEMethod",
    f"{_QUANTIZATION}.quark.schemes.QuarkW4A4MXFp4MoE",
    f"{four_bit_methods.SCHEMES}.CompressedTensorsW4A16Nvfp4MoE",
)
_PADDED = "SGLang has padded their hidden size"
# Except on NVIDIA or with aiter on, these multiply the experts' sum by the routed scale themselves.
_SCALING_BLOCKS = {
    "DeepseekV2MoE",
    "Glm4MoeLiteSparseMoeBlock",
    "Glm4MoeSparseMoeBlock",
    "MiniCPM5Moe",
}


def wrappers(planner: Planner) -> Wrappers:
    if not compat.has_experts_seams():
        return weights.wrappers()
    return {
        **{f"{cls}.process_weights_after_loading": _keep_mxfp4 for cls in _FP4_METHODS},
        f"{_FP4_METHODS[0]}.create_weights": _without_aiters_padding,
        f"{_QUANTIZATION}.mxfp4.Mxfp4Config.from_config": _accept_mxfp4,
        f"{_QUANTIZATION}.fp8._tp_refined_moe_block_sizes": _square_blocks,
        **four_bit_methods.wrappers(),
        **weights.wrappers(),
    }


def patches() -> list[Patch]:
    """Return the patch that lists MXFP4 on GPUs where SGLang does not know the name."""
    listed = compat.read(quantization, "QUANTIZATION_METHODS")
    if "mxfp4" in listed or not compat.has_experts_seams():
        return []
    return [set_item(quantization, "QUANTIZATION_METHODS", "mxfp4", mxfp4.Mxfp4Config)]


def _accept_mxfp4(from_config: Callable[..., Any], cls: Any, config: dict[str, Any]) -> Any:
    """Accept an MXFP4 checkpoint on any AMD GPU. SGLang does on gfx950 only."""
    try:
        return from_config(cls, config)
    except ValueError:
        load = model_load.current.get()
        if config.get("quant_method") != "mxfp4" or (load and load.layout_refusal):
            raise
    if load:
        load.built_otherwise = True
    return cls(is_checkpoint_mxfp4_serialized=True)


def _without_aiters_padding(
    create: Callable[..., None], method: Any, layer: Any, *args: Any, **kwargs: Any
) -> None:
    """Put MXFP4 experts on the Triton runner where aiter has no kernel, or another is named."""
    if (load := model_load.current.get()) and not load.layout_refusal:
        reason = attempt(load.planner, "the experts", lambda _: _leave_aiter(load, method))
        if reason:
            layer.rocm_moe_entry = left_to_engine("experts", type(layer).__name__, reason)
    create(method, layer, *args, **kwargs)


def _leave_aiter(load: ModelLoad, method: Any) -> None:
    named = not load.off["experts"] and policy.names_our_experts(load.planner.settings)
    has_kernel = device.describe(compute_device(load.runner)).arch in MXFP4_ARCHS
    may_leave = (named or not has_kernel) and utils.get_moe_runner_backend().is_auto()
    if may_leave and compat.read(method, "use_aiter_moe"):
        method.use_aiter_moe, load.built_otherwise = False, True


def _square_blocks(refine: Callable[..., Any], **arguments: Any) -> Any:
    """Where TP cuts the scale blocks, have SGLang repeat the scales onto a square grid."""
    sizes, load = refine(**arguments), model_load.serving("experts")
    if not (sizes and load) or load.layout_refusal:
        return sizes
    on_triton = attempt(
        load.planner, "the experts", lambda _: arguments["runner_backend"].is_triton()
    )
    if on_triton is not True:
        return sizes
    load.built_otherwise, side = True, math.gcd(*sizes[0], *sizes[1])
    return [side, side], [side, side]


def _keep_mxfp4(process: Process, method: Any, layer: Any) -> None:
    """Plan an FP4 layer at its first post-load call. If it is ours, skip SGLang's step."""
    load = model_load.serving("experts")
    if load and not hasattr(layer, "rocm_moe_entry"):
        plan = functools.partial(_plan_mxfp4, load, process, method, layer)
        entry = attempt(load.planner, "the experts", lambda _: plan())
        if isinstance(entry, str):
            give_back(layer)
            layer.rocm_moe_entry = left_to_engine("experts", type(layer).__name__, entry)
        elif entry:
            layer.rocm_moe_entry = entry
            if served_experts(layer):
                layer.rocm_moe_skipped_step = functools.partial(process, method, layer)
    if not hasattr(layer, "rocm_moe_skipped_step"):
        process(method, layer)
    else:
        expert_formats.invert_global_scales(layer)


def _plan_mxfp4(load: ModelLoad, process: Process, method: Any, layer: Any) -> Entry | None:
    """Plan a layer if it has FP4 weights, which SGLANG_DSV4_FP4_DEQUANT does not make FP8."""
    try:
        if not _is_repacked(load, layer, expert_formats.format_of(layer)):
            return None
    except NotServedError:
        return None
    if type(method).__name__ == "Fp8MoEMethod" and compat.read(method, "dequant_fp4_to_fp8"):
        return None
    return _plan(load, layer, process)


def _shares_mx(load: ModelLoad, layer: Any, format: WeightFormat) -> bool:
    gpu, named = (
        device.describe(compute_device(load.runner)),
        policy.names_our_experts(load.planner.settings),
    )
    return policy.shares_mx_with_aiter(runner_of(layer), format, gpu, named)


def _is_repacked(load: ModelLoad, layer: Any, format: WeightFormat) -> bool:
    """Return whether SGLang's post-load step would leave the weights as we do not read them."""
    return ROWS[format].repacks and not _shares_mx(load, layer, format)


def plan_experts(load: ModelLoad, layer: Any, name: str) -> Entry | str:
    """Plan a loaded `FusedMoE` layer, unless that is done, and offer it to the race."""
    if _needs_trial(layer):
        return tried_experts.plan_experts(load, layer, name, is_tuned)
    entry = getattr(layer, "rocm_moe_entry", None) or _plan(load, layer)
    if served := served_experts(layer):
        load.planner.enter(layer.rocm_moe_decision, name, served.bind, stock=served.bind_stock)
    return entry


def _needs_trial(layer: Any) -> bool:
    try:
        needs_1_0 = ROWS[expert_formats.format_of(layer)].needs_1_0
    except NotServedError:
        return False
    return not compat.marks_experts(aiter=fused_moe._use_aiter, needs_1_0=needs_1_0)


def give_back(layer: Any) -> None:
    """Have SGLang run every call of a layer, on weights as it would have had them without us."""
    if served_experts(layer):
        del layer.quant_method.apply
    expert_formats.restore_scales(layer)
    if step := vars(layer).pop("rocm_moe_skipped_step", None):
        step()


def give_back_losers(layers: Iterable[Any]) -> None:
    """Give back each layer that the race has left with no batch."""
    for layer in filter(is_lost, layers):
        give_back(layer)


def _plan(load: ModelLoad, layer: Any, process: Process | None = None) -> Entry:
    """Plan a layer, and send its calls to the kernels that were chosen.

    `process` is SGLang's post-load step, if that is still to come.
    """
    planner, where = load.planner, compute_device(load.runner)
    try:
        problem, sharing = _problem(load, layer)
    except NotServedError as reason:
        return left_to_engine("experts", f"{layer.num_local_experts} experts", str(reason))
    runner, host = runner_of(layer), planner.host(where)
    engine = policy.experts_kernel(
        problem,
        runner,
        tuned=is_tuned(problem, where),
        four_bit_inputs=expert_formats.asks_for_four_bit_inputs(layer),
        is_gptq=type(expert_formats.method_of(layer)).__name__ == "MoeWNA16Method",
        sharing=sharing,
        runs_repacked=formats.has_own_mxfp4_kernel(
            problem, expert_formats.quant_method_of(layer), host
        ),
    )
    if engine.races_on_sample and process:
        engine = sample_layer.after_race(load, layer, process, problem, engine)
    decision = planner.plan(EXPERTS, problem, engine, where)
    in_block = decision.plan.engine_layout and planner.settings.preferred("block")
    if decision.plan.backends != {ENGINE} or decision.race or in_block:
        layer.rocm_moe_decision = decision
        served = ServedExperts(layer, decision.key, problem, runner, where)
        layer.quant_method.apply = served
        served.offer_bypass(layer.quant_method)
        if problem.format.is_packed and not sharing:
            expert_formats.lay_out_scales(layer, problem.format)
        if ROWS[problem.format].repacks and not sharing:  # EPLB brings other ranks' scales
            expert_formats.inspect_scales(layer, may_change=option(load.runner, "enable_eplb"))
    return decision.entry


def _problem(load: ModelLoad, layer: Any) -> tuple[ExpertsProblem, Sharing | None]:
    """Return what a layer computes, and how aiter has its MX weights. Or raise `NotServedError`."""
    runner, format = load.runner, expert_formats.format_of(layer)
    config, dtype = layer.moe_runner_config, runner.model_config.dtype
    gpu = device.describe(compute_device(runner))
    if reason := _refusal(load, layer, format, gpu):
        raise NotServedError(reason)
    expert_formats.require_known_parameters(layer, format)
    activation, biases = expert_formats.activation_of(config), expert_formats.biases(layer)
    w2, shares = expert_formats.parameters(layer, "w2")[0], _shares_mx(load, layer, format)
    bias_dtype, experts = torch.float32 if shares else dtype, len(w2)
    if [bias.dtype for bias in biases] not in ([], [bias_dtype, bias_dtype]):
        raise NotServedError(f"their biases are not a pair in {dtype_name(bias_dtype)}")
    problem = ExpertsProblem(
        experts=experts,
        hidden=config.hidden_size,
        width=config.intermediate_size_per_partition,
        top_k=config.top_k,
        fp8=dtype_name(w2.dtype) if format.quantizes_inputs else gpu.fp8,
        dtype=dtype_name(dtype),
        max_tokens=max_tokens(runner),
        global_experts=config.num_experts if config.num_experts > experts else None,
        format=format,
        activation=activation,
        has_bias=bool(biases),
    )
    if shares:
        sharing = formats.aiter_sharing(problem, expert_formats.quant_method_of(layer), os.environ)
        return sharing.pose(problem, *_sizes(layer, problem, sharing.layout)), sharing
    layout = BPRESHUFFLE if runner_of(layer) == "aiter" else PLAIN
    hidden, width = _sizes(layer, problem, None if ROWS[format].repacks else layout)
    if hidden != problem.hidden:
        raise NotServedError(_PADDED)
    return replace(problem, width=width), None


def _refusal(load: ModelLoad, layer: Any, format: WeightFormat, gpu: device.Device) -> str | None:
    """Return what about this server leaves experts of this format to SGLang, or None."""
    named = policy.names_our_experts(load.planner.settings)
    if reason := policy.runner_refusal(runner_of(layer), format, gpu, named):
        return reason
    if type(layer.dispatcher) is not StandardDispatcher:
        return policy.ALL_TO_ALL
    repacked = _is_repacked(load, layer, format)
    if reason := policy.offload_refusal(functools.partial(option, load.runner), repacked=repacked):
        return reason
    reorders_scales = format.is_packed and not _shares_mx(load, layer, format)
    return load.layout_refusal if reorders_scales else None


def _sizes(layer: Any, problem: ExpertsProblem, layout: str | None) -> tuple[int, int]:
    """Return the stored hidden size and width, once both weights are found to be in `layout`.

    With None they are FP4 as it was loaded, whose scales get their type only once it is ours.
    """
    format = problem.format
    if layout is None:
        w13, w2 = (expert_formats.parameters(layer, gemm)[0] for gemm in GEMMS)
        shapes = [(*data.shape[:2], 2 * data.shape[2]) for data in (w13, w2)]
    else:
        shapes = []
        for gemm in GEMMS:
            try:
                (weight := expert_formats.weight(layer, gemm, format, layout)).check(gemm)
            except (RuntimeError, TypeError, ValueError) as error:
                raise NotServedError(f"SGLang does not store them as {format}: {error}") from None
            if (expert_formats.marked_layout(layer, gemm) == PLAIN) != (layout == PLAIN):
                raise NotServedError(f"SGLang has not laid them out as {layout}")
            shapes.append(weight.shape)
    experts, hidden, width = shapes[1]
    if shapes[0] != (experts, problem.activation.projections * width, hidden):
        raise NotServedError(_PADDED)
    return hidden, width


def is_tuned(problem: ExpertsProblem, where: torch.device) -> bool:
    """Return whether SGLang has tuned its Triton experts for this AMD GPU, shape and format."""
    if ROWS[problem.format].repacks or not device.describe(where).is_amd:
        return False
    width, dtype, block, by_channel = tuning_key(problem)
    per_channel = {"per_channel_quant": True} if by_channel else {}
    lookup = fused_moe_triton_config.get_moe_configs
    return bool(lookup(problem.experts, width, dtype, block, block, **per_channel))


def scales_twice(layer: Any, block: torch.nn.Module) -> bool:
    """Whether both SGLang's Triton experts and the `block` that holds them apply the scale."""
    block_scales = any(cls.__name__ in _SCALING_BLOCKS for cls in type(block).__mro__)
    experts_scale = block_scales and (
        runner_of(layer) == "triton"
        and type(layer.dispatcher) is StandardDispatcher
        and layer.moe_runner_config.routed_scaling_factor not in (None, 1)
    )
    return experts_scale and not (fused_moe._is_cuda or fused_moe._use_aiter)
