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
from ...formats.fp4 import Fp4Weight
from ...formats.int4 import Int4Weight
from ...formats.spec import BLOCK, BPRESHUFFLE, PLAIN, Activation, WeightFormat
from ...formats.weight import Weight, column_major
from ..mxfp4_scales import SCALES
from . import compat

GEMMS = ("w13", "w2")
_SCHEME_HOLDERS = ("CompressedTensorsFusedMoEMethod", "QuarkFusedMoEMethod")
_UNSET_FOR_AN_MLP = ("apply_router_weight_on_input", "no_combine", "use_tp_all_gather_activation")
# After "w13_" or "w2_": the parameters that we read, and INT4's that say nothing of the result.
_KNOWN_PARAMETERS = (
    *("weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_bias"),
    *("weight_shape", "weight_g_idx", "g_idx_sort_indices"),
)


class NotServedError(Exception):
    """The plugin leaves a layer to SGLang. The message says why."""


def method_of(layer: Any) -> Any:
    """Return the method or scheme that made a `FusedMoE` layer's weights."""
    holds_scheme = type(layer.quant_method).__name__ in _SCHEME_HOLDERS
    return layer.scheme if holds_scheme else layer.quant_method


def _fp8_checkpoint(method: Any, layer: Any) -> WeightFormat:
    if compat.read(method, "is_fp4_expert"):
        return spec.MXFP4
    return _fp8(layer, compat.block_size(method))


def _fp8(layer: Any, sizes: list[int] | None) -> WeightFormat:
    data, scale = parameters(layer, "w2")
    if layer._parameters.get("w13_input_scale") is not None:
        raise NotServedError("their activations have static scales")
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
    if not compat.read(method, "is_checkpoint_mxfp4_serialized"):
        raise NotServedError("SGLang quantises them to MXFP4 as it loads them")
    return spec.MXFP4


# By the exact class, since a subclass may store or compute something else.
_FORMATS: dict[str, Callable[[Any, Any], WeightFormat]] = {
    "Fp8MoEMethod": _fp8_checkpoint,
    "CompressedTensorsW8A8Fp8MoE": lambda method, layer: _fp8(layer, method.weight_block_size),
    "QuarkW8A8FP8MoE": lambda method, layer: _fp8(layer, None),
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


def require_known_parameters(layer: Any) -> None:
    """Refuse a layer that has a parameter which we would ignore, such as a renamed bias."""
    known = {f"{gemm}_{name}" for gemm in GEMMS for name in _KNOWN_PARAMETERS}
    for name, _ in layer.named_parameters(recurse=False):
        if name not in known:
            raise NotServedError(f"they have a {name}, which the plugin does not read")


def asks_for_four_bit_inputs(layer: Any) -> bool:
    """Whether the checkpoint was calibrated for FP4 activations."""
    return type(method_of(layer)).__name__ == "QuarkW4A4MXFp4MoE"


def parameters(layer: Any, gemm: str) -> tuple[Any, Any]:
    """Return the parameters that hold the values and the scales of "w13" or "w2"."""
    held = layer._parameters  # a missing attribute is slow to look up, and this runs on each call
    data = held.get(f"{gemm}_weight_packed", held.get(f"{gemm}_weight"))
    return data, held.get(f"{gemm}_weight_scale_inv", held.get(f"{gemm}_weight_scale"))


def marked_layout(layer: Any, gemm: str) -> str:
    """Return the layout by SGLang's mark. It is for planning alone, since a copy has no mark."""
    return BPRESHUFFLE if getattr(parameters(layer, gemm)[0], "is_shuffled", False) else PLAIN


def weight(layer: Any, gemm: str, format: WeightFormat, layout: str) -> Weight:
    """Return a view of a layer's "w13" or "w2". No tensor is copied."""
    values, scales = parameters(layer, gemm)
    data, scale = values.data, scales.data
    if format == spec.MXFP4:
        packed, exponents = data.view(torch.uint8), scale.view(torch.uint8)
        return Fp4Weight(packed, exponents, None, format.name, small_scales=SCALES.small)
    if format.is_four_bit:
        return Int4Weight(data.view(torch.int32), scale)
    if format == spec.CHANNEL_FP8:
        return ChannelScaleWeight(data, scale.flatten(1), layout)
    return BlockScaleWeight(data, scale, layout, format.group or BLOCK)


def lay_out_scales(layer: Any, format: WeightFormat) -> None:
    """Make a four-bit layer's scales dense along N, and MXFP4's one byte each.

    The parameters keep their shapes and loaders, so that updates and EPLB still write to them.
    """
    layer.rocm_moe_scale_dtype = parameters(layer, "w2")[1].dtype
    for gemm in GEMMS:
        scale = parameters(layer, gemm)[1]
        if format != spec.MXFP4:
            scale.data = column_major(scale.data)
            continue
        exponents = scale.data if scale.element_size() == 1 else scale.to(torch.float8_e8m0fnu)
        scale.data = column_major(exponents.view(torch.uint8)).view(exponents.dtype)


def inspect_scales(layer: Any, *, may_change: bool = False) -> None:
    """Have the exact MXFP4 decoder run if this layer's scales need it. See `Mxfp4Scales`."""
    for gemm in GEMMS:
        scale = parameters(layer, gemm)[1].data.view(torch.uint8)
        SCALES.inspect(scale, f"{gemm} of layer {layer.layer_id}", may_change=may_change)


def restore_scales(layer: Any) -> None:
    """Undo `lay_out_scales`, if it was done."""
    if dtype := vars(layer).pop("rocm_moe_scale_dtype", None):
        for gemm in GEMMS:
            scale = parameters(layer, gemm)[1]
            scale.data = scale.data.to(dtype).contiguous()


def biases(layer: Any) -> list[torch.Tensor]:
    """Return the biases of both GEMMs, or none. SGLang's loaders zero w2's on TP ranks after 0."""
    found = (layer._parameters.get(f"{gemm}_weight_bias") for gemm in GEMMS)
    method = method_of(layer)
    are_unused = type(method).__name__ == "Mxfp4MoEMethod" and not method.with_bias
    return [] if are_unused else [bias.data for bias in found if bias is not None]


def activation_of(config: Any) -> Activation:
    """Return what a `MoeRunnerConfig` computes between the GEMMs. Its name alone does not say."""
    for name in _UNSET_FOR_AN_MLP:
        if compat.read(config, name):
            raise NotServedError(f"the model sets {name}")
    kind, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    if not config.is_gated or kind not in ("silu", "situ"):
        raise NotServedError(
            f"their activation is {'gated' if config.is_gated else 'plain'} {kind}"
        )
    if kind == "situ":
        return Activation("situ", beta=alpha or 4.0, linear_beta=limit)
    if (offset := compat.read(config, "gemm1_beta")) not in (None, 1):
        raise NotServedError(f"the model sets gemm1_beta={offset}")
    if alpha is not None:
        interleaved = compat.read(config, "gate_up_interleaved")
        return Activation("swigluoai", limit, alpha, interleaved=interleaved)
    if limit is not None:
        raise NotServedError("the model clamps the gate after its SiLU")
    return Activation(limit=compat.read(config, "swiglu_limit") or None)
