"""A table as it was read, and the rule that decides between rows with one key."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .families import Family

ERROR_LIMIT = 0.05  # the default of aiter's GEMM tuners

Key = tuple[Any, ...]  # the values of `Family.key`
FindingKind = Literal[
    "format",
    "column",
    "value",
    "formula",
    "shifted",
    "short",
    "malformed",
    "collision",
    "unreachable",
    "unmeasured",
    "inaccurate",
]


class Finding(NamedTuple):
    kind: FindingKind
    path: Path
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.kind}: {self.message}"


@dataclass(eq=False)
class Table:
    path: Path
    family: Family
    columns: tuple[str, ...]  # in aiter's spelling
    rows: list[Row] = field(default_factory=list)
    rows_missing_gfx: list[Row] = field(default_factory=list)  # aiter reads these shifted
    unreadable: list[Finding] = field(default_factory=list)  # rows with no key to go by
    unusable: list[Finding] = field(default_factory=list)  # values that only the user can mend
    findings: list[Finding] = field(default_factory=list)  # both of those, and every other flaw
    notes: list[Finding] = field(default_factory=list)  # oddities that do aiter no harm


class Row(NamedTuple):
    key: Key
    us: float  # zero or less where the tuner measured nothing
    error: float  # errRatio. Not fmoe's err1 and err2, which pass 15% in rows that aiter ships
    cells: tuple[str, ...]  # one for each column, with numbers as aiter reads them
    table: Table
    line: int

    @property
    def place(self) -> str:
        return f"{self.table.path}:{self.line}"

    @property
    def time(self) -> float:
        """`us`, with an unmeasured row slower than any other."""
        return self.us if self.us > 0 else math.inf

    @property
    def is_unmeasured(self) -> bool:
        return self.us <= 0 and "us" in self.table.family.columns

    def cell(self, column: str) -> str:
        columns = self.table.columns
        return self.cells[columns.index(column)] if column in columns else ""


def rank(row: Row) -> tuple[bool, bool, float]:
    """Return a sort key, best first. aiter goes by `us` alone, so a failed run's -1 wins there."""
    return row.is_unmeasured, row.error > ERROR_LIMIT, row.time


def best_rows(rows: Iterable[Row]) -> tuple[dict[Key, Row], list[Row]]:
    """Return the best row for each key (the first, in a tie), and the rows that lost."""
    winners: dict[Key, Row] = {}
    losers = []
    for row in rows:
        holder = winners.setdefault(row.key, row)
        if holder is not row:
            if rank(row) < rank(holder):
                winners[row.key], row = row, holder
            losers.append(row)
    return winners, losers


def why_it_lost(loser: Row, winner: Row) -> str:
    if loser.us <= 0 < winner.us:
        return "it is unmeasured"
    if loser.error > ERROR_LIMIT >= winner.error:
        return f"its errRatio of {loser.error:g} is over {ERROR_LIMIT}"
    if loser.time == winner.time:
        return "it is no faster, and comes later"
    return f"{loser.us} us against {winner.us}"


def key_text(key: Key) -> str:
    return ",".join(map(str, key)).strip(",")
