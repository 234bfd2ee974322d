"""Reading a `FusedMoE` layer's weights, and what it computes.

Each function raises `NotServedError`, with the reason, for a layer that is left to SGLang.
"""

from __future__ import annotations

from typing import Any

import torch

from ...formats.spec import BPRESHUFFLE, PLAIN, Activation, Part, WeightFormat, gemm_layouts
from ...formats.weight import Weight, column_major, view_weight
from ..mxfp4_scales import SCALES
from . import compat, formats
from .formats import ROWS, NotServedError

GEMMS = ("w13", "w2")
_SCHEME_HOLDERS = ("CompressedTensorsFusedMoEMethod", "QuarkFusedMoEMethod")
_UNSET_FOR_AN_MLP = ("apply_router_weight_on_input", "no_combine", "use_tp_all_gather_activation")
# After "w13_" or "w2_": each part's names, of which a method has one.
_PART_NAMES: dict[Part, tuple[str, ...]] = {
    "data": ("weight_packed", "qweight", "weight"),
    "scale": ("weight_scale_inv", "scales", "weight_scale"),
    "zero": ("qzeros", "weight_zero_point"),
    "global_scale": ("weight_scale_2",),
}
# Parameters that say nothing of our result: INT4's indices, static scales for inputs that we
# quantise afresh, and per-tensor scales as they are repeated for aiter.
_UNREAD = (
    "weight_shape",
    "weight_g_idx",
    "g_idx",
    "g_idx_sort_indices",
    "input_scale",
    "weight_scale1",
    "input_global_scale",
    "weight_global_scale",  # which `invert_global_scales` reads
)
# The activations that have no constants, as (is gated, name).
_KINDS = {(True, "gelu"), (True, "gelu_tanh"), (False, "relu2")}


def method_of(layer: Any) -> Any:
    """Return the method or scheme that made a `FusedMoE` layer's weights."""
    holds_scheme = type(layer.quant_method).__name__ in _SCHEME_HOLDERS
    return layer.scheme if holds_scheme else layer.quant_method


def format_of(layer: Any) -> WeightFormat:
    return formats.from_method(method_of(layer), layer)


def quant_method_of(layer: Any) -> str:
    """Return the `quant_method` of the checkpoints that a layer's MX experts are loaded from."""
    kind = type(method_of(layer)).__name__
    if kind == "Mxfp4MoEMethod":
        return "mxfp4" if layer.quant_config.get_name() == "mxfp4" else "compressed-tensors"
    return "quark" if kind.startswith("Quark") else "fp8"


def require_known_parameters(layer: Any, format: WeightFormat) -> None:
    """Refuse a layer that has a parameter which we would ignore, such as a renamed bias."""
    read = [name for part in format.parts for name in _PART_NAMES.get(part, ())]
    known = {f"{gemm}_{name}" for gemm in GEMMS for name in (*read, "weight_bias", *_UNREAD)}
    for name, parameter in layer.named_parameters(recurse=False):
        if name not in known and parameter.numel():
            raise NotServedError(f"they have a {name}, which the plugin does not read")


def asks_for_four_bit_inputs(layer: Any) -> bool:
    """Return whether the checkpoint was calibrated for FP4 activations."""
    return (
        hasattr(layer, "w2_input_global_scale")
        or type(method_of(layer)).__name__ == "QuarkW4A4MXFp4MoE"
    )


def parameters(layer: Any, gemm: str) -> tuple[Any, Any]:
    """Return the parameters that hold the values and the scales of "w13" or "w2"."""
    return _parameter(layer, gemm, "data"), _parameter(layer, gemm, "scale")


def _parameter(layer: Any, gemm: str, part: Part) -> Any:
    held = layer._parameters  # a missing attribute is slow to look up, and this runs on each call
    for name in _PART_NAMES.get(part, ()):
        if (found := held.get(f"{gemm}_{name}")) is not None:
            return found
    return None


def marked_layout(layer: Any, gemm: str) -> str:
    """Return the layout by SGLang's mark. It is for planning alone, since a copy has no mark."""
    return BPRESHUFFLE if getattr(parameters(layer, gemm)[0], "is_shuffled", False) else PLAIN


def weight(layer: Any, gemm: str, format: WeightFormat, layout: str) -> Weight:
    """Return a view of "w13" or "w2" of experts in this layout. No tensor is copied."""
    found = ((part, _parameter(layer, gemm, part)) for part in format.parts)
    parts = {part: parameter.data for part, parameter in found if parameter is not None}
    if "zero" in parts and parts["zero"].dtype == torch.int32:  # loaded as [E, groups, N / 8]
        parts["zero"] = parts["zero"].mT
    if ROWS[format].pads_rows:
        padding = _parameter(layer, "w13", "data").shape[2] - layer.moe_runner_config.hidden_size
        parts["data"] = parts["data"][..., : parts["data"].shape[2] - padding]
    own = gemm_layouts(layout)[GEMMS.index(gemm)]
    return view_weight(format, parts, own, small_scales=SCALES.small)


def lay_out_scales(layer: Any, format: WeightFormat) -> None:
    """Make a four-bit layer's scales and zero points dense along N, and MXFP4's one byte each.

    The parameters keep their shapes and loaders, so that updates and EPLB still write to them.
    """
    layer.rocm_moe_scale_dtype = parameters(layer, "w2")[1].dtype
    for gemm in GEMMS:
        scale = parameters(layer, gemm)[1]
        if "zero" in format.parts and (zero := _parameter(layer, gemm, "zero")).element_size() == 1:
            zero.data = column_major(zero.data)
        if format.scale_bytes > 1:
            scale.data = column_major(scale.data)
            continue
        exponents = scale.data if scale.element_size() == 1 else scale.to(torch.float8_e8m0fnu)
        scale.data = column_major(exponents.view(torch.uint8)).view(exponents.dtype)


def invert_global_scales(layer: Any) -> None:
    """Keep compressed-tensors' NVFP4 divisors as factors, in a parameter that stays in place."""
    for gemm in GEMMS if hasattr(layer, "w2_weight_global_scale") else ():
        factor = 1 / getattr(layer, f"{gemm}_weight_global_scale").data
        factor = factor.squeeze(1) if factor.dim() == 2 else factor  # with no gate it is [E, 1]
        if (held := _parameter(layer, gemm, "global_scale")) is not None:
            held.data.copy_(factor)
        else:
            setattr(layer, f"{gemm}_weight_scale_2", torch.nn.Parameter(factor, False))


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
            if (zero := _parameter(layer, gemm, "zero")) is not None:
                zero.data = zero.data.contiguous()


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
    if (config.is_gated, kind) in _KINDS and alpha is None and limit is None:
        return Activation(kind)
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
