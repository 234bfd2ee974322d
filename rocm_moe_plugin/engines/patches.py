"""Changes to an engine as records, which are applied together, listed and undone."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

_ABSENT = object()


class MissingSeamError(LookupError):
    """The engine lacks a name or a parameter that a hook needs."""


@dataclass(frozen=True, eq=False)
class Patch:
    """A new value for an attribute of a module or class, or for an item of a dict."""

    owner: Any
    key: Any
    original: Any
    replacement: Any
    target: str  # where it is, in words

    def apply(self) -> None:
        self._set(self.replacement)

    def undo(self) -> None:
        self._set(self.original)

    def _set(self, value: Any) -> None:
        if not isinstance(self.owner, dict):
            if value is _ABSENT:
                delattr(self.owner, self.key)
            else:
                setattr(self.owner, self.key, value)
        elif value is _ABSENT:
            self.owner.pop(self.key, None)
        else:
            self.owner[self.key] = value


def require(owner: Any, name: str) -> Any:
    """Return an attribute of one of an engine's modules or classes, or raise `MissingSeamError`."""
    if not hasattr(owner, name):
        raise MissingSeamError(f"{owner.__name__} has no {name}")
    return getattr(owner, name)


def wrap(owner: Any, name: str, hook: Callable[..., Any], *parameters: str) -> Patch:
    """Return a patch that makes a function call `hook(original, ...)` instead.

    The function's first parameters must be `parameters`, which the hook reads.
    """
    original, target = require(owner, name), f"{owner.__name__}.{name}"
    found = tuple(inspect.signature(original).parameters)
    if found[: len(parameters)] != parameters:
        raise MissingSeamError(f"{target} takes {found}, not {parameters}")

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return Patch(owner, name, original, wrapper, target)


def set_item(module: Any, name: str, key: Any, value: Any) -> Patch:
    """Return a patch that sets an item of one of a module's dicts."""
    table = require(module, name)
    return Patch(table, key, table.get(key, _ABSENT), value, f"{module.__name__}.{name}[{key!r}]")


def set_on(instance: Any, name: str, value: Any) -> Patch:
    """Return a patch that sets an attribute of one object, which may hide its class's method."""
    getattr(instance, name)  # a misspelt or renamed one must not pass
    original = vars(instance).get(name, _ABSENT)
    return Patch(instance, name, original, value, f"{type(instance).__name__}.{name}")


@contextmanager
def applied(patches: Iterable[Patch]) -> Iterator[None]:
    """Hold some patches in force for a while."""
    with ExitStack() as stack:
        for patch in patches:
            patch.apply()
            stack.callback(patch.undo)
        yield
