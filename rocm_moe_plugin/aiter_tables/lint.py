"""Everything in a family's tables that stops aiter, misleads it, or is never used."""

from __future__ import annotations

from collections.abc import Sequence

from .lookups import why_unreachable
from .table import ERROR_LIMIT, Finding, FindingKind, Row, Table, best_rows, key_text, why_it_lost


def lint(tables: Sequence[Table]) -> list[Finding]:
    """Return all findings, by file and line. A collision is reported at each row that loses it."""
    rows = [row for table in tables for row in table.rows]
    winners, losers = best_rows(map(_as_aiter_merges, rows) if len(tables) > 1 else rows)
    findings = [finding for table in tables for finding in table.findings]
    harmless = len(tables) == 1 and tables[0].family.takes_fastest
    for loser in [] if harmless else losers:
        winner = winners[loser.key]
        message = f"{key_text(loser.key)} is also at {winner.place}, and this row loses"
        findings.append(_at(loser, "collision", f"{message}: {why_it_lost(loser, winner)}"))
    flawed = {(finding.path, finding.line) for table in tables for finding in table.unusable}
    for row in rows:
        if (why := why_unreachable(row)) and (row.table.path, row.line) not in flawed:
            findings.append(_at(row, "unreachable", f"aiter never looks this row up: {why}"))
        if row.is_unmeasured:
            message = f"us is {row.cell('us') or 'empty'}, so this kernel was never timed"
            findings.append(_at(row, "unmeasured", message))
        if row.error > ERROR_LIMIT:
            message = f"errRatio is {row.error:g}, over the limit of {ERROR_LIMIT}"
            findings.append(_at(row, "inaccurate", message))
    order = {table.path: index for index, table in enumerate(tables)}
    return sorted(findings, key=lambda finding: (order[finding.path], finding.line))


def _as_aiter_merges(row: Row) -> Row:
    """Return the row under the key by which aiter looks for duplicates among several files."""
    family = row.table.family
    if not family.merge_ignores:
        return row
    pairs = zip(family.key, row.key, strict=True)
    return row._replace(key=tuple(v for name, v in pairs if name not in family.merge_ignores))


def _at(row: Row, kind: FindingKind, message: str) -> Finding:
    return Finding(kind, row.table.path, row.line, message)
