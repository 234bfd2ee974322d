"""Taking our wrappers out of a forward pass whose batch is the engine's.

The layers of one role, such as a model's routers, all get the same batch. So the first looks up the
plan for all, and gives those after it the engine's own call. The last puts ours back, so that a
reload or a trace, which comes between two passes, finds the layers as start-up left them.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_OFFERS = "rocm_moe_mixed"


class Seam(NamedTuple):
    """Where an engine finds a layer's call, and its own call, which must be right for any batch."""

    owner: Any
    name: str
    stock: Callable[..., Any]


class Mixed:
    """A served layer that tells `notify`, if it has one, whether each call is the engine's."""

    notify: Callable[[bool], None] | None = None


class Bypass:
    """The seams between the first layer of a role and the last."""

    def __init__(self, seams: Sequence[Seam]) -> None:
        self._seams = [(vars(owner), name, stock) for owner, name, stock in seams]
        self._ours: list[Any] = []  # while they are bypassed; None where the class has the call
        # A layer may be called twice in a pass, as MLA's kv_b_proj is for a prompt's context.
        self._has_our_batch = False

    def at_first(self, is_engines: bool) -> None:
        if not is_engines:
            self._has_our_batch = True
            self._restore()
        elif not (self._ours or self._has_our_batch):
            self._ours = [attributes.get(name) for attributes, name, _ in self._seams]
            for attributes, name, stock in self._seams:
                attributes[name] = stock

    def at_last(self, is_engines: bool) -> None:
        self._has_our_batch = False
        self._restore()

    def _restore(self) -> None:
        held, self._ours = self._ours, []
        for (attributes, name, _), ours in zip(self._seams, held, strict=False):
            if ours is None:
                attributes.pop(name, None)  # layers may share an owner
            else:
                attributes[name] = ours


def offer(layer: Any, key: str, served: Mixed, *seams: Seam) -> None:
    """Note on one of a model's modules how to bypass what serves it by the plan with this key."""
    vars(layer).setdefault(_OFFERS, {})[key] = served, seams


def link(model: Any) -> None:
    """Give a `Bypass` to each set of offered layers that have one plan and one role."""
    roles = defaultdict(list)
    for path, module in model.named_modules():
        for key, offered in vars(module).pop(_OFFERS, {}).items():
            roles[key, re.sub(r"\.\d+", "", path)].append(offered)
    for layers in roles.values():
        if seams := [seam for _, own in layers[1:-1] for seam in own]:
            (first, _), (last, _), bypass = layers[0], layers[-1], Bypass(seams)
            first.notify, last.notify = bypass.at_first, bypass.at_last
