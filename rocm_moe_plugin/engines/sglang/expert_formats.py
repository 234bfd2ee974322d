"""Reading a `FusedMoE` layer's weights, and what it computes.

Each function raises `NotServedError`, with the reason, for a layer that is left to SGLang.
"""

from __future__ import annotations

from typing import Any

import torch

from ...formats.spec import BPRESHUFFLE, PLAIN, Activation, WeightFormat
from ...formats.weight import Parts, Weight, column_major, view_weight
from ..mxfp4_scales import SCALES
from . import compat, formats
from .formats import NotServedError

GEMMS = ("w13", "w2")
_SCHEME_HOLDERS = ("CompressedTensorsFusedMoEMethod", "QuarkFusedMoEMethod")
_UNSET_FOR_AN_MLP = ("apply_router_weight_on_input", "no_combine", "use_tp_all_gather_activation")
# After "w13_" or "w2_": the parameters that we read, and INT4's that say nothing of the result.
_KNOWN_PARAMETERS = (
    *("weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_bias"),
    *("weight_shape", "weight_g_idx", "g_idx_sort_indices"),
)


def method_of(layer: Any) -> Any:
    """Return the method or scheme that made a `FusedMoE` layer's weights."""
    holds_scheme = type(layer.quant_method).__name__ in _SCHEME_HOLDERS
    return layer.scheme if holds_scheme else layer.quant_method


def format_of(layer: Any) -> WeightFormat:
    return formats.from_method(method_of(layer), layer)


def require_known_parameters(layer: Any) -> None:
    """Refuse a layer that has a parameter which we would ignore, such as a renamed bias."""
    known = {f"{gemm}_{name}" for gemm in GEMMS for name in _KNOWN_PARAMETERS}
    for name, _ in layer.named_parameters(recurse=False):
        if name not in known:
            raise NotServedError(f"they have a {name}, which the plugin does not read")


def asks_for_four_bit_inputs(layer: Any) -> bool:
    """Return whether the checkpoint was calibrated for FP4 activations."""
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
    parts: Parts = {"data": values.data, "scale": scales.data}
    return view_weight(format, parts, layout, small_scales=SCALES.small)


def lay_out_scales(layer: Any, format: WeightFormat) -> None:
    """Make a four-bit layer's scales dense along N, and MXFP4's one byte each.

    The parameters keep their shapes and loaders, so that updates and EPLB still write to them.
    """
    layer.rocm_moe_scale_dtype = parameters(layer, "w2")[1].dtype
    for gemm in GEMMS:
        scale = parameters(layer, gemm)[1]
        if format.scale_bytes > 1:
            scale.data = column_major(scale.data)
            continue
        exponents = scale.data if scale.element_size() == 1 else scale.to(torch.float8_e8m0fnu)
        scale.data = column_major(exponents.view(torch.uint8)).view(exponents.dtype)


def inspect_scales(layer: Any, *, may_change: bool = False) -> None:
    """Have the exact MXFP4 decoder run if this layer's scales need it. See `Mxfp4Scales`."""
    for gemm in GEMMS:
        held = weight(layer, gemm, format_of(layer), PLAIN)
        SCALES.inspect(held, f"{gemm} of layer {layer.layer_id}", may_change=may_change)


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
