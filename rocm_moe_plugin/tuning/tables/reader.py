"""Reading one table, however it was saved, and noting all that aiter would trip over."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Collection, Iterable
from itertools import islice
from operator import itemgetter
from pathlib import Path

from ...files import MIB, InputError, read_text
from .cells import has_decimal_commas, integer, is_number, plain_real, real
from .families import COLUMNS, FMOE_SHAPE, GEMM_SHAPE, GFX_BY_CUS, INTEGERS, NAMES, REALS
from .table import Finding, Key, Row, Table

MAX_BYTES = 256 * MIB  # over a million rows; aiter's largest family has 40,000
TITLE_LINES = 100
_GFX = re.compile(r"gfx[0-9a-z]+")
_LIBRARY = re.compile(r"[a-z][a-z0-9_]*")
_NO_GFX = ("", "0", "nan", "None")  # what aiter's own merging has left in that column
_ZEROS = ("0", "0.0")  # likewise, under a name or a tag
_MAY_SLIP = {"xbf16", "flat", "tflops", "bw"}  # a row is of use whatever these hold
_MAY_LACK = {"bw", "errRatio", "_tag"}  # cut any shorter, it may have half a kernel's name
_SPACES = " \t\u00a0"


def read_table(path: Path) -> Table:
    text, encoding = read_text(path, MAX_BYTES)
    lines = io.TextIOWrapper(io.BytesIO(text.encode(errors="replace")), "utf-8", newline="")
    number, delimiter, header, titled = _find_header(path, lines)
    body = _Body(path, header, number, has_decimal_commas(text, delimiter))
    if not encoding.startswith("utf-8"):
        body.misformed(number, f"it is saved as {encoding}, not utf-8")
    if re.search("[\udc80-\udcff]", text):
        body.misformed(number, "it has bytes that are not utf-8")
    if titled:
        body.misformed(number, f"there is text above the header ({titled!r:.60})")
    if delimiter != ",":
        body.misformed(number, f"it is separated by {delimiter!r}, not comma-separated")

    padded = any(space in text for space in _SPACES if space != delimiter)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    line = number + 1
    try:
        for cells in reader:
            body.add(body.stripped(cells, line) if padded else cells, line)
            line = number + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line}: {error}; is a quote left open?") from None
    return body.table


def _squeezed(name: str) -> str:
    return re.sub(r'[\s_"-]', "", name).lower()


_SPELLINGS = {_squeezed(name): name for name in COLUMNS}


def _spelt(name: str) -> str:
    return _SPELLINGS.get(_squeezed(name), name.strip())


def _find_header(path: Path, lines: Iterable[str]) -> tuple[int, str, list[str], str]:
    """Its line, delimiter and cells, and the first text above it."""
    title, fewest = "", None
    for number, line in enumerate(islice(lines, TITLE_LINES), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
            names = set(map(_spelt, cells))
            for shape in (FMOE_SHAPE, GEMM_SHAPE):
                absent = [name for name in ("cu_num", *shape) if name not in names]
                if not absent:
                    return number, delimiter, cells, title
                if len(absent) <= len(shape) // 2 and fewest is None:
                    fewest = f"the header on line {number} lacks {', '.join(absent)}"
                    fewest += "" if "us" in names else " (is it a tuner's input?)"
        title = title or line.strip()
    found = fewest or (f"it starts with {title!r:.80}" if title else "it is empty")
    raise InputError(
        f"{path} is not a tuned table: {found}. One has the columns cu_num and either "
        f"{', '.join(GEMM_SHAPE)} or {', '.join(FMOE_SHAPE[:5])}, ..."
    )


class _Body:
    """Turns the lines under a header into rows and findings."""

    def __init__(self, path: Path, header: list[str], line: int, decimal_commas: bool) -> None:
        self._written = len(header)
        while not header[-1].strip():
            header = header[:-1]
        columns = tuple(_spelt(name) or f"Unnamed: {at}" for at, name in enumerate(header))
        if twice := [name for name in columns if columns.count(name) > 1]:
            raise InputError(f"{path}:{line}: the header has the column {twice[0]!r} twice")
        shape = FMOE_SHAPE if set(FMOE_SHAPE) <= set(columns) else GEMM_SHAPE
        self.table = Table(path, columns, shape)
        self._decimal_commas = decimal_commas
        self._said: set[str] = set()
        if wrong := [c for c, cell in zip(columns, header, strict=True) if cell != c in COLUMNS]:
            self.misformed(line, f"its columns must be named {', '.join(wrong)}, exactly")

        at = {name: index for index, name in enumerate(columns)}
        self._sizes = itemgetter(*(at[name] for name in ("cu_num", *shape) if name in INTEGERS))
        self._integers = itemgetter(*(at[name] for name in columns if name in INTEGERS))
        self._at = at

    def misformed(self, line: int, cause: str) -> None:
        """A habit of the whole file, which we read through and aiter does not. Said once."""
        if cause not in self._said:
            self._said.add(cause)
            self._find("format", line, f"aiter cannot use this file: {cause}")

    def _find(self, kind: str, line: int, message: str) -> Finding:
        self.table.findings.append(finding := Finding(kind, self.table.path, line, message))
        return finding

    def stripped(self, cells: list[str], line: int) -> list[str]:
        bare = [cell.strip(_SPACES) for cell in cells]
        bare = [
            cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell for cell in bare
        ]
        if bare != cells and any(
            cell and cell != written and (name == "gfx" or name in NAMES)
            for name, cell, written in zip(self.table.columns, bare, cells, strict=False)
        ):
            self.misformed(line, "its names have spaces around them")
        return bare

    def add(self, cells: list[str], line: int) -> None:
        full = len(cells) == len(self._at) and (cells[-1] or self.table.columns[-1] == "_tag")
        if full and not self._decimal_commas:
            try:  # nearly every row is as a tuner wrote it
                list(map(integer, self._integers(cells)))
                return self.table.rows.append(self._row(cells, line))
            except ValueError:
                pass
        if any(cells):
            self._add_unusual(cells, line)

    def _row(self, cells: list[str], line: int) -> Row:
        """Raises ValueError unless the cells that decide anything are sound and plain."""
        at = self._at
        sizes: Key = tuple(map(integer, self._sizes(cells)))
        gfx = cells[at["gfx"]] if "gfx" in at else None
        if gfx is None or (gfx in _NO_GFX and self.table.shape is FMOE_SHAPE):
            gfx = GFX_BY_CUS.get(sizes[0], "")
        elif not _GFX.fullmatch(gfx):
            raise ValueError(f"gfx is {gfx!r:.40}, not an architecture")
        if "libtype" in at and not _LIBRARY.fullmatch(library := cells[at["libtype"]]):
            raise ValueError(f"libtype is {library!r:.40}, not a library")
        if self.table.shape is FMOE_SHAPE:
            names = [cells[at[name]] for name in FMOE_SHAPE if name in NAMES]
            if not all(name[:1].isalpha() for name in names):
                raise ValueError(f"its types are {','.join(names)!r:.120}, not five names")
            sizes = (*sizes[:6], *names, *sizes[6:])
        tag = cells[at["_tag"]] if "_tag" in at else ""
        us = real(cells[at["us"]]) if "us" in at else 0.0
        error = real(cells[at["errRatio"]]) if "errRatio" in at else 0.0
        key = (gfx, *sizes, "" if tag in _ZEROS else tag)
        return Row(key, us if math.isfinite(us) else 0.0, error, tuple(cells), self.table, line)

    def _add_unusual(self, cells: list[str], line: int) -> None:
        table, columns = self.table, self.table.columns
        if cells[0].startswith("#"):
            return self.misformed(line, "it has comments")
        if tuple(map(_spelt, filter(None, cells))) == columns:
            return self.misformed(line, "its header is repeated")
        count = f"{len(cells)} fields under {len(columns)} columns"
        if len(cells) > len(columns) and not any(cells[len(columns) :]):
            if len(cells) > self._written:
                self.misformed(line, "its rows end in more separators than its header")
            cells = cells[: len(columns)]
        lacking = columns[len(cells) :]
        try:
            row, slip = self._checked(cells, line)
        except ValueError as fault:
            return self._add_misfit(cells, line, f"{count}: {fault}")
        table.rows.append(row)
        if slip:
            self._find("shifted" if lacking else "malformed", line, f"{count}: {slip}")
        elif lacking == ("_tag",):
            table.notes.append(Finding("short", table.path, line, f"{count}: _tag counts as empty"))
        elif lacking:
            self._find("short", line, f"{count}: it lacks {', '.join(lacking)}")

    def _add_misfit(self, cells: list[str], line: int, fault: str) -> None:
        """The commonest slip is a row from an older tuner, under a header that has gfx."""
        table, width = self.table, len(self._at)
        bare = cells[:-1] if len(cells) == width and not cells[-1] else cells  # a spreadsheet pads
        if table.columns[0] == "gfx" and len(bare) < width and bare[0].isdecimal():
            try:
                row, slip = self._checked([GFX_BY_CUS[integer(bare[0])], *bare], line)
            except (KeyError, ValueError):
                pass
            else:
                if not slip:
                    table.strays.append(row)
                    count = f"{len(bare)} fields under {width} columns"
                    self._find("shifted", line, f"{count}: with no gfx, each is one to the left")
                    return
        short = len(cells) < width and self._slip(cells) is None
        kind = "short" if short else "malformed" if len(cells) == width else "shifted"
        table.unreadable.append(self._find(kind, line, fault))

    def _checked(self, cells: list[str], line: int) -> tuple[Row, str | None]:
        """The row, and what is amiss in a column that decides nothing. Raises on the others."""
        columns = self.table.columns
        if len(cells) > len(columns):
            raise ValueError("is a separator, or a decimal comma, left unquoted?")
        if fault := self._slip(cells, but=_MAY_SLIP):
            raise ValueError(fault)
        if not _MAY_LACK.issuperset(lacking := columns[len(cells) :]):
            raise ValueError(f"it lacks {', '.join(lacking)}")
        plain = list(cells)
        for at, (name, cell) in enumerate(zip(columns, cells, strict=False)):
            try:
                if name in REALS:
                    plain[at] = plain_real(cell, self._decimal_commas)
                elif name in INTEGERS and "," in cell:
                    plain[at] = str(integer(cell))
            except ValueError:  # `_slip` reports it
                continue
        row = self._row(plain + [""] * (len(columns) - len(cells)), line)
        if plain != cells:
            self.misformed(line, "its numbers have decimal commas or grouped digits")
        return row, self._slip(cells)

    def _slip(self, cells: list[str], but: Collection[str] = ()) -> str | None:
        """The first cell that is not the kind of thing that its column holds."""
        for name, cell in zip(self.table.columns, cells, strict=False):
            if name in but:
                continue
            try:
                if name in INTEGERS and (cell or name in ("cu_num", *self.table.shape)):
                    integer(cell)
                elif name in REALS:
                    plain_real(cell, self._decimal_commas)
                elif name in NAMES and cell not in _ZEROS and is_number(cell):
                    raise ValueError("not a name")
                elif name == "gfx" and cell not in _NO_GFX and not _GFX.fullmatch(cell):
                    raise ValueError("not an architecture")
            except ValueError as fault:
                return f"{name} is {cell!r:.40}, {fault}"
        return None
