"""Numbers as tuners, people and spreadsheets write them."""

from __future__ import annotations

import re

_INTEGER = re.compile(r"[+-]?[0-9]{1,15}(?=([.,]00?)?\Z)")  # "1.000" may be a thousand
_PLAIN = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?%?")
_SEPARATOR = "[.,' \u00a0\u202f\u2019]"
_GROUPED = re.compile(rf"[1-9][0-9]{{0,2}}({_SEPARATOR})[0-9]{{3}}(\1[0-9]{{3}})*([.,]\d+)?")
_EITHER = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_ONLY_A_DECIMAL_COMMA = r"(?<![\d.,])(0,\d+|\d+,(\d\d?|\d{4,}))(?![\d.,])"
_NO_VALUE = ("", "nan", "inf", "-inf", "n/a", "na", "none", "null")


def has_decimal_commas(text: str, delimiter: str) -> bool:
    """Return whether some number in the text has a comma that cannot be a thousands separator."""
    if delimiter == ",":
        return '"' in text and bool(re.search(f'"-?{_ONLY_A_DECIMAL_COMMA}%?"', text))
    return bool(re.search(_ONLY_A_DECIMAL_COMMA, text))


def plain_integer(cell: str, decimal_commas: bool) -> str:
    """Return the whole number in plain digits. `decimal_commas` is the file's habit."""
    if (grouped := _GROUPED.fullmatch(cell)) and grouped[1] != ("," if decimal_commas else "."):
        cell = cell.replace(grouped[1], "")
    if match := _INTEGER.match(cell):
        return str(int(match[0]))
    raise ValueError("which may be thousands or a fraction" if grouped else "not a whole number")


def plain_real(cell: str, decimal_commas: bool) -> str:
    """Return the number with a decimal point and no grouping."""
    if (not decimal_commas and _PLAIN.fullmatch(cell)) or cell.lower() in _NO_VALUE:
        return cell
    if _EITHER.fullmatch(cell) and ("," in cell) != decimal_commas:
        raise ValueError("which may be thousands or a fraction")
    if not _EITHER.fullmatch(cell) and (grouped := _GROUPED.fullmatch(cell)):
        cell = cell.replace(grouped[1], "")
    cell = cell.replace(",", ".").replace("\u2212", "-").replace(" %", "%")
    if not _PLAIN.fullmatch(cell):
        raise ValueError("not a number")
    return cell


def real(plain: str) -> float:
    """Return the value of a result of `plain_real`: 0 for a blank, and 0.05 for "5%"."""
    try:
        return float(plain)
    except ValueError:
        return 0.0 if plain.lower() in _NO_VALUE else float(plain.removesuffix("%")) / 100


def is_number(cell: str) -> bool:
    return bool(_PLAIN.fullmatch(cell))
