"""Our hooks in SGLang's registry, as records that can be listed, verified and undone."""

from __future__ import annotations

import functools
import inspect
import logging
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ..patches import Patch
from ..planner import Planner, warn_or_raise

logger = logging.getLogger(__name__)

Wrappers = Mapping[str, Callable[..., Any]]  # dotted target: wrapper(original, *args, **kwargs)
_AS_GUEST = {"linear": "guest_linear", "experts": "tried_experts"}


def adapter(name: str, planner: Planner) -> Any:
    """Return the module of an operator's hooks. A guest's take no part in building a model."""
    module = _AS_GUEST.get(name, name) if planner.is_guest else name
    return import_module(f".{module}", __package__)


def find(target: str) -> Any:
    """Return what a dotted name in SGLang refers to, or None if this SGLang lacks it."""
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        return None


@dataclass(eq=False)
class Hook:
    target: str
    wrapper: Callable[..., Any]
    active: bool = True

    def __call__(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(original, *args, **kwargs) if self.active else original(*args, **kwargs)

    def undo(self) -> None:
        """Pass every call through. Other plugins may have wrapped the same target since."""
        self.active = False


def register(
    wrappers: Wrappers, patches: Sequence[Patch], earlier: Iterable[Hook | Patch]
) -> list[Hook | Patch]:
    """Register the wrappers and apply the patches, or raise ImportError if a target is missing.

    Operators that need the same target share its `earlier` hook.
    """
    if missing := [target for target in wrappers if find(target) is None]:
        raise ImportError(f"no {missing[0]}", name=missing[0])
    shared = {hook.target: hook for hook in earlier}
    hooks = [
        shared.get(target) or (wrapper if isinstance(wrapper, Hook) else Hook(target, wrapper))
        for target, wrapper in wrappers.items()
    ]
    for hook in hooks:
        if hook.target not in shared:
            HookRegistry.register(hook.target, hook, HookType.AROUND)
    for patch in patches:
        patch.apply()
    return [*hooks, *patches]


def stand_down(planner: Planner, operator: str, reason: str) -> None:
    """Leave an operator to SGLang because it cannot be hooked."""
    planner.missing_hooks[operator] = reason
    warn_or_raise(planner.settings, f"rocm-moe-plugin's {operator} hook stands aside: {reason}")


def stand_down_if_unapplied(planner: Planner, hooks: Mapping[str, list[Hook | Patch]]) -> None:
    """Verify the hooks. SGLang applies them once every plugin has run, and only logs failures."""
    for operator, wanted in hooks.items():
        targets = (hook.target for hook in wanted if isinstance(hook, Hook))
        if failed := [target for target in targets if target not in HookRegistry._patched]:
            stand_down(planner, operator, f"SGLang did not apply the hook on {failed[0]}")


def by_name(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by parameter name, however they were passed."""
    return dict(zip(_parameters(function), args, strict=False)) | kwargs if args else kwargs


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def hand_back(operator: str, reason: str) -> None:
    """Warn, once, that SGLang runs a call which the report gives to us."""
    if not torch.compiler.is_compiling():
        _warn_once(f"rocm-moe-plugin leaves a call of the {operator} to SGLang: {reason}")


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
