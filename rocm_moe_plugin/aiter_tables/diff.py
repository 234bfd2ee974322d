"""What changed between two states of a family, by key: where a row lies does not count."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .table import Row, Table, best_rows


@dataclass(frozen=True)
class Difference:
    lost: list[Row]
    added: list[Row]
    slower: list[tuple[Row, Row]]  # old, new
    faster: list[tuple[Row, Row]]  # or measured at last
    unmeasured: list[tuple[Row, Row]]  # no longer measured


def diff(old: Sequence[Table], new: Sequence[Table]) -> Difference:
    """Compare the best row of each key. Shifted rows, which aiter never finds, are left out."""
    before, after = (best_rows(r for table in side for r in table.rows)[0] for side in (old, new))
    kept = [(row, after[key]) for key, row in before.items() if key in after]
    return Difference(
        lost=[row for key, row in before.items() if key not in after],
        added=[row for key, row in after.items() if key not in before],
        slower=[(was, now) for was, now in kept if now.us > was.us > 0],
        faster=[(was, now) for was, now in kept if now.time < was.time],
        unmeasured=[(was, now) for was, now in kept if was.us > 0 >= now.us],
    )
