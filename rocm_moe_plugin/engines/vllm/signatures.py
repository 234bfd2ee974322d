"""Telling whether one of vLLM's torch ops has the signature that we know."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch


def unknown_signature(op: Any, known: Mapping[str, str]) -> str | None:
    """Return an op's schema as a reason, unless it is the one that `known` has for its name."""
    schema = torch._C.parse_schema(f"known{known[str(op)]}")
    if _signature(op._schema) == _signature(schema):
        return None
    return f"the plugin does not know the signature {op._schema}"


def _signature(schema: Any) -> list[list[tuple[object, ...]]]:
    """Return each argument's and result's name, type and default, and whether it is an alias."""
    return [
        [(a.name, str(a.type), a.default_value, bool(a.alias_info)) for a in part]
        for part in (schema.arguments, schema.returns)
    ]
