"""A table's text and header, however it was saved, and which families it can belong to."""

from __future__ import annotations

import csv
import functools
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path

from ..runtime.files import CODE_PAGES, MIB, InputError, read_text
from .families import ALL_FAMILIES, BPRESHUFFLE, GEMM, Family

MAX_BYTES = 256 * MIB  # over a million rows; aiter's largest family has 40,000
TITLE_LINES = 100


def squeezed(name: str) -> str:
    """Return a column's name without what people change in it: case, spaces and punctuation."""
    return re.sub('[\\s_"\ufeff-]|ï»¿', "", name).lower()  # a BOM, also as a code page shows it


@functools.cache
def spellings(family: Family) -> dict[str, str]:
    """Return the family's column names, by their squeezed forms."""
    return {squeezed(name): name for name in family.columns}


@dataclass(frozen=True)
class Source:
    path: Path
    text: str
    encoding: str
    above: list[str]  # the lines before the header
    delimiter: str
    header: list[str]
    body: Iterator[str]

    @property
    def header_line(self) -> int:
        return len(self.above) + 1

    @property
    def code_page(self) -> str | None:
        """The encoding, if the file is not Unicode. It may have been saved in any other."""
        return self.encoding if self.encoding in CODE_PAGES else None

    def families_by_header(self) -> list[Family]:
        """Return the families whose key the header has, and that know all its aiter columns."""
        known = {name for family in ALL_FAMILIES.values() for name in spellings(family)}
        names = known.intersection(map(squeezed, self.header))
        keyed = [f for f in ALL_FAMILIES.values() if not _absent_key(f, self.header)]
        return [family for family in keyed if names <= spellings(family).keys()]

    def require(self, family: Family) -> None:
        """Raise InputError unless the header can be that of `family`."""
        fitting = self.families_by_header()
        if fitting and family not in fitting:
            raise InputError(f"{self.path} has the columns of {either(fitting)}, not {family.name}")
        if absent := _absent_key(family, self.header):
            raise InputError(f"{self.path} is no {family.name} table: it lacks {', '.join(absent)}")

    def possible_families(self) -> list[Family]:
        """Return the families that the header and then the kernels allow.

        Raises if there are none.
        """
        fitting = self.families_by_header()
        if not fitting or self._unknown_key_columns(fitting[0]):
            raise InputError(
                f"{self.path} is of no family that aiter is known to have: its header is "
                f"{','.join(self.header)!r:.160}. If the extra columns are your own, pass --family"
            )
        if len(fitting) == 1:
            return fitting
        shown = [family for family in fitting if family.has_kernel_in(self.text)]
        if len(shown) > 1:
            raise InputError(f"{self.path} mixes kernels for {either(shown)}; pass --family")
        if not shown and GEMM in fitting and re.search(_SHUFFLED_ONLY, self.text):
            return [BPRESHUFFLE]
        return shown or fitting

    def _unknown_key_columns(self, family: Family) -> list[str]:
        """Return the unknown columns before the results, where a tuner puts only its key."""
        results = {squeezed(name) for name in family.value_columns}
        names = list(takewhile(lambda name: name not in results, map(squeezed, self.header)))
        first = next((at for at, name in enumerate(names) if name in spellings(family)), 0)
        return [name for name in names[first:] if name and name not in spellings(family)]


_SHUFFLED_ONLY = r'[,;\t|][ "]*(asm|opus|triton|flydsl)[ "]*[,;\t|]'  # as a cell


def either(families: Sequence[Family]) -> str:
    return " or ".join(family.name for family in families)


def open_source(path: Path) -> Source:
    """Read a file and find its header: the first line that has some family's key."""
    text, encoding = read_text(path, MAX_BYTES)
    data = io.BytesIO(text.encode())  # a quarter of a StringIO's size
    lines = io.TextIOWrapper(data, "utf-8", newline="")
    above: list[str] = []
    nearest = None
    for line in islice(lines, TITLE_LINES):
        for delimiter in ",;\t|":
            try:
                cells = next(csv.reader([line[:10_000]], delimiter=delimiter, strict=True), [])
            except csv.Error:
                continue
            if len(cells) < 3:
                continue
            absent = min((_absent_key(f, cells) for f in ALL_FAMILIES.values()), key=len)
            if not absent:
                return Source(path, text, encoding, above, delimiter, cells, lines)
            if nearest is None and len(absent) <= 2:
                nearest = f"the header on line {len(above) + 1} lacks {', '.join(absent)}"
                if "us" not in map(squeezed, cells):
                    nearest += " (is it a tuner's input?)"
        above.append(line)
    title = "".join(above).strip().partition("\n")[0]
    found = nearest or (f"it starts with {title!r:.80}" if title else "it is empty")
    raise InputError(
        f"{path} is not one of aiter's tuned tables: {found}. A header has a family's key "
        f"columns, such as {', '.join(GEMM.key_columns)}"
    )


def _absent_key(family: Family, header: Sequence[str]) -> list[str]:
    names = set(map(squeezed, header))
    return [name for name in family.key_columns if squeezed(name) not in names]
