"""The hook on INT4 and MXFP4 experts.

vLLM's quantisation method for the checkpoint still creates and loads the parameters. For a layer
that we serve, `ServedMethod` takes over the rest: vLLM would pad and repack the weights for its
own kernel, and ours read the checkpoint's bytes.
"""

from __future__ import annotations

import functools
import os
from importlib import import_module
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEQuantConfig,
    int4_w4a16_moe_quant_config,
)
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.utils import replace_parameter

from ...formats.spec import PLAIN
from ..mxfp4_scales import SCALES
from ..patches import Patch, applied, wrap
from ..planner import Planner
from . import compat, formats, policy, weights
from .experts_choice import choose, decline, guarded
from .experts_kernel import as_weight
from .layer_facts import remember_layer, values_name, values_of

_QUANTIZATION = "vllm.model_executor.layers.quantization"
_MXFP4_SELECTORS = (  # by the module that has imported each
    ("mxfp4", "select_mxfp4_moe_backend"),
    ("mxfp4", "select_deepseek_v4_mxfp4_moe_backend"),
    ("quark.quark_moe", "select_mxfp4_moe_backend"),
)


def patch(planner: Planner) -> Patch:
    hook = functools.partial(_get_quant_method, planner)
    parameters = "self", "prefix", "quant_config", "moe_config"
    return wrap(RoutedExperts, "_get_quant_method", hook, *parameters)


def _get_quant_method(
    planner: Planner, stock: Any, layer: Any, prefix: str, quant_config: Any, moe_config: Any
) -> Any:
    remember_layer(moe_config, layer)
    build = functools.partial(stock, layer, prefix, quant_config, moe_config)
    try:
        method, refused = build(), None
    except NotImplementedError as error:  # if it has no MXFP4 kernel for this GPU, we may have
        method, refused = _build_with_no_kernel(build), error

    def decide() -> type | None:
        stored = formats.from_method(method, quant_config)
        if isinstance(stored, str):
            decline(moe_config, stored)
        elif stored and (reason := _refusal(layer, stored)):
            decline(moe_config, reason, stored.format)
        elif stored:
            own = None if refused else compat.experts_class(method)
            return choose(planner, moe_config, stored.format, own, stored.input_bits)
        return None

    ours = guarded(planner, moe_config, decide)
    if ours:
        method.__class__, method.experts_cls = _served_class(method.__class__), ours
        method.mxfp4_backend = Mxfp4MoeBackend.EMULATION  # if a model asks: bytes as loaded
        config = get_current_vllm_config()
        updates = config.weight_transfer_config is not None
        method.scales_may_change = updates or config.parallel_config.enable_eplb
    elif refused:
        entry = getattr(moe_config, "rocm_moe_entry", None)
        reasons = "; ".join(entry.remarks()) if entry else formats.OTHER_FORMAT
        raise NotImplementedError(f"{refused} Nor does rocm-moe-plugin serve it: {reasons}")
    return method


def _build_with_no_kernel(build: Any) -> Any:
    lenient = (
        wrap(import_module(f"{_QUANTIZATION}.{module}"), name, _select_no_kernel)
        for module, name in _MXFP4_SELECTORS
    )
    with applied(lenient):
        return build()


def _select_no_kernel(*_: Any, **__: Any) -> tuple[Mxfp4MoeBackend, None]:
    return Mxfp4MoeBackend.EMULATION, None


def _refusal(layer: Any, stored: formats.Stored) -> str | None:
    seams = "_get_quant_method", "forward_modular"
    if any(getattr(type(layer), name) is not getattr(RoutedExperts, name) for name in seams):
        return f"the model runs them through its own {type(layer).__name__}"
    return policy.POLICY.inputs_refusal(os.environ) if stored.input_bits < 16 else None


@functools.cache
def _served_class(stock: type) -> type:
    return type(stock.__name__, (ServedMethod, stock), {})  # vLLM's loaders go by the name


class ServedMethod(FusedMoEMethodBase):
    """All that a quantisation method does once its weights are loaded."""

    experts_cls: Any
    scales_may_change: bool  # while graphs hold the kernels
    is_monolithic = skip_forward_padding = has_unpadded_output = False
    supports_pre_processed_weights = False  # the weight cache's would be in another layout
    supports_eplb = True

    def maybe_roundup_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.experts_cls.problem.hidden, self.experts_cls.problem.width

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in "w13", "w2":
            values, scale = values_name(layer, name), f"{name}_weight_scale"
            if compat.is_transposed(getattr(layer, values)):
                weights.mark_relaid(layer, as_loaded=False)
                replace_parameter(layer, values, getattr(layer, values).data.mT.contiguous())
                replace_parameter(layer, scale, getattr(layer, scale).data.mT)
            weights.prepare_scale(layer, scale)
            parts = getattr(layer, values).data, getattr(layer, scale).data
            weight = as_weight(self.experts_cls.problem.format, *parts, PLAIN)
            weight.check(name)
            SCALES.inspect(weight, f"{layer.layer_name}.{scale}", may_change=self.scales_may_change)
        config = self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        tables = layer._expert_routing_tables()
        prepare = maybe_make_prepare_finalize(self.moe, config, tables, allow_new_interface=True)
        self.moe_kernel = FusedMoEKernel(prepare, self.experts_cls(self.moe, config))

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        spec = self.experts_cls.problem.format
        dtype = formats.ROWS[spec].dtype
        if dtype == "int4_w4a16" and not self.moe.has_bias:  # for vLLM's own kernel to take calls
            scales = layer.w13_weight_scale, layer.w2_weight_scale
            return int4_w4a16_moe_quant_config(*scales, None, None, block_shape=[0, spec.group])
        # vLLM's loaders have zeroed w2's bias on every tensor-parallel rank but the first.
        return FusedMoEQuantConfig.make(
            weight_dtype=dtype.partition("_")[0],
            w1_scale=layer.w13_weight_scale,
            w2_scale=layer.w2_weight_scale,
            w1_bias=layer.w13_bias if self.moe.has_bias else None,
            w2_bias=layer.w2_bias if self.moe.has_bias else None,
        )

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        return self.moe_kernel.apply(
            x,
            values_of(layer, "w13"),
            values_of(layer, "w2"),
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
