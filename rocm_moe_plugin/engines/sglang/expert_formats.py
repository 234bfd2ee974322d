"""How each of SGLang's quantisation methods stores its experts, and what they compute.

Each function raises `NotServedError`, with the reason, for a layer that is left to SGLang.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...formats import spec
from ...formats.block_fp8 import BlockScaleWeight
from ...formats.channel_fp8 import ChannelScaleWeight
from ...formats.fp4 import Fp4Weight, warn_of_large_scales
from ...formats.int4 import Int4Weight
from ...formats.spec import BLOCK, BPRESHUFFLE, PLAIN, Activation, WeightFormat
from ...formats.weight import Weight, column_major

GEMMS = ("w13", "w2")
_SCHEME_HOLDERS = ("CompressedTensorsFusedMoEMethod", "QuarkFusedMoEMethod")
_UNSET_FOR_AN_MLP = ("apply_router_weight_on_input", "no_combine", "use_tp_all_gather_activation")


class NotServedError(Exception):
    """The plugin leaves a layer to SGLang. The message says why."""


def method_of(layer: Any) -> Any:
    """Return the method or scheme that made a `FusedMoE` layer's weights."""
    holds_scheme = type(layer.quant_method).__name__ in _SCHEME_HOLDERS
    return layer.scheme if holds_scheme else layer.quant_method


def _fp8(method: Any, layer: Any) -> WeightFormat:
    if getattr(method, "is_fp4_expert", False):
        return spec.MXFP4
    data, scale = parameters(layer, "w2")
    if getattr(layer, "w13_input_scale", None) is not None:
        raise NotServedError("their activations have static scales")
    # Older releases keep it in the configuration alone. Newer ones may refine it for the layer.
    owner = (
        method if hasattr(method, "weight_block_size") else getattr(method, "quant_config", None)
    )
    sizes = getattr(owner, "weight_block_size", None)
    if not sizes and scale.shape[:2] == data.shape[:2]:
        return spec.CHANNEL_FP8
    if not sizes:
        raise NotServedError("their weights have one scale for each tensor")
    if sizes[0] != sizes[1] or sizes[0] not in spec.BLOCK_FP8_BY_SIZE:
        raise NotServedError(f"their scale blocks are {sizes[0]}x{sizes[1]}")
    return spec.BLOCK_FP8_BY_SIZE[sizes[0]]


def _int4(method: Any, layer: Any) -> WeightFormat:
    if method.num_bits != 4 or not method.sym:
        raise NotServedError("their weights are not symmetric INT4")
    if method.actorder not in (None, "static", "weight"):
        raise NotServedError("their weights are in activation order")
    if method.group_size not in spec.INT4_BY_GROUP:
        raise NotServedError(f"their INT4 groups are {method.group_size}, not 32, 64 or 128")
    return spec.INT4_BY_GROUP[method.group_size]


def _quark_mxfp4(method: Any, layer: Any) -> WeightFormat:
    if not getattr(method, "is_checkpoint_mxfp4_serialized", True):
        raise NotServedError("SGLang quantises them to MXFP4 as it loads them")
    return spec.MXFP4


# By the exact class, since a subclass may store or compute something else.
_FORMATS: dict[str, Callable[[Any, Any], WeightFormat]] = {
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoE": _fp8,
    "QuarkW8A8FP8MoE": _fp8,
    "CompressedTensorsWNA16TritonMoE": _int4,
    "Mxfp4MoEMethod": lambda method, layer: spec.MXFP4,
    "QuarkW4A4MXFp4MoE": _quark_mxfp4,
}


def format_of(layer: Any) -> WeightFormat:
    method = method_of(layer)
    if (name := type(method).__name__) == "UnquantizedFusedMoEMethod":
        raise NotServedError("their weights are not quantised")
    if name not in _FORMATS:
        raise NotServedError(f"SGLang holds them in {name}, which the plugin does not read")
    return _FORMATS[name](method, layer)


def asks_for_four_bit_inputs(layer: Any) -> bool:
    """Whether the checkpoint was calibrated for FP4 activations."""
    return type(method_of(layer)).__name__ == "QuarkW4A4MXFp4MoE"


def parameters(layer: Any, gemm: str) -> tuple[Any, Any]:
    """Return the parameters that hold the values and the scales of "w13" or "w2"."""
    held = layer._parameters  # a missing attribute is slow to look up, and this runs on each call
    data = held.get(f"{gemm}_weight_packed", held.get(f"{gemm}_weight"))
    return data, held.get(f"{gemm}_weight_scale_inv", held.get(f"{gemm}_weight_scale"))


def weight(layer: Any, gemm: str, format: WeightFormat) -> Weight:
    """Return a view of a layer's "w13" or "w2". No tensor is copied."""
    values, scales = parameters(layer, gemm)
    data, scale = values.data, scales.data
    if format == spec.MXFP4:
        packed, exponents = data.view(torch.uint8), scale.view(torch.uint8)
        return Fp4Weight(packed, exponents, None, format.name, small_scales=True)
    if format.is_four_bit:
        return Int4Weight(data.view(torch.int32), scale)
    layout = BPRESHUFFLE if getattr(values, "is_shuffled", False) else PLAIN
    if format == spec.CHANNEL_FP8:
        return ChannelScaleWeight(data, scale.flatten(1), layout)
    return BlockScaleWeight(data, scale, layout, format.group or BLOCK)


def lay_out_scales(layer: Any, format: WeightFormat) -> None:
    """Make a four-bit layer's scales dense along N, and MXFP4's one byte each.

    The parameters keep their shapes and loaders, so that updates and EPLB still write to them.
    """
    for gemm in GEMMS if format.is_four_bit else ():
        scale = parameters(layer, gemm)[1]
        if format != spec.MXFP4:
            scale.data = column_major(scale.data)
            continue
        exponents = scale.data if scale.element_size() == 1 else scale.to(torch.float8_e8m0fnu)
        scale.data = column_major(exponents.view(torch.uint8)).view(exponents.dtype)
        warn_of_large_scales(scale.data.view(torch.uint8), f"{gemm} of layer {layer.layer_id}")


def biases(layer: Any) -> list[torch.Tensor]:
    """Return the biases of both GEMMs, or none. SGLang's loaders zero w2's on TP ranks after 0."""
    found = (getattr(layer, f"{gemm}_weight_bias", None) for gemm in GEMMS)
    has_bias = getattr(method_of(layer), "with_bias", True)  # MXFP4 may allocate unused ones
    return [bias.data for bias in found if bias is not None and has_bias]


def activation_of(config: Any) -> Activation:
    """Return what a `MoeRunnerConfig` computes between the GEMMs. Its name alone does not say."""
    for name in _UNSET_FOR_AN_MLP:
        if getattr(config, name, False):
            raise NotServedError(f"the model sets {name}")
    kind, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    if not config.is_gated or kind not in ("silu", "situ"):
        raise NotServedError(
            f"their activation is {'gated' if config.is_gated else 'plain'} {kind}"
        )
    if kind == "situ":
        return Activation("situ", beta=alpha or 4.0, linear_beta=limit)
    if (offset := getattr(config, "gemm1_beta", None)) not in (None, 1):
        raise NotServedError(f"the model sets gemm1_beta={offset}")
    if alpha is not None:
        interleaved = getattr(config, "gate_up_interleaved", True)
        return Activation("swigluoai", limit, alpha, interleaved=interleaved)
    if limit is not None:
        raise NotServedError("the model clamps the gate after its SiLU")
    return Activation(limit=getattr(config, "swiglu_limit", None) or None)
