"""What a command gives back, and how that reaches a terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

OK, FINDING, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


@dataclass(frozen=True)
class Outcome:
    status: int
    data: dict[str, Any]  # for --json
    lines: Iterable[str]


def printable(line: str) -> str:
    """Return the line with control characters escaped, so that a file's text stays text."""
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def progress(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def columns(rows: Sequence[Sequence[object]], indent: str = "  ") -> list[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]
