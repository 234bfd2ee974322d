"""Telling whether the engine's code that a fused call skips is code that we have read."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

# An object or a module, and a pattern for the names of those of its functions that are skipped.
Skipped = tuple[object, str]
_NO_EFFECT = "annotation", "ctx", "kind", "returns", "type_comment"  # among a node's fields


def unread(skipped: Iterable[Skipped], read: Mapping[str, str]) -> str | None:
    """Return the first of these functions whose digest is not the one in `read`, as a reason."""
    for name, digest in digests(skipped):
        if digest is None or read.get(name) != digest:
            return f"it would skip {name}, which is not code that we have read"
    return None


def digests(skipped: Iterable[Skipped]) -> Iterator[tuple[str, str | None]]:
    """Yield each function's name and digest, or None if it has no source or has been wrapped."""
    for owner, pattern in skipped:
        for name in filter(re.compile(pattern).fullmatch, dir(owner)):
            if callable(found := getattr(owner, name)):
                function = getattr(found, "__func__", found)
                yield getattr(function, "__qualname__", name), _digest(function)


def hooked(modules: Iterable[Any]) -> str | None:
    """Return the first of these skipped modules that has a forward hook, as a reason."""
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks:
            return f"it would skip a forward hook on its {type(module).__name__}"
    return None


@functools.cache
def _digest(function: Callable[..., Any]) -> str | None:
    """Return a hash that ignores layout, comments, docstrings, types and Python's version."""
    try:
        # Of the code that runs: `getsource` would look through a wrapper.
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
    except (AttributeError, OSError, SyntaxError, TypeError):
        return None
    inner = _digest(function.__wrapped__) if hasattr(function, "__wrapped__") else ""
    if inner is None:
        return None
    return hashlib.sha256(repr((_canonical(tree), inner)).encode()).hexdigest()[:12]


def _canonical(node: object) -> object:
    if isinstance(node, list):
        return [_canonical(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _NO_EFFECT]
    return type(node).__name__, [(n, _canonical(v)) for n, v in fields if v not in (None, [])]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
