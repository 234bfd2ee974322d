"""Writing generated tables into Markdown pages."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, rule, *rows))


def filled(page: str, parts: dict[str, str]) -> str:
    """Replace what lies between each `<!-- name -->` and the next `<!-- end -->`."""
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda m: f"<!-- {m[1]} -->\n{parts[m[1]]}\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def fill(page: Path, parts: dict[str, str]) -> None:
    page.write_text(filled(page.read_text(), parts))
