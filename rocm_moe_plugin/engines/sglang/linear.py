"""Taking over FP8 block-scale linears, from `fp8` and compressed-tensors checkpoints."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.layers.quantization import fp8
from sglang.srt.layers.quantization.compressed_tensors.schemes import CompressedTensorsW8A8Fp8

from ...forecast.policy import named_baseline
from ...formats.spec import BLOCK, BPRESHUFFLE, PLAIN
from ...gemm.linear.operator import LINEAR
from ...gemm.linear.problem import LinearProblem
from ...models import allow_list
from ...planning.report import Entry, left_to_engine
from ...planning.selection import ENGINE
from ...runtime.device import E4M3FN, E4M3FNUZ
from ...runtime.tensors import dtype_name
from ..bypass import Seam, offer
from ..discovery import attempt
from ..planner import Planner
from . import compat, linear_op, model_load, policy, stock, weights
from .hooks import Wrappers
from .protocols import Runner
from .server_facts import architecture, max_tokens, option

METHODS = (fp8.Fp8LinearMethod, CompressedTensorsW8A8Fp8)
_OTHER_SCHEMES = ("use_mxfp8", "block_fp8_as_mxfp8", "use_marlin")


def wrappers(planner: Planner) -> Wrappers:
    targets = (f"{cls.__module__}.{cls.__name__}.process_weights_after_loading" for cls in METHODS)
    naming = {"sglang.srt.model_loader.loader._initialize_model": _name_layers}
    return {**dict.fromkeys(targets, _process_weights), **naming, **weights.wrappers()}


def _name_layers(initialize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Record each linear's name, which the allow-list needs and most of SGLang's layers drop."""
    model = initialize(*args, **kwargs)
    for name, layer in model.named_modules():
        if weights.block_fp8_method(layer):
            layer.rocm_moe_name = name
    return model


def _process_weights(process: Callable[[Any, Any], None], method: Any, layer: Any) -> None:
    """Plan a layer on its first post-load call. This never shuffles, so repeating it is safe."""
    load = model_load.serving("linear")
    unplanned = weights.block_fp8_method(layer) is method and not hasattr(layer, "rocm_moe_entry")
    if load and unplanned:
        entry = attempt(load.planner, "the linear", lambda _: _plan(load, method, layer))
        failed = isinstance(entry, str) and left_to_engine("linear", type(layer).__name__, entry)
        layer.rocm_moe_entry = failed or entry
    served = _served(method)
    if served and served.stock:
        method.w8a8_block_fp8_linear = served.stock  # SGLang prepares a weight for its own kernels
        marks = {*vars(layer.weight), "is_shuffled"}
        process(method, layer)
        _share(method, layer, served, marks)
    else:
        process(method, layer)
    if weights.is_served(layer) and hasattr(layer, "small_m_w8a16"):
        layer.small_m_w8a16 = False  # a path that bypasses the method's kernel


def _served(method: Any) -> linear_op.ServedLinear | None:
    served = getattr(getattr(method, "w8a8_block_fp8_linear", None), "__self__", None)
    return served if isinstance(served, linear_op.ServedLinear) and served.key else None


def _share(method: Any, layer: Any, served: linear_op.ServedLinear, marks: set[str]) -> None:
    """Take the calls of a layer that SGLang has prepared, if it did so as the plan expects.

    A new attribute on the weight, other than one of `marks`, is for a kernel that we do not know.
    """
    shuffled = getattr(layer, "aiter_bpreshuffled", False)
    if shuffled == (served.plan.layout == BPRESHUFFLE) and marks >= vars(layer.weight).keys():
        method.w8a8_block_fp8_linear = served.run
        return
    reason = "SGLang has prepared the weight in a form that the plugin does not know"
    layer.rocm_moe_entry = left_to_engine("linear", layer.rocm_moe_entry.shape, reason)
    _forget(layer)


def _forget(layer: Any) -> None:
    vars(layer).pop("rocm_moe_decision", None)
    weights.disown(layer)


def give_back(layer: Any) -> None:
    """Have SGLang run every call of a layer, with no code of ours in between if it prepared it."""
    method = weights.block_fp8_method(layer)
    if not (served := _served(method)):
        return
    if served.stock:
        method.w8a8_block_fp8_linear = served.stock
        _forget(layer)
    else:  # SGLang has skipped the steps that its own kernel needs
        layer.rocm_moe_layout = PLAIN
        weights.lay_out(layer)
        method.w8a8_block_fp8_linear = linear_op.REPAIRED
        del layer.rocm_moe_decision


def give_back_losers(layers: Iterable[Any]) -> None:
    """Give back each layer that the race has left with no batch."""
    for layer in layers:
        served = _served(weights.block_fp8_method(layer))
        if served and served.plan.backends == {ENGINE}:
            give_back(layer)


def serve(planner: Planner, layer: Any, name: str) -> None:
    """Lay a planned layer out, and offer it to the race on each form of input that it may get.

    This follows the loader, so that whatever that derives from a weight comes from a plain one.
    """
    if (decision := getattr(layer, "rocm_moe_decision", None)) is None:
        return
    if type(layer.quant_method) is fp8.Fp8LinearMethod:
        compat.read(layer, "small_m_w8a16")  # under another name, that path would still be on
    weights.lay_out(layer)
    method, by_column = layer.quant_method, stock.producers_transpose_scales()
    bias = None if layer.skip_bias_add else layer.bias

    after_our_norm = hasattr(layer, "rocm_moe_norm")

    def given(x: torch.Tensor, scale: torch.Tensor | None) -> Any:
        if scale is None:
            return x
        if by_column or linear_op.reads_scales_by_column(decision.plan):
            scale = scale.T.contiguous().T
        if after_our_norm:
            return linear_op.with_fp8_form(torch.empty_like(x, dtype=torch.bfloat16), x, scale)
        return x, scale

    def bind(x: torch.Tensor, scale: torch.Tensor | None) -> Callable[[], torch.Tensor]:
        return functools.partial(method.apply, layer, given(x, scale), bias)

    def bind_stock(x: torch.Tensor, scale: torch.Tensor | None) -> Callable[[], torch.Tensor]:
        served = _served(weights.block_fp8_method(layer))
        if not (served and served.stock) or (scale is not None and after_our_norm):
            return bind(x, scale)  # only our wrapper can give SGLang's kernel this input
        twin = copy.copy(weights.block_fp8_method(layer))
        twin.w8a8_block_fp8_linear = served.stock
        apply = twin.apply if type(twin) is fp8.Fp8LinearMethod else twin.apply_weights
        return functools.partial(apply, layer, given(x, scale), bias)

    # SGLang itself fuses quantisers only on gfx950.
    takes_fp8 = after_our_norm or (by_column and type(method) is fp8.Fp8LinearMethod)
    own = weights.block_fp8_method(layer)
    if (served := _served(own)) and served.stock:
        offer(layer, decision.key, served, Seam(own, "w8a8_block_fp8_linear", served.stock))
    planner.enter(decision, name, bind, forms=2 if takes_fp8 else 1, stock=bind_stock)


def is_misread(method: Any, layer: Any) -> bool:
    """Whether SGLang's kernel assumes a shuffle that its compressed-tensors scheme never does."""
    return type(method) is CompressedTensorsW8A8Fp8 and stock.reads_as_shuffled(
        method.w8a8_block_fp8_linear, layer.weight
    )


def repair(layer: Any, method: Any) -> None:
    """Give a misread layer SGLang's own Triton GEMM, unless its plan has seen to that."""
    if not weights.is_served(layer):
        method.w8a8_block_fp8_linear = linear_op.REPAIRED


def _plan(load: model_load.ModelLoad, method: Any, layer: Any) -> Entry:
    planner, runner, weight = load.planner, load.runner, layer.weight
    n, k = weight.shape
    layer.rocm_moe_misread = is_misread(method, layer)
    kernel = stock.plain_linear if layer.rocm_moe_misread else method.w8a8_block_fp8_linear
    is_fp8 = type(method) is fp8.Fp8LinearMethod  # the only one that shuffles for aiter
    engine = _refusal(method, layer) or policy.linear_kernel(
        stock.describe_linear(kernel, weight),
        architecture(runner),
        shuffles=is_fp8 and stock.shuffles(kernel, weight),
    )
    if isinstance(engine, str):
        return left_to_engine("linear", f"{n}x{k}", engine)
    if engine.is_aiter and is_fp8:
        engine = replace(engine, same_as="aiter")
    if (named := option(runner, "fp8_gemm_runner_backend")) not in (None, "auto", "aiter"):
        engine = replace(engine, keep=named_baseline("--fp8-gemm-backend", named))
    problem = LinearProblem(
        n=n,
        k=k,
        fp8=E4M3FNUZ if fp8._is_fp8_fnuz else E4M3FN,
        out_dtype=dtype_name(runner.model_config.dtype),
        max_tokens=max_tokens(runner),
        keep_plain=_keep_plain_reason(runner, layer),
        has_bias=layer.bias is not None and not layer.skip_bias_add,
    )
    decision = planner.plan(LINEAR, problem, engine, weight.device)
    if decision.plan.backends == {ENGINE} and not decision.race:
        return decision.entry
    layer.rocm_moe_decision = decision
    shared, key = decision.plan.engine_layout, decision.key
    served = linear_op.share(key, kernel) if shared else linear_op.ServedLinear(key)
    method.w8a8_block_fp8_linear = served.run
    if not (shared and engine.is_aiter):
        layer.rocm_moe_layout = decision.plan.layout
    return decision.entry


def _refusal(method: Any, layer: Any) -> str | None:
    if type(method) not in METHODS:
        return f"the model has a method of its own, {type(method).__name__}"
    # Only models off the allow-list set this, and we never shuffle their weights.
    if getattr(layer, "keep_plain_weight_layout", False):
        return "the model reads it directly"
    for scheme in _OTHER_SCHEMES if type(method) is fp8.Fp8LinearMethod else ():
        if compat.read(method, scheme):
            return f"SGLang runs it as {scheme.rpartition('_')[2]}"
    block = compat.block_size(method) or ()
    if list(block) != [BLOCK, BLOCK] or layer.weight.dtype != torch.float8_e4m3fn:
        return f"its weight is not e4m3fn in blocks of {BLOCK}x{BLOCK}"
    scale = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
    if scale.dtype != torch.float32:
        return f"SGLang has packed its scales as {dtype_name(scale.dtype)}"
    return None


def _keep_plain_reason(runner: Runner, layer: Any) -> str | None:
    layers = 0 if runner.is_draft_worker else runner.model_config.hf_text_config.num_hidden_layers
    name = getattr(layer, "rocm_moe_name", "").removesuffix("_with_mqa")  # of fused_qkv_a_proj
    return allow_list.keep_plain_reason(architecture(runner), name, layers)
