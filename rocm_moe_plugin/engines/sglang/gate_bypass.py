"""Taking our hooks off SGLang's gate functions, which all of a model's routers share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from sglang.srt.layers.moe import topk
from torch.compiler import is_dynamo_compiling

from ...planning.selection import ENGINE
from ..bypass import Bypass, Seam
from ..plans import step_now
from .hooks import Hook

_unhooked: list[Bypass] = []  # has an item while no router is ours


def unhook(gates: Iterable[str]) -> None:
    """Take our hooks off the gates, until `rehook`."""
    _unhooked.append(bypass := _bypass(gates))
    bypass.at_first(True)


def rehook() -> None:
    while _unhooked:
        _unhooked.pop().at_last(False)


def between(first: Any, last: Any, key: str, gates: Iterable[str]) -> None:
    """Bypass the gates from one `TopK` layer to another, in a pass whose batch is SGLang's."""
    bypass = _bypass(gates)
    for layer, notify in (first, bypass.at_first), (last, bypass.at_last):
        layer.forward = functools.partial(_notifying, notify, key, layer.forward)


def _bypass(gates: Iterable[str]) -> Bypass:
    """Return the bypass of each gate whose outermost wrapper is ours, and not another plugin's."""
    seams = []
    for name in gates:
        gate: Any = getattr(topk, name, None)
        cells = getattr(gate, "__closure__", None) or ()
        if any(isinstance(cell.cell_contents, Hook) for cell in cells):
            seams.append(Seam(topk, name, gate.__wrapped__))
    return Bypass(seams)


def _notifying(
    notify: Callable[[bool], None],
    key: str,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not is_dynamo_compiling():
        logits: Any = args[1] if len(args) > 1 else kwargs.get("router_logits")
        is_routed = isinstance(logits, torch.Tensor)  # and not deferred to a fused block
        notify(is_routed and step_now(key, logits.shape[0]).backend == ENGINE)
    return forward(*args, **kwargs)
