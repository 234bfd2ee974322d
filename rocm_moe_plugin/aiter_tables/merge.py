"""One table out of many, with every key and every column, that aiter can load as it is."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..runtime.files import InputError
from .columns import FILLERS
from .families import GFX_BY_CUS, Family
from .table import Row, Table, best_rows


@dataclass(frozen=True)
class Merged:
    text: str
    winners: list[Row]
    dropped: list[tuple[Row, Row]]  # loser, winner


def merge(family: Family, tables: Sequence[Table]) -> Merged:
    """Return the best row of each key, in the order read, mended wherever its meaning is clear."""
    if faults := [finding for table in tables for finding in (*table.unreadable, *table.unusable)]:
        raise InputError(
            f"{faults[0]}. Merging would lose such rows or pass them on to aiter, {len(faults)} "
            "in all; mend or delete them (`rocm-moe tables lint` lists them)"
        )
    winners, losers = best_rows(
        row
        for table in tables
        for row in sorted([*table.rows, *table.rows_missing_gfx], key=lambda row: row.line)
    )
    rows = list(winners.values())
    columns = _columns(family, tables, rows)
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(_filled(family, columns, rows))
    return Merged(output.getvalue(), rows, [(row, winners[row.key]) for row in losers])


def _filled(family: Family, columns: Sequence[str], rows: Sequence[Row]) -> Iterator[list[str]]:
    """Yield each row's cells under `columns`.

    Where its file lacks a column, it gets the default.
    """
    defaults = {name: column.default or "" for name, column in family.columns.items()}
    for row in rows:
        cells = defaults | dict(zip(row.table.columns, row.cells, strict=True))
        cells["gfx"] = row.key[0]
        if cells["_tag"] in FILLERS:
            cells["_tag"] = ""
        if "xbf16" not in row.table.columns and "blockscaleBf16" in cells.get("kernelName1", ""):
            cells["xbf16"] = "1"  # without the column, aiter goes by the kernel's name
        yield [cells.get(name, "") for name in columns]


def _columns(family: Family, tables: Sequence[Table], rows: Sequence[Row]) -> list[str]:
    """Return the inputs' columns in their order, and any other that aiter needs."""
    columns: list[str] = []
    for table in tables:
        at = 0
        for name in table.columns:
            if name not in columns:
                columns.insert(at, name)
            at = columns.index(name) + 1
    needed = (n for n, column in family.columns.items() if column.pattern and not column.optional)
    columns += [name for name in needed if name not in columns]
    unplaced = [row for row in rows if not row.key[0]]
    if rows and len(unplaced) == len(rows):
        return [name for name in columns if name != "gfx"]
    if unplaced and "gfx" in columns and family.gfx != "inferred":
        raise InputError(
            f"{unplaced[0].place} has no gfx, and cu_num={unplaced[0].key[1]} does not tell it as "
            f"{', '.join(map(str, GFX_BY_CUS))} do; add a gfx column to that file"
        )
    return columns if "gfx" in columns or unplaced else ["gfx", *columns]
