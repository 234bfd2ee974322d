"""Four-bit experts that SGLang refuses on ROCm, though it has a method that loads them.

AWQ gets the method of AutoRound's checkpoints, and asymmetric INT4 that of symmetric. Both run on
SGLang's Triton kernel, which takes zero points and so races ours. NVFP4 loads as weight-only.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from . import compat, model_load
from .hooks import Wrappers

_QUANTIZATION = "sglang.srt.layers.quantization"
COMPRESSED = f"{_QUANTIZATION}.compressed_tensors.compressed_tensors"
SCHEMES = f"{_QUANTIZATION}.compressed_tensors.schemes"
_INT4 = f"{SCHEMES}.CompressedTensorsWNA16TritonMoE"


def wrappers() -> Wrappers:
    return {
        f"{_QUANTIZATION}.awq.awq.AWQConfig.get_quant_method": _awq_method,
        f"{COMPRESSED}.CompressedTensorsConfig._get_moe_scheme_from_dict": _compressed_scheme,
        f"{_INT4}.create_weights": _load_zero_points,
        f"{_INT4}.get_triton_quant_info": _with_zero_points,
    }


def _awq_method(get_method: Callable[..., Any], config: Any, layer: Any, prefix: str) -> Any:
    method = get_method(config, layer, prefix)
    if method is not None or not (isinstance(layer, FusedMoE) and model_load.serving("experts")):
        return method
    names = "group_size", "zero_point", "modules_to_not_convert"
    fields = {"quant_method": "awq", "bits": 4} | {name: getattr(config, name) for name in names}
    wna16 = compat.read(f"{_QUANTIZATION}.moe_wna16", "MoeWNA16Config")
    return wna16.from_config(fields).get_quant_method(layer, prefix)


def _compressed_scheme(
    get_scheme: Callable[..., Any], config: Any, scheme_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    try:
        return get_scheme(config, scheme_dict, *args, **kwargs)
    except ValueError:
        weights, inputs = scheme_dict["weights"], scheme_dict.get("input_activations")
        if not (model_load.serving("experts") and compat.read(COMPRESSED, "_is_hip")):
            raise
        if config._is_fp4a4_nvfp4(weights, inputs):  # a Radeon's version passes for Blackwell's
            return compat.read(SCHEMES, "CompressedTensorsW4A16Nvfp4MoE")(True)
        is_int4 = config._is_wNa16_group_channel(weights, inputs) and weights.num_bits == 4
        if not (is_int4 and weights.group_size) or weights.symmetric or weights.actorder == "group":
            raise
        return compat.read(SCHEMES, "CompressedTensorsWNA16TritonMoE")(config, weight_quant=weights)


def _load_zero_points(
    create: Callable[..., None], scheme: Any, layer: Any, *args: Any, **kwargs: Any
) -> None:
    """Transpose zero points as they load. SGLang makes them transposed, and does all else so."""
    create(scheme, layer, *args, **kwargs)
    for zero in () if scheme.sym else _zero_points(layer):
        zero.weight_loader = functools.partial(_load_transposed, zero.weight_loader)


def _load_transposed(
    load: Callable[..., Any], param: Any, loaded_weight: Any, *args: Any, **kwargs: Any
) -> Any:
    return load(param, loaded_weight.mT.contiguous(), *args, **kwargs)


def _zero_points(layer: Any) -> tuple[Any, Any]:
    return layer.w13_weight_zero_point, layer.w2_weight_zero_point


def _with_zero_points(get_info: Callable[..., Any], scheme: Any, layer: Any) -> Any:
    """Give SGLang's kernel the int32 zero points [E, groups, N / 8] as bytes [E, N / 2, groups]."""
    info = get_info(scheme, layer)
    if not scheme.sym:
        info.w13_zp, info.w2_zp = (zero.data.view(torch.uint8).mT for zero in _zero_points(layer))
    return info
