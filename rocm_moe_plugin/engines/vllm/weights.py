"""A served layer's weights across loads, reloads and exports.

vLLM knows only the plain layout, and repeats its post-load hook on whatever bytes a layer then
holds: a new checkpoint's, our own earlier output, or some rows of each. Every row is shuffled
exactly once all the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.model_executor.model_loader import reload
from vllm.model_executor.utils import replace_parameter

from ...formats.fp8 import scale_to_fp32
from ...formats.layout import shuffle, unshuffle
from ...formats.spec import BPRESHUFFLE
from ..patches import Patch, wrap
from . import compat

PANEL = 16  # rows that the shuffle mixes with each other, and with no other

# On each layer that holds our output: its panels' checksums if it is shuffled, or else None.
_MARK = "rocm_moe_checksums"
_SCALES = "rocm_moe_scales"  # on four-bit experts: the names of the scales that we have reordered
_RELAID = "rocm_moe_as_loaded"  # on experts that vLLM would have laid out otherwise


def patches() -> list[Patch]:
    lifecycle = compat.read(reload, "lifecycle")
    if compat.read(lifecycle, "begin_direct_reload") is None:  # it reloads into new tensors only
        return []
    return [wrap(lifecycle, "begin_direct_reload", _begin_direct_reload, "model")]


def scale_name(layer: Any) -> str:
    """Return the block scale's name, which `fp8` checkpoints spell differently from the rest."""
    has_inv = getattr(layer, "weight_scale_inv", None) is not None
    return "weight_scale_inv" if has_inv else "weight_scale"


def prepare(layer: Any, convert: Callable[[Any], None], layout: str, *, keep_padding: bool) -> None:
    """Run vLLM's own `convert` (to fnuz, with padded rows), then lay the weight out for serving."""
    if (checksums := vars(layer).get(_MARK)) is not None:
        panels = layer.weight.data.view(torch.uint8).unflatten(0, (-1, PANEL))
        not_reloaded = (_checksums(layer.weight.data) == checksums).to(panels.device)
        panels[not_reloaded] = unshuffle(panels[not_reloaded])
    convert(layer)
    name, weight = scale_name(layer), layer.weight.data
    replace_parameter(layer, name, scale_to_fp32(getattr(layer, name).data).contiguous())
    # A cached graph asserts the weight's strides, so they must not depend on the self-check.
    if layout == BPRESHUFFLE:
        replace_parameter(layer, "weight", shuffle(weight))
        layer.aiter_bpreshuffled = True  # vLLM's own mark
    elif not keep_padding:
        replace_parameter(layer, "weight", weight.contiguous())
    setattr(layer, _MARK, _checksums(layer.weight.data) if layout == BPRESHUFFLE else None)


def prepare_scale(layer: Any, name: str) -> None:
    """Make the scales [E, N, groups] of four-bit experts dense along N, as the kernels prefer."""
    _reorder(getattr(layer, name), by_column=True)
    vars(layer).setdefault(_SCALES, set()).add(name)


def mark_relaid(layer: Any, *, as_loaded: bool) -> None:
    """Note that a layer's tensors are not vLLM's. `as_loaded`: they fit a layer just built."""
    setattr(layer, _RELAID, as_loaded)


def require_vllms_layout(model: torch.nn.Module, action: str, *, processes_again: bool) -> None:
    """Raise unless vLLM can read the model's tensors back, with the plugin or without."""
    for name, layer in model.named_modules():
        if _RELAID in vars(layer) and not (processes_again and getattr(layer, _RELAID)):
            raise RuntimeError(
                f"rocm-moe-plugin refuses {action}: {name} is not laid out as vLLM's own kernels "
                "have it. Nothing was copied. Start with ROCM_MOE_EXPERTS=off for this"
            )


def _reorder(scale: torch.Tensor, *, by_column: bool) -> None:
    """Change a parameter's strides, and keep its values and its storage."""
    _, n, groups = scale.shape
    strides = (n * groups, 1, n) if by_column else (n * groups, groups, 1)
    scale.data = scale.data.as_strided(scale.shape, strides).copy_(scale.data.clone())


def _reorder_all(model: torch.nn.Module, *, by_column: bool) -> None:
    for layer in model.modules():
        for name in vars(layer).get(_SCALES, ()):
            _reorder(getattr(layer, name), by_column=by_column)


def _checksums(weight: torch.Tensor) -> torch.Tensor:
    """Return a position-sensitive checksum of each panel, on the CPU, where sleep mode keeps it."""
    words = weight.view(torch.uint8).reshape(len(weight) // PANEL, -1).view(torch.int64)
    odd = torch.arange(1, 2 * words.shape[1], 2, device=words.device)
    return (words * odd).sum(1).cpu()


def _begin_direct_reload(begin: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """Put the checkpoint's values back, since an update may leave any weight or scale out.

    vLLM only views each storage in the checkpoint's shape and type again. On its own, that would
    take padded rows for dense ones, and double an fnuz weight's scale a second time.
    """
    served = [
        (layer, layer.weight.data, getattr(layer, scale_name(layer)).data)
        for layer in _marked(model)
    ]
    _reorder_all(model, by_column=False)
    begin(model, *args, **kwargs)
    for layer, weight, scale in served:
        plain = weight.clone() if vars(layer).pop(_MARK) is None else unshuffle(weight)
        rows = len(layer.weight)  # ModelOpt pads N to whole blocks
        layer.weight.data.view(torch.uint8).copy_(plain.view(torch.uint8)[:rows])
        factor = 1.0 if weight.dtype == layer.weight.dtype else 0.5
        loaded = getattr(layer, scale_name(layer)).data
        loaded.copy_((scale * factor).view(loaded.shape))


@contextmanager
def unshuffled(model: torch.nn.Module) -> Iterator[None]:
    """Hold every weight in vLLM's own layout for a while, in place."""
    done: list[Any] = []
    _reorder_all(model, by_column=False)
    try:
        for layer in _marked(model):
            if getattr(layer, _MARK) is not None:
                layer.weight.data.copy_(unshuffle(layer.weight.data))
                done.append(layer)
        yield
    finally:
        _reorder_all(model, by_column=True)
        for layer in done:
            layer.weight.data.copy_(shuffle(layer.weight.data))
            setattr(layer, _MARK, _checksums(layer.weight.data))


def _marked(model: torch.nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if _MARK in vars(layer)]
