"""Reading a table's rows, and noting everything in them that aiter would trip over."""

from __future__ import annotations

import csv
import functools
import math
import re
from collections import Counter
from collections.abc import Collection
from operator import getitem, itemgetter
from pathlib import Path

from ..runtime.files import InputError
from .columns import NOT_ASCII, TEXT, CellReader, Column, Flaw, FlawedCell, as_text, is_formula
from .families import ALL_FAMILIES, FALLBACK_TAG, GFX_BY_CUS, Family
from .numerals import has_decimal_commas, real
from .source import Source, open_source, spellings, squeezed
from .table import Finding, FindingKind, Row, Table

_MAY_SLIP = {"xbf16", "flat", "tflops", "bw"}  # a row is of use whatever these hold
_MAY_LACK = {"bw", "errRatio", "_tag"}  # cut any shorter, it may have half a kernel's name
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # and not a spreadsheet's #REF!


def read_table(path: Path, family: Family) -> Table:
    """Return the table in a file that aiter would load as `family`."""
    source = open_source(path)
    source.require(family)
    return parse(source, family)


def parse(source: Source, family: Family) -> Table:
    """Return the rows of an opened file, and the findings that concern that file alone."""
    parser = _Parser(source, family)
    reader = csv.reader(source.body, delimiter=source.delimiter, strict=True)
    line = source.header_line + 1
    try:
        for cells in reader:
            parser.add(cells, line)
            line = source.header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source.path}:{line}: {error}; is a quote left open?") from None
    parser.check_columns()
    parser.check_kernels()
    return parser.table


@functools.lru_cache(maxsize=1 << 16)
def _key_value(plain: str) -> int | str:
    return int(plain) if re.fullmatch("-?[0-9]+", plain) else str(plain)


def _is_read(column: Column, row: Row) -> bool:
    """Return whether aiter reads this column of this row."""
    if column.when is None:
        return column.pattern is not None
    name, pattern = column.when
    return bool(re.fullmatch(pattern, row.cell(name)))


class _Parser:
    """Turns the lines under a header into rows and findings."""

    def __init__(self, source: Source, family: Family) -> None:
        self._source = source
        self._family = family
        self._said: set[str] = set()
        header = list(source.header)
        while not header[-1].strip():
            header.pop()
        names = tuple(
            self._canonical_name(name) or f"Unnamed: {at}" for at, name in enumerate(header)
        )
        twice, count = Counter(names).most_common(1)[0]
        if count > 1:
            place = f"{source.path}:{source.header_line}"
            raise InputError(f"{place}: the header has the column {twice!r} twice")
        self.table = Table(source.path, family, names)
        self._squeezed_header = squeezed("".join(header))
        self._check_header(header)

        keys = {*family.key_columns} if family.gfx == "inferred" else {"gfx", *family.key_columns}
        habits = has_decimal_commas(source.text, source.delimiter), family.loader == "pandas"
        self._readers = [
            CellReader(
                name, family.columns.get(name, TEXT), name in keys, *habits, source.code_page
            )
            for name in names
        ]
        at = {name: index for index, name in enumerate(names)}
        self._key = itemgetter(*(at[name] for name in family.key_columns))
        absent = len(names)  # `_row` puts a blank there
        tag = "_tag" if family.skips_fallback_rows else ""
        error = "err_ratio" if "err_ratio" in family.columns else "errRatio"
        others = ("gfx", tag, "us", error)
        self._others = itemgetter(
            *(at[name] if name in at and name in family.columns else absent for name in others)
        )
        # pandas skips a line of spaces, unless they are quoted.
        self._skips_spaces = family.loader == "pandas" and not re.search('"[ \t]*"', source.text)

    def _canonical_name(self, name: str) -> str:
        known = spellings(self._family).get(squeezed(name))
        return known or as_text(name.strip(), self._source.code_page)

    def _find(self, kind: FindingKind, line: int, message: str) -> Finding:
        self.table.findings.append(finding := Finding(kind, self.table.path, line, message))
        return finding

    def _find_once(self, kind: FindingKind, line: int, message: str, topic: str = "") -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            self._find(kind, line, message)

    def _note_format_error(self, line: int, cause: str, topic: str = "") -> None:
        """Report, once, a habit of the whole file that we read through and aiter does not."""
        self._find_once("format", line, f"aiter cannot use this file: {cause}", topic)

    def _check_header(self, header: list[str]) -> None:
        source, line = self._source, self._source.header_line
        pandas = self._family.loader == "pandas"
        if source.code_page and (letter := NOT_ASCII.search(source.text)):
            where = source.text.count("\n", 0, letter.start()) + 1
            self._note_format_error(where, "it is not saved as utf-8")
        elif source.encoding != "utf-8" and not (pandas and source.encoding == "utf-8-sig"):
            self._note_format_error(line, f"it is saved as {source.encoding}, not plain utf-8")
        if source.above and ((title := "".join(source.above).strip(" \t\r\n")) or not pandas):
            self._note_format_error(line, f"there are lines above the header ({title!r:.60})")
        if source.delimiter != ",":
            cause = f"it is separated by {source.delimiter!r}, not comma-separated"
            self._note_format_error(line, cause)
        if re.search("\r(\r?,|[ \t])", source.text):  # pandas's tokeniser loses its place there
            self._note_format_error(line, "it has lines that end in a carriage return alone")
        pairs = zip(self.table.columns, header, strict=True)
        if wrong := [name for name, cell in pairs if name in self._family.columns and name != cell]:
            self._note_format_error(line, f"its columns must be named {', '.join(wrong)}, exactly")
        for cell in filter(is_formula, header):
            self._find("formula", line, f"a spreadsheet would run the heading {cell!r:.60}")

    def add(self, written: list[str], line: int) -> None:
        cells = list(map(getitem, self._readers, written))
        if len(written) == len(self._readers) and FlawedCell not in map(type, cells):
            self.table.rows.append(self._row(cells, line))  # as nearly all are
        elif "".join(written).strip():
            self._add_unusual(written, cells, line)
        elif ",".join(written).strip(" \t") or (written and not self._skips_spaces):
            message = "aiter reads this empty row as data, which spoils the integer columns"
            self._find_once("value", line, message)

    def _row(self, cells: list[str], line: int) -> Row:
        cells = cells + [""] * (len(self._readers) + 1 - len(cells))
        gfx, tag, us, error = self._others(cells)
        sizes = tuple(map(_key_value, self._key(cells)))
        gfx = str(gfx) or GFX_BY_CUS.get(sizes[0], "")
        key = gfx, *sizes, FALLBACK_TAG if tag == FALLBACK_TAG else ""
        time = time if math.isfinite(time := real(us)) else 0.0
        return Row(key, time, real(error), tuple(cells[:-1]), self.table, line)

    def _add_unusual(self, written: list[str], cells: list[str], line: int) -> None:
        table, width = self.table, len(self._readers)
        if not "".join(written[width:]).strip():
            if len(written) > len(self._source.header):
                self._note_format_error(line, "its rows end in more separators than its header")
            written = written[:width]
        count = f"{len(written)} fields under {width} columns"
        lacking = table.columns[len(written) :]
        if len(written) > width:
            fault = "is a separator, or a decimal comma, left unquoted?"
        elif not (fault := self._first_bad_cell(cells, but=_MAY_SLIP)) and set(lacking) - _MAY_LACK:
            fault = f"it lacks {', '.join(lacking)}"
        if fault:
            return self._add_unparsed_row(written, cells, line, f"{count}: {fault}")
        table.rows.append(row := self._row(cells, line))
        self._report_cells(row)
        if slip := self._first_bad_cell(cells):
            self._find("shifted" if lacking else "malformed", line, f"{count}: {slip}")
        elif lacking == ("_tag",):
            table.notes.append(Finding("short", table.path, line, f"{count}: _tag counts as empty"))
        elif lacking:
            self._find("short", line, f"{count}: it lacks {', '.join(lacking)}")

    def _add_unparsed_row(
        self, written: list[str], cells: list[str], line: int, fault: str
    ) -> None:
        """Report a line as a comment, a header, a row that lacks its gfx, or an unreadable row."""
        table, width = self.table, len(self._readers)
        if _COMMENT.match(written[0]):
            return self._note_format_error(line, "it has comments")
        if squeezed("".join(written)) == self._squeezed_header:
            return self._note_format_error(line, "its header is repeated")
        bare = written[:-1] if len(written) == width and not written[-1] else written  # padded
        gfx = GFX_BY_CUS.get(_key_value(bare[0].strip()[:9]))
        if gfx and table.columns[0] == "gfx" and set(table.columns[len(bare) + 1 :]) <= _MAY_LACK:
            moved = list(map(getitem, self._readers, [gfx, *bare]))
            if len(bare) < width and not self._first_bad_cell(moved):
                table.rows_missing_gfx.append(row := self._row(moved, line))
                count = f"{len(bare)} fields under {width} columns"
                self._find("shifted", line, f"{count}: with no gfx, each is one to the left")
                return self._report_cells(row)
        kind: FindingKind = "malformed" if len(written) == width else "shifted"
        if len(written) < width and not self._first_bad_cell(cells):
            kind = "short"
        table.unreadable.append(self._find(kind, line, fault))

    def _first_bad_cell(self, cells: list[str], but: Collection[str] = ()) -> str:
        """Describe the first cell that is not of its column's type, if there is one."""
        for name, cell in zip(self.table.columns, cells, strict=False):
            if isinstance(cell, FlawedCell) and cell.flaw is Flaw.WRONG_TYPE and name not in but:
                return cell.message
        return ""

    def _report_cells(self, row: Row) -> None:
        for reader, cell in zip(self._readers, row.cells, strict=True):
            if not isinstance(cell, FlawedCell):
                continue
            is_read = _is_read(reader.column, row)
            if cell.flaw in (Flaw.SPACES, Flaw.LOCALE):
                self._note_format_error(row.line, cell.message, cell.flaw.name)
            elif cell.flaw is Flaw.MISREAD:
                if is_read:
                    self._find_once("value", row.line, cell.message, reader.name)
            elif is_read:
                self.table.unusable.append(self._find("value", row.line, cell.message))
            elif cell.startswith("'") and is_formula(cell[1:]):
                message = f"{reader.name} is {cell[1:]!r:.60}, which a spreadsheet would run"
                self._find("formula", row.line, message)

    def check_columns(self) -> None:
        """Report each column that aiter reads and the header lacks."""
        table, family, line = self.table, self._family, self._source.header_line
        rows = [*table.rows, *table.rows_missing_gfx]
        if "gfx" not in table.columns and family.gfx == "required":
            table.unusable.append(self._find("column", line, "aiter needs a gfx column"))
        elif "gfx" in table.columns and rows and not any(row.cell("gfx") for row in rows):
            self._find("value", line, "gfx is blank in every row, so pandas reads it as numbers")
        for name, column in family.value_columns.items():
            if column.pattern is None or name in table.columns:
                continue
            lost = column.default is None and any(_is_read(column, row) for row in rows)
            if lost or (rows and not column.optional):
                finding = self._find("column", line, f"aiter needs a {name} column")
                if lost:
                    table.unusable.append(finding)

    def check_kernels(self) -> None:
        """Report the first row with each kernel that belongs to another family."""
        if "kernelName" not in self.table.columns:
            return
        at = self.table.columns.index("kernelName")
        first = {row.cells[at]: row for row in reversed(self.table.rows)}
        others = [family for family in ALL_FAMILIES.values() if family is not self._family]
        names = "\n".join(first)
        for other in (family for family in others if family.has_kernel_in(names)):
            for row in (row for name, row in first.items() if other.has_kernel_in(name)):
                message = f"{row.cells[at]!r:.60} is a kernel for {other.name} tables"
                self.table.unusable.append(self._find("value", row.line, message))
