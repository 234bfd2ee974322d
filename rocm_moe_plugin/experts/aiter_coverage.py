"""A layer's experts in aiter's fused-MoE tables."""

from __future__ import annotations

import functools

from ..aiter_tables.families import FMOE
from ..aiter_tables.installed import AiterTables, fmoe_tokens
from ..formats.spec import BLOCK
from ..planning.operator import TableRows
from ..runtime.device import Device
from ..runtime.libraries import aiter_compute_units
from .problem import ExpertsProblem

Shape = tuple[object, ...]


def fmoe_rows(p: ExpertsProblem, device: Device, tables: AiterTables) -> TableRows:
    """Return which batch sizes aiter has tuned for block-FP8 experts, and its tuner's input."""
    types = f"torch.{p.dtype}", f"torch.{p.fp8}", f"torch.{p.fp8}", "QuantType.per_1x128"

    def shape(tokens: int) -> Shape:
        sizes = fmoe_tokens(tokens), p.hidden, p.width, p.experts, p.top_k
        return *sizes, "ActivationType.Silu", *types, 1, 0

    tuned = _tuned_shapes(tables, device.arch, aiter_compute_units(device))
    return TableRows(
        lambda tokens: _without_activation(shape(tokens)) in tuned,
        None if p.width % BLOCK else shape,
    )


@functools.lru_cache(maxsize=1)
def _tuned_shapes(tables: AiterTables, arch: str, compute_units: int) -> set[Shape]:
    keys = (row.key for table in tables.tables(FMOE) for row in table.rows)
    return {
        _without_activation(key[2:-1])
        for key in keys
        if key[0] in (arch, "") and key[1] == compute_units and key[-1] != "flydsl_fallback"
    }


def _without_activation(shape: Shape) -> Shape:
    """Drop the activation: aiter takes another one's row where it finds none for its own."""
    return shape[:5] + shape[6:]
