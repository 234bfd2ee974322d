"""The keys that aiter's tuners accept, but that aiter never looks up.

Only the MoE families have any: aiter rounds and rewrites their keys before it looks one up
(`fused_moe.py`). The GEMM families try the exact M first, so any M can be reached.
"""

from __future__ import annotations

from .table import Row

_TOKENS = (*(1 << power for power in range(16)), 131072)


def why_unreachable(row: Row) -> str | None:
    """Return why no call makes aiter look up this row's key, or None if one can."""
    family = row.table.family
    if "token" not in family.key_columns:
        return None
    key = dict(zip(family.key, row.key, strict=True))
    if key["token"] not in _TOKENS:
        return f"token is {key['token']}, and it asks for powers of two up to 32768, and 131072"
    if key["q_type"] == "QuantType.per_128x128":
        return "it asks for QuantType.per_1x128 in place of QuantType.per_128x128"
    return None
