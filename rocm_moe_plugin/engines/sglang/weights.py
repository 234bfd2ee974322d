"""The layout of served weights, from loading on.

A layer is planned with `rocm_moe_layout`, and `aiter_bpreshuffled`, SGLang's own mark, says
whether its bytes are shuffled at this moment. Whatever writes weights finds them plain, so an
update may bring all of them or half of one, and post-process them any number of times.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...formats.layout import shuffle, unshuffle
from ...gemm.problem import BPRESHUFFLE, PLAIN
from .hooks import Wrappers, find

_REMEDY = "Start the server with ROCM_MOE_LINEAR=off and ROCM_MOE_EXPERTS=off to allow it."
NO_UPDATE = (
    "rocm-moe-plugin refuses this weight update: SGLang cannot load e4m3fn weights over the "
    "e4m3fnuz ones that it has made for this GPU. Restart the server on the new weights."
)
NO_EXPORT = (
    "rocm-moe-plugin refuses to export weights: whatever loads them would take them to be in "
    f"the layout of SGLang's own kernels. {_REMEDY}"
)


def _component(name: str) -> str:
    """Return the dotted name of a part of the model runner. Older runners do it all themselves."""
    runner = "sglang.srt.model_executor.model_runner"
    return part if find(part := f"{runner}_components.{name}") else f"{runner}.ModelRunner"


def wrappers() -> Wrappers:
    updater = _component("weight_updater.WeightUpdater")
    distributed = f"{updater}.load_weights_from_distributed"
    return {
        f"{updater}.update_weights_from_disk": _update,
        f"{updater}.update_weights_from_ipc": _update,
        f"{updater}.update_weights_from_tensor": _update,
        distributed if find(distributed) else distributed.replace("load_", "update_"): _update,
        **export_wrappers(),
    }


def export_wrappers() -> Wrappers:
    exporter = _component("weight_exporter.WeightExporter")
    return {
        f"{exporter}.save_remote_model": _save,
        f"{exporter}.save_sharded_model": _save,
        f"{exporter}.send_weights_to_remote_instance": _send,
    }


def block_fp8_method(layer: Any) -> Any:
    """The scheme or quantisation method that holds a layer's block-FP8 kernel, if it has one."""
    method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
    has_kernel = getattr(method, "w8a8_block_fp8_linear", None) is not None
    return method if has_kernel and getattr(method, "block_quant", True) else None


def is_served(layer: Any) -> bool:
    return hasattr(layer, "rocm_moe_layout")


def lay_out(model: torch.nn.Module, *, plain: bool = False) -> None:
    """Rearrange each served weight in place, to its planned layout or to the plain one."""
    for layer in _served(model):
        shuffled = (PLAIN if plain else layer.rocm_moe_layout) == BPRESHUFFLE
        if shuffled != getattr(layer, "aiter_bpreshuffled", False):
            layer.weight.data.copy_((shuffle if shuffled else unshuffle)(layer.weight.data))
            layer.aiter_bpreshuffled = layer.weight.is_shuffled = shuffled
        if layer.weight.dtype == torch.float8_e4m3fnuz:  # SGLang then refuses before it begins
            layer._derived_weight_cache_error = NO_UPDATE


def _served(model: torch.nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if is_served(layer)]


def _model_of(owner: Any) -> torch.nn.Module:
    return owner.get_model() if hasattr(owner, "get_model") else owner.model


def _update(update: Callable[..., Any], updater: Any, *args: Any, **kwargs: Any) -> Any:
    model = _model_of(updater)
    if any(layer.weight.dtype == torch.float8_e4m3fnuz for layer in _served(model)):
        return False, NO_UPDATE
    lay_out(model, plain=True)
    try:
        return update(updater, *args, **kwargs)
    finally:
        lay_out(model)


def _is_laid_out(exporter: Any) -> bool:
    """Whether any weight is in a layout of ours: a served linear, or MXFP4 experts."""
    layers = _model_of(exporter).modules()
    return any(is_served(layer) or hasattr(layer, "rocm_moe_keeps_mxfp4") for layer in layers)


def _save(save: Callable[..., Any], exporter: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_laid_out(exporter):
        raise RuntimeError(NO_EXPORT)
    return save(exporter, *args, **kwargs)


def _send(send: Callable[..., Any], exporter: Any, *args: Any, **kwargs: Any) -> Any:
    return (False, NO_EXPORT) if _is_laid_out(exporter) else send(exporter, *args, **kwargs)
