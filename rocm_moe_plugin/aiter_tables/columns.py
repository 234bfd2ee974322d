"""What a column holds, what aiter needs of it, and how one cell is checked against that."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from enum import Enum, auto

from .numerals import is_number, plain_integer, plain_real

_SPACES = " \t\u00a0"
_FLAGS = {"true": "True", "1": "True", "false": "False", "0": "False"}
_FORMULA = re.compile(r"\s*[=+@-]\s*\S")
_UNGROUPED_INTEGER = re.compile(r"[+-]?[0-9]+(\.00?)?")
NOT_ASCII = re.compile("[^\0-\x7f]")
FILLERS = ("", "0", "0.0", "nan", "None")  # what aiter's own merging leaves under a name


class Type(Enum):
    INTEGER = auto()
    REAL = auto()
    FLAG = auto()
    ARCH = auto()
    NAME = auto()
    TEXT = auto()


@dataclass(frozen=True)
class Column:
    type: Type
    pattern: str | None = None  # the values that aiter can use; None if it never reads them
    wanted: str = ""  # the pattern, in words
    when: tuple[str, str] | None = None  # read only where that column matches that pattern
    default: str | None = None  # its value in files from before it existed
    blank_is_default: bool = False
    optional: bool = False  # aiter does not raise merely because the column is absent
    exact: bool = False  # aiter passes it on without int(), so pandas must not make it a float
    truthy: bool = False  # aiter asks only whether it is zero


def _one_of(prefix: str, names: str) -> Column:
    values = [prefix + name for name in names.split()]
    return Column(Type.NAME, "|".join(map(re.escape, values)), f"one of {', '.join(values)}")


def libraries(names: str, old: str | None = None) -> Column:
    """Return a `libtype` column. `old` is the library of tables from before there was one."""
    return replace(_one_of("", names), default=old)


INTEGER, REAL, NAME, TEXT = map(Column, (Type.INTEGER, Type.REAL, Type.NAME, Type.TEXT))
SIZE = Column(Type.INTEGER, r"[1-9]\d{0,8}", "a size of 1 to 9 digits")
COUNT = Column(Type.INTEGER, r"\d{1,9}", "a count of 1 to 9 digits")
BIT = Column(Type.INTEGER, "[01]", "0 or 1")
FLAG = Column(Type.FLAG, "True|False", "True or False")
ARCH = Column(Type.ARCH)
KERNEL = Column(
    Type.NAME,  # not a word that pandas turns into NaN, a float or a bool
    r"(?!(NA|NULL|null|None|(?i:nan|inf|infinity|true|false))$)[A-Za-z_][A-Za-z0-9_.+-]*",
    "a kernel's name",
)
DTYPE = Column(
    Type.NAME,
    r"torch\.(bfloat16|float(16|32|64|4_e2m1fn_x2|8_e4m3fn(uz)?|8_e5m2(fnuz)?)|u?int(4|8|16|32))",
    "a dtype as torch prints it, such as torch.bfloat16",
)
ACTIVATION = _one_of("ActivationType.", "No Silu Gelu Swiglu Situv2")
QUANT_TYPE = _one_of(
    "QuantType.", "No per_Tensor per_Token per_1x32 per_1x128 per_128x128 per_256x128 per_1024x128"
)
GATE_MODE = _one_of("GateMode.", "SEPARATED MOCK_GATE_ONLY GATE_ONLY INTERLEAVE")


class Flaw(Enum):
    WRONG_TYPE = auto()  # the row has probably slipped
    UNUSABLE = auto()  # the right type, but no value that aiter can use
    MISREAD = auto()  # aiter misreads it as written; it does not stop a merge
    SPACES = auto()  # likewise, as a habit of the whole file
    LOCALE = auto()  # likewise
    FORMULA = auto()


class FlawedCell(str):
    """A cell's text, mended where that is possible, with what was wrong."""

    flaw: Flaw
    message: str


def _flawed(text: str, flaw: Flaw, message: str) -> FlawedCell:
    cell = FlawedCell(text)
    cell.flaw, cell.message = flaw, message
    return cell


def as_text(cell: str, code_page: str | None) -> str:
    """Return free text in a form that a spreadsheet does not run.

    No file says which code page it is in, so a code page's letters become the escapes of its bytes.
    """
    if code_page:
        cell = NOT_ASCII.sub(lambda letter: f"\\x{letter[0].encode(code_page).hex()}", cell)
    cell = re.sub("\r\n?", "\n", cell)  # older `csv` modules leave a lone CR unquoted
    return f"'{cell}" if is_formula(cell) else cell


def is_formula(cell: str) -> bool:
    return bool(_FORMULA.match(cell)) and not is_number(cell)


@dataclass
class CellReader(dict[str, str]):
    """Maps one column's cells as written to their plain text, or to a `FlawedCell`.

    It is a cache: most columns have few distinct values, and each is checked once.
    """

    name: str
    column: Column
    is_key: bool
    decimal_commas: bool  # the file's habit
    pandas: bool  # or else aiter reads the file with `csv`
    code_page: str | None

    def __missing__(self, written: str) -> str:
        if len(self) > 1 << 16:
            self.clear()
        cell = self[written] = self._read(written)
        return cell

    def _read(self, written: str) -> str:
        bare = written.strip(_SPACES)
        if len(bare) > 1 and bare[0] == bare[-1] == '"' and self.column.type is not Type.TEXT:
            bare = bare[1:-1]  # a space before a quote keeps `csv` from removing it
        try:
            plain = self._plain(bare)
        except ValueError as fault:
            message = f"{self._describe(bare)}, {fault}"
            return _flawed(as_text(bare, self.code_page), Flaw.WRONG_TYPE, message)
        if plain == written and self.column.pattern is None:
            return plain
        return self._checked(written, bare, plain)

    def _describe(self, cell: str) -> str:
        return f"{self.name} is {cell[:100]!r}" if cell else f"{self.name} is blank"

    def _plain(self, bare: str) -> str:
        """Return the cell as a tuner writes it.

        Raises ValueError if it is not of the column's type.
        """
        match self.column.type:
            case Type.REAL:
                return plain_real(bare, self.decimal_commas)
            case Type.INTEGER:
                return plain_integer(bare, self.decimal_commas) if bare or self.is_key else ""
            case Type.FLAG if bare.lower() in _FLAGS:
                return _FLAGS[bare.lower()]
            case Type.FLAG:
                raise ValueError("not True or False")
            case Type.ARCH if not re.fullmatch("gfx[0-9]{2,3}[0-9a-f]", bare):
                if self.is_key or bare not in FILLERS:
                    raise ValueError("not an architecture")
                return ""
            case Type.NAME if self.is_key and not bare[:1].isalpha():
                raise ValueError("not a name")
            case Type.NAME if is_number(bare) and bare not in FILLERS:
                raise ValueError("not a name")
        return as_text(bare, self.code_page)

    def _checked(self, written: str, bare: str, plain: str) -> str:
        """Return `plain`, as a `FlawedCell` if aiter would not get it from what was written."""
        column, said = self.column, self._describe(bare)
        numeric = column.type in (Type.INTEGER, Type.REAL)
        if column.pattern is not None and not re.fullmatch(column.pattern, plain):
            if column.blank_is_default and not is_number(plain):
                return _flawed(column.default or "", Flaw.MISREAD, f"{said}; aiter needs a number")
            return _flawed(plain, Flaw.UNUSABLE, f"{said}; aiter needs {column.wanted}")
        if column.truthy and plain not in ("0", "1"):
            return _flawed(plain, Flaw.MISREAD, f"{said}, which aiter takes for 1")
        if "\r" in bare and "\n" not in bare:  # aiter's own merging writes it out unquoted
            return _flawed(plain, Flaw.SPACES, f"a cell has a carriage return in it ({said})")
        if not numeric and is_formula(bare):
            return _flawed(plain, Flaw.FORMULA, f"{said}, which a spreadsheet would run")
        if numeric and plain != bare and not _UNGROUPED_INTEGER.fullmatch(bare):
            return _flawed(plain, Flaw.LOCALE, "its numbers have decimal commas or grouped digits")
        if column.pattern is None and column.type is not Type.ARCH and self.name != "_tag":
            return plain
        if bare != (written.strip(" \t") if numeric else written):
            message = f"its cells have spaces around them ({self._describe(written)})"
            return _flawed(plain, Flaw.SPACES, message)
        if not self.pandas and column.pattern is not None and plain != bare:
            return _flawed(plain, Flaw.MISREAD, f"{said}; aiter needs it spelt {plain}")
        if column.exact and "." in bare:
            message = f"{said}, so the column is read as floats; the kernels need integers"
            return _flawed(plain, Flaw.MISREAD, message)
        if column.type is Type.FLAG and bare.isdigit():
            return _flawed(plain, Flaw.MISREAD, f"{said}; beside True or False it is read as text")
        return plain
