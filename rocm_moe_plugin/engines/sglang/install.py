"""Attaching to SGLang, operator by operator.

Every hook but the one on loading passes its calls through until a layer has been planned for it.
"""

from __future__ import annotations

import functools
import os
from itertools import chain

import sglang

from ...operators import OPERATORS
from ...settings import Settings, is_on
from ..patches import MissingSeamError, Patch
from ..planner import Planner
from .hooks import Hook, HookRegistry, adapter, register, stand_down, stand_down_if_unapplied
from .policy import POLICY

# Everything that is hooked, by module. A module is absent if SGLang lacks one of its seams.
hooks: dict[str, list[Hook | Patch]] = {}


@functools.cache
def install(settings: Settings) -> Planner | None:
    uninstall()
    aiter_off = None if is_on(os.environ, "SGLANG_USE_AITER") else "SGLANG_USE_AITER is not 1"
    guest = POLICY.releases.guest_note(sglang.__version__, os.environ)
    planner = Planner(settings, f"SGLang {sglang.__version__}", aiter_off, "sglang", guest)
    if not _attach("loading", planner, hooks):
        return None
    for operator in OPERATORS:
        if not (guest and operator == "norm_quant"):
            _attach(operator, planner, off=settings.mode(operator) == "off")
    return planner


def faults(settings: Settings) -> list[str]:
    """Install the plugin as a server would, and return why any hook did not take."""
    if (planner := install(settings)) is None:
        return [f"the plugin stands aside in SGLang {sglang.__version__}"]
    HookRegistry.apply_hooks()
    stand_down_if_unapplied(planner, hooks)
    return list(planner.missing_hooks.values())


def uninstall() -> None:
    """Undo every hook. Layers that are loaded already keep their kernels and layouts."""
    while hooks:
        for hook in hooks.popitem()[1]:
            hook.undo()


def _attach(module: str, planner: Planner, *arguments: object, off: bool = False) -> bool:
    """Register a module's hooks, or say what SGLang lacks. Any other error is ours, and raises."""
    try:
        own = adapter(module, planner)
        wrappers = own.wrappers(planner, *arguments)
        patches, earlier = getattr(own, "patches", list), chain(*hooks.values())
        hooks[module] = [] if off else register(wrappers, patches(), earlier)
    except (ImportError, MissingSeamError) as error:
        if isinstance(error, ImportError) and not (error.name or "").startswith("sglang."):
            raise
        if not off:
            stand_down(planner, module, f"this SGLang lacks a seam that it needs ({error})")
    return module in hooks
