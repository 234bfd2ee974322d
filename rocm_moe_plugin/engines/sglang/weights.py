"""The layout of served weights, from loading on.

A layer is planned with `rocm_moe_layout`, and `aiter_bpreshuffled`, SGLang's own mark, says
whether its bytes are shuffled at this moment. Whatever writes weights finds them plain, so an
update may bring all of them or half of one, and post-process them any number of times.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase

from ...formats.layout import shuffle, unshuffle
from ...formats.spec import BPRESHUFFLE, PLAIN
from ..planner import Gather
from . import compat, expert_formats
from .hooks import Wrappers
from .protocols import Runner

logger = logging.getLogger(__name__)

_REMEDY = "Start the server with ROCM_MOE_LINEAR=off and ROCM_MOE_EXPERTS=off to allow it."
NO_UPDATE = (
    "rocm-moe-plugin refuses this weight update: SGLang cannot load e4m3fn weights over the "
    "e4m3fnuz ones that it has made for this GPU. Restart the server on the new weights."
)
NO_EXPORT = (
    "rocm-moe-plugin refuses to export weights: whatever loads them would take them to be in "
    f"the layout of SGLang's own kernels. {_REMEDY}"
)

_OUR_LAYOUT_MARKS = {"rocm_moe_layout", "rocm_moe_scale_dtype"}  # on linears, and on experts
# By `is_draft_worker`, whether some rank holds that model in a way that SGLang alone would not.
_has_our_layout: dict[bool, bool] = {}


def wrappers() -> Wrappers:
    updater = compat.runner_component("weight_updater", "WeightUpdater")
    return {
        f"{updater}.update_weights_from_disk": _update,
        f"{updater}.update_weights_from_ipc": _update,
        f"{updater}.update_weights_from_tensor": _update,
        f"{updater}.{compat.distributed_update(updater)}": _update,
        **_export_wrappers(),
    }


def _export_wrappers() -> Wrappers:
    """Return hooks that refuse as each method reports its own failures."""
    exporter = compat.runner_component("weight_exporter", "WeightExporter")
    failures = {
        "get_weights_by_name": _log,
        "init_weights_send_group_for_remote_instance": _fail,
        "save_remote_model": _raise,
        "save_sharded_model": _raise,
        "send_weights_to_remote_instance": _fail,
    }
    return {f"{exporter}.{name}": functools.partial(_export, how) for name, how in failures.items()}


def block_fp8_method(layer: Any) -> Any:
    """Return the scheme or quantisation method of a linear whose scales are in blocks.

    Either of two attributes shows that, so a layer is still reported if SGLang renames one.
    """
    method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
    has_kernel = getattr(method, "w8a8_block_fp8_linear", None) is not None
    has_blocks = isinstance(layer, LinearBase) and getattr(method, "weight_block_size", None)
    return method if has_blocks or (has_kernel and getattr(method, "block_quant", True)) else None


def kernel_name(kernel: Any) -> str:
    """Return the name of the function that a method runs a linear with."""
    function = kernel.func if isinstance(kernel, functools.partial) else kernel
    return getattr(function, "__name__", type(kernel).__name__)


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


def disown(layer: Any) -> None:
    """Leave a weight that is in SGLang's own layout to SGLang's updates and exports."""
    vars(layer).pop("rocm_moe_layout", None)
    if vars(layer).get("_derived_weight_cache_error") is NO_UPDATE:
        layer._derived_weight_cache_error = None


def _served(model: torch.nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if is_served(layer)]


def _update(update: Callable[..., Any], updater: Any, *args: Any, **kwargs: Any) -> Any:
    model = compat.model_of(updater)
    if any(layer.weight.dtype == torch.float8_e4m3fnuz for layer in _served(model)):
        return False, NO_UPDATE
    lay_out(model, plain=True)
    try:
        return update(updater, *args, **kwargs)
    finally:
        lay_out(model)
        for layer in model.modules():
            if hasattr(layer, "rocm_moe_skipped_step"):  # FP4 experts that we serve
                expert_formats.invert_global_scales(layer)
                expert_formats.inspect_scales(layer)


def settle_exports(runner: Runner, gather: Gather, *, built_otherwise: bool) -> None:
    """Decide whether weights may be exported. Every rank that `gather` reaches must call this.

    An export is made rank by rank, and of the draft model after the main one. So that no part of
    one is written, all refuse if any would.
    """
    own = any(vars(layer).keys() & _OUR_LAYOUT_MARKS for layer in runner.model.modules())
    _has_our_layout[runner.is_draft_worker] = any(gather(own or built_otherwise))


def _export(
    refuse: Callable[[], Any], export: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return refuse() if any(_has_our_layout.values()) else export(*args, **kwargs)


def _raise() -> None:
    raise RuntimeError(NO_EXPORT)


def _fail() -> tuple[bool, str]:
    return False, NO_EXPORT


def _log() -> None:
    logger.error("%s", NO_EXPORT)
