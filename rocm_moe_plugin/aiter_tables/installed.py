"""aiter's tuned-GEMM tables: which kernel it would run for a shape, and how fast that was.

The CSV files are found and read here, never through aiter: its own loader takes a lock, and
rewrites its sources when two of them share a key.
"""

from __future__ import annotations

import functools
import importlib.util
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..runtime.files import InputError
from . import families
from .reader import read_table
from .table import Table

logger = logging.getLogger(__name__)

GEMM_FAMILIES = {"plain": families.GEMM, "bpreshuffle": families.BPRESHUFFLE}  # by weight layout

Shape = tuple[str, int, int, int]  # gfx, CUs, N, K


@dataclass(frozen=True)
class AiterKernel:
    library: str  # "ck", "cktile", "asm", "triton", ...
    name: str
    split_k: int = 0

    def __str__(self) -> str:
        return f"{self.library} {self.name} splitK={self.split_k}"


@dataclass(frozen=True)
class Row:
    kernel: AiterKernel
    us: float  # zero or less where the tuner measured nothing


class AiterTables:
    """The tables in a folder laid out like `aiter/configs`, read on first use."""

    def __init__(self, folder: Path | None, environ: Mapping[str, str] | None = None) -> None:
        self.folder = folder
        self._environ = environ or {}
        self._rows: dict[str, dict[Shape, dict[int, Row]]] = {}

    def files(self, layout: str) -> list[Path]:
        return self.family_files(GEMM_FAMILIES[layout])

    def family_files(self, family: families.Family) -> list[Path]:
        if named := self._environ.get(family.variable):
            return [Path(path) for path in named.split(os.pathsep) if path]
        return family.files(self.folder) if self.folder else []

    def tables(self, family: families.Family) -> list[Table]:
        """Return the family's tables, without the files and rows that aiter could not use."""
        return [table for path in self.family_files(family) if (table := _usable(path, family))]

    def rows(self, layout: str, shape: Shape) -> Mapping[int, Row]:
        """Return the shape's rows, by M."""
        shapes = self._shapes(layout)
        return shapes.get(shape) or shapes.get(("", *shape[1:]), {})  # no gfx: any will match

    def kernels(self, layout: str) -> set[AiterKernel]:
        """Return the kernels that any row names."""
        return {row.kernel for rows in self._shapes(layout).values() for row in rows.values()}

    def _shapes(self, layout: str) -> dict[Shape, dict[int, Row]]:
        if layout not in self._rows:
            self._rows[layout] = _by_shape(self.tables(GEMM_FAMILIES[layout]))
        return self._rows[layout]


@functools.cache
def installed_tables() -> AiterTables:
    """Return the tables that the installed aiter would load. It is located, not imported."""
    try:
        spec = importlib.util.find_spec("aiter")
    except ValueError:  # imported already, and with no spec
        spec = None
    folder = Path(spec.origin).parent / "configs" if spec and spec.origin else None
    return AiterTables(folder, os.environ)


def lookup(rows: Mapping[int, Row], m: int, n: int) -> Row | None:
    """Return the row that aiter uses for M: its own, then M rounded up finely, then coarsely."""
    step = 16 if m <= 256 else 32 if m <= 1024 else 64 if m <= 4096 else 128
    return rows.get(m) or rows.get(-(-m // step) * step) or rows.get(coarse_m(m, n))


def coarse_m(m: int, n: int) -> int:
    return 8192 if m > 8192 and n > 4096 else 1 << (m - 1).bit_length()


def fmoe_tokens(m: int) -> int:
    """Return the `token` that aiter's fused MoE looks up for M. From 131072 it tries that first."""
    return min(1 << (m - 1).bit_length(), 32768)


def _usable(path: Path, family: families.Family) -> Table | None:
    try:
        table = read_table(path, family)
    except InputError as error:
        logger.warning("ignoring one of aiter's tables: %s", error)
        return None
    causes = [finding.message for finding in table.findings if finding.kind == "format"]
    if causes:
        logger.warning("ignoring aiter's table %s: %s", path, "; ".join(causes))
        return None
    lines = {row.line for row in table.rows_missing_gfx} | {row.line for row in table.unreadable}
    lines |= {finding.line for finding in table.unusable if finding.kind == "value"}
    table.rows = [row for row in table.rows if row.line not in lines]
    if first := next((finding for finding in table.findings if finding.line in lines), None):
        logger.warning(
            "ignoring %d malformed rows of aiter's table %s, the first on line %d (%s); "
            "`rocm-moe tables lint` lists them",
            len(lines),
            path,
            first.line,
            first.message,
        )
    return table


def _by_shape(tables: list[Table]) -> dict[Shape, dict[int, Row]]:
    shapes: dict[Shape, dict[int, Row]] = {}
    for row in (row for table in tables for row in table.rows):
        gfx, cus, m, n, k, _ = row.key
        rows = shapes.setdefault((gfx, cus, n, k), {})
        if m not in rows or row.us < rows[m].us:  # the winner that aiter would keep
            library = row.cell("libtype") or "ck"
            name = row.cell("kernelId" if library == "opus" else "kernelName")
            split_k = row.cell("splitK").partition(".")[0]
            kernel = AiterKernel(library, name, int(split_k) if split_k.isdecimal() else 0)
            rows[m] = Row(kernel, row.us)
    return shapes
