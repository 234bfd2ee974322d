"""`rocm-moe tables`: lint, diff and merge."""

from __future__ import annotations

import argparse
import gc
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..files import MIB, InputError, check_output, write_atomically
from ..tuning.tables.diff import Difference, diff
from ..tuning.tables.families import FAMILIES, Family
from ..tuning.tables.gather import Tables, gather
from ..tuning.tables.lint import lint
from ..tuning.tables.merge import merge
from ..tuning.tables.reader import MAX_BYTES
from ..tuning.tables.table import ERROR_LIMIT, Finding, Row, key_text, rank, why_it_lost
from .arguments import add_command
from .output import FINDING, WELL, Outcome, counted, progress

_PATH = f"a CSV of up to {MAX_BYTES // MIB} MiB, or a folder laid out like aiter/configs"
_SLOW_BYTES = 8 * MIB


def add_to(commands: Any) -> None:
    summary = "lint, compare and merge aiter's tuning tables"
    tables = commands.add_parser("tables", help=summary, description=f"{summary.capitalize()}.")
    actions = tables.add_subparsers(required=True, metavar="ACTION")
    linter = add_command(
        actions,
        "lint",
        _lint,
        "find what would stop or mislead aiter",
        "That is keys that collide, within or across files; shifted and short rows; unmeasured "
        f"times; errors over {ERROR_LIMIT}; and files that aiter cannot parse. Any exits 1.",
    )
    linter.add_argument("paths", nargs="+", type=Path, metavar="PATH", help=_PATH)
    differ = add_command(
        actions,
        "diff",
        _diff,
        "list the keys that were lost, added or made slower",
        "Reordering rows, or moving them between files, is no change. A lost key exits 1.",
    )
    differ.add_argument("old", type=Path, metavar="OLD", help=_PATH)
    differ.add_argument("new", type=Path, metavar="NEW", help="likewise")
    merger = add_command(
        actions,
        "merge",
        _merge,
        "write one table for an AITER_CONFIG_* variable",
        "For each key a measured row beats an unmeasured one, one within the error limit beats "
        "one over it, and then the lowest time wins. The inputs are never changed.",
    )
    merger.add_argument("paths", nargs="+", type=Path, metavar="PATH", help=_PATH)
    merger.add_argument(
        "-o", "--output", required=True, type=Path, metavar="OUT.csv", help="the table to write"
    )
    for parser in (linter, differ, merger):
        parser.add_argument("--family", choices=FAMILIES, help="where a folder has several")


def _gather(arguments: argparse.Namespace, *groups: Sequence[Path]) -> list[Tables]:
    def reading(path: Path) -> None:
        if path.is_file() and _SLOW_BYTES < (size := path.stat().st_size) <= MAX_BYTES:
            progress(f"reading {path} ({size // MIB} MiB)")

    gc.disable()  # rows are only ever added, and collecting would walk them again and again
    try:
        return gather(groups, FAMILIES.get(arguments.family), reading)
    finally:
        gc.enable()


def _lint(arguments: argparse.Namespace) -> Outcome:
    data: dict[str, Any] = {"families": {}, "findings": [], "notes": []}
    lines, summaries = [], []
    for family, tables in _gather(arguments, arguments.paths)[0].items():
        findings, notes = lint(tables), [note for table in tables for note in table.notes]
        rows = sum(len(t.rows) + len(t.strays) + len(t.unreadable) for t in tables)
        counts = Counter(finding.kind for finding in findings)
        files = [table.path for table in tables]
        data["families"][family.name] = {"files": files, "rows": rows, "counts": counts}
        data["findings"] += [_finding(family, finding) for finding in findings]
        data["notes"] += [_finding(family, note) for note in notes]
        lines += [*map(str, findings), *(f"{note} (harmless)" for note in notes)]
        found = ", ".join(f"{kind}: {count}" for kind, count in counts.items()) or "no findings"
        size = f"{counted(rows, 'row')} in {counted(len(tables), 'file')}"
        summaries.append(f"{family.name}: {size}; {found}")
    return Outcome(FINDING if data["findings"] else WELL, data, lines + summaries)


def _diff(arguments: argparse.Namespace) -> Outcome:
    old, new = _gather(arguments, [arguments.old], [arguments.new])
    if not old.keys() & new.keys():
        names = [" and ".join(family.name for family in side) for side in (old, new)]
        raise InputError("OLD is of the family {} and NEW of {}; compare alike".format(*names))
    if arguments.old.is_dir() != arguments.new.is_dir():  # a file stands for its own family alone
        old, new = ({f: side[f] for f in side if f in old and f in new} for side in (old, new))
    data: dict[str, Any] = {kind.name: [] for kind in fields(Difference)} | {"findings": []}
    lines, summaries = [], []
    for family in old | new:
        sides = old.get(family, []), new.get(family, [])
        change = diff(*sides)
        for name, rows in (("lost", change.lost), ("added", change.added)):
            data[name] += [_row(family, row) for row in rows]
            lines += [f"{name}: {key_text(row.key)} at {row.place}" for row in rows]
        for name in ("slower", "faster", "unmeasured"):
            pairs = getattr(change, name)
            data[name] += [_row(family, now) | {"old_us": was.us} for was, now in pairs]
            lines += [
                f"{name}: {key_text(now.key)} at {now.place}: {was.us} to {now.us} us"
                for was, now in pairs
            ]
        findings = [finding for side in sides for table in side for finding in table.findings]
        data["findings"] += [_finding(family, finding) for finding in findings]
        lines += map(str, findings)
        counts = ", ".join(f"{len(rows)} {name}" for name, rows in vars(change).items())
        summaries.append(f"{family.name}: {counts}")
    return Outcome(FINDING if data["lost"] else WELL, data, lines + summaries)


def _merge(arguments: argparse.Namespace) -> Outcome:
    [gathered], output = _gather(arguments, arguments.paths), arguments.output
    if len(gathered) > 1:
        names = ", ".join(family.name for family in gathered)
        raise InputError(f"these tables are of several families ({names}); pick one with --family")
    [(family, tables)] = gathered.items()
    check_output(output, [table.path for table in tables])
    _refuse_to_collide(family, output, [table.path for table in tables])
    merged = merge(family, tables)
    write_atomically(output, merged.text)

    findings = [finding for table in tables for finding in table.findings]
    doubtful = [row for row in merged.winners if any(rank(row)[:2])]
    data = {
        "family": family.name,
        "output": output,
        "variable": family.variable,
        "rows": len(merged.winners),
        "dropped": [
            _row(family, loser) | {"reason": why_it_lost(loser, best), "winner": _row(family, best)}
            for loser, best in merged.dropped
        ],
        "doubtful": [_row(family, row) for row in doubtful],
        "findings": [_finding(family, finding) for finding in findings],
    }
    lines = [
        *(
            f"dropped {loser.place} for {best.place}: {why_it_lost(loser, best)}"
            for loser, best in merged.dropped
        ),
        *(
            f"kept {row.place}, the best for its key, though it is "
            + ("unmeasured" if row.us <= 0 else "over the error limit")
            for row in doubtful
        ),
        *(f"read all the same: {finding}" for finding in findings),
        f"wrote {counted(len(merged.winners), 'row')} and dropped {len(merged.dropped)}; to use:",
        f"  export {family.variable}={output.resolve()}",
    ]
    return Outcome(WELL, data, lines)


def _refuse_to_collide(family: Family, output: Path, inputs: Sequence[Path]) -> None:
    """Among its own inputs, the output would share every key with them, and stop aiter."""
    folder = output.resolve().parent
    if folder.name == "model_configs":
        configs = folder.parent if family.owns(output.name) else None
    else:
        configs = folder if output.name == f"{family.stem}.csv" else None
    if configs and set(family.files(configs)) & {path.resolve() for path in inputs}:
        raise InputError(f"aiter would load {output} together with its inputs; write it elsewhere")


def _finding(family: Family, finding: Finding) -> dict[str, Any]:
    kind, path, line, message = finding
    return {"family": family.name, "kind": kind, "file": path, "line": line, "message": message}


def _row(family: Family, row: Row) -> dict[str, Any]:
    key = dict(zip(family.key, row.key, strict=True))
    return {
        "family": family.name,
        "key": key,
        "us": row.us,
        "file": row.table.path,
        "line": row.line,
    }
