"""`rocm-moe tables`: lint, diff and merge."""

from __future__ import annotations

import argparse
import gc
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..aiter_tables.diff import Difference, diff
from ..aiter_tables.families import ALL_FAMILIES, ANY_BLOCKSCALE, BLOCKSCALE_FAMILIES, Family
from ..aiter_tables.gather import Tables, families_named, folder_files, gather, unread_files
from ..aiter_tables.lint import lint
from ..aiter_tables.merge import merge
from ..aiter_tables.source import MAX_BYTES
from ..aiter_tables.table import ERROR_LIMIT, Finding, Row, key_text, rank, why_it_lost
from ..planning.report import counted
from ..runtime.files import (
    MIB,
    InputError,
    check_output,
    file_identity,
    real_path,
    shell_command,
    write_atomically,
)
from .arguments import add_command
from .output import FINDING, OK, Outcome, progress

_PATH = f"a CSV of up to {MAX_BYTES // MIB} MiB, or a folder laid out like aiter/configs"
_SLOW_BYTES = 8 * MIB
_PARSING_FAULTS = ("format", "shifted", "short", "malformed")  # these can explain a lost key
_ARCHIVES = (".gz", ".bz2", ".zip", ".xz", ".zst", ".tar")  # pandas unpacks a file so named


def add_to(commands: Any) -> None:
    summary = "lint, compare and merge aiter's tuning tables"
    tables = commands.add_parser("tables", help=summary, description=f"{summary.capitalize()}.")
    actions = tables.add_subparsers(required=True, metavar="ACTION")
    linter = add_command(
        actions,
        "lint",
        _lint,
        "find what would stop or mislead aiter",
        "It reports keys that collide, within or across files; files, columns and values that "
        "aiter cannot use; rows that it never looks up; shifted and short rows; unmeasured times; "
        f"errors over {ERROR_LIMIT}; and spreadsheet formulas. Any finding exits 1.",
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
        parser.add_argument(
            "--family",
            choices=ALL_FAMILIES,
            metavar="NAME",
            help="the family to take from a folder, or that a file belongs to: %(choices)s",
        )


def _gather(arguments: argparse.Namespace, *groups: Sequence[Path]) -> list[Tables]:
    def reading(path: Path) -> None:
        if path.is_file() and _SLOW_BYTES < (size := path.stat().st_size) <= MAX_BYTES:
            progress(f"reading {path} ({size // MIB} MiB)")

    gc.disable()  # rows are only ever added, and collecting would walk them again and again
    try:
        return gather(groups, ALL_FAMILIES.get(arguments.family), reading)
    finally:
        gc.enable()


def _lint(arguments: argparse.Namespace) -> Outcome:
    data: dict[str, Any] = {"families": {}, "findings": [], "notes": []}
    lines, summaries = [], []
    [gathered] = _gather(arguments, arguments.paths)
    for family, tables in gathered.items():
        findings, notes = lint(tables), [note for table in tables for note in table.notes]
        rows = sum(len(t.rows) + len(t.rows_missing_gfx) + len(t.unreadable) for t in tables)
        counts = Counter(finding.kind for finding in findings)
        files = [table.path for table in tables]
        data["families"][family.name] = {"files": files, "rows": rows, "counts": counts}
        data["findings"] += [_finding(family, finding) for finding in findings]
        data["notes"] += [_finding(family, note) for note in notes]
        lines += [*map(str, findings), *(f"{note} (harmless)" for note in notes)]
        found = ", ".join(f"{kind}: {count}" for kind, count in counts.items()) or "no findings"
        size = f"{counted(rows, 'row')} in {counted(len(tables), 'file')}"
        summaries.append(f"{family.name}: {size}; {found}")
    data["unread"], unread = _unread(arguments.paths, gathered)
    lines += unread
    return Outcome(FINDING if data["findings"] else OK, data, lines + summaries)


def _unread(paths: Sequence[Path], gathered: Tables) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the files in the named folders that were not read, as JSON and as lines."""
    folders = [path for path in paths if path.is_dir()]
    owners = {
        path: f for folder in folders for path, f in folder_files(folder, ALL_FAMILIES.values())
    }
    by_reason: dict[str, list[Path]] = {}
    for path in unread_files(paths, (t.path for tables in gathered.values() for t in tables)):
        if path in owners:
            reason = f"of the {owners[path].name} family"
        else:
            reason = "a tuner's input" if "untuned" in path.name else "aiter does not load it"
        by_reason.setdefault(reason, []).append(path)
    data = [{"file": path, "reason": why} for why, files in by_reason.items() for path in files]
    lines = [
        f"not read ({why}): {', '.join(path.name for path in files)}"
        for why, files in by_reason.items()
    ]
    return data, lines


def _diff(arguments: argparse.Namespace) -> Outcome:
    old, new = _gather(arguments, [arguments.old], [arguments.new])
    if not old.keys() & new.keys():
        names = [" and ".join(family.name for family in side) for side in (old, new)]
        raise InputError(
            "OLD is of the family {} and NEW of {}; name one family's tables".format(*names)
        )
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
        found = (finding for side in sides for table in side for finding in table.findings)
        findings = [finding for finding in found if finding.kind in _PARSING_FAULTS]
        data["findings"] += [_finding(family, finding) for finding in findings]
        lines += map(str, findings)
        counts = ", ".join(f"{len(rows)} {name}" for name, rows in vars(change).items())
        summaries.append(f"{family.name}: {counts}")
    return Outcome(FINDING if data["lost"] else OK, data, lines + summaries)


def _merge(arguments: argparse.Namespace) -> Outcome:
    [gathered], output = _gather(arguments, arguments.paths), arguments.output
    if len(gathered) > 1:
        names = ", ".join(family.name for family in gathered)
        raise InputError(f"these tables are of several families ({names}); pick one with --family")
    [(family, tables)] = gathered.items()
    inputs = [table.path for table in tables]
    folders = [path for path in arguments.paths if path.is_dir()]
    beside = [path for f in folders for path, _ in folder_files(f, ALL_FAMILIES.values())]
    check_output(output, inputs + beside)
    _check_aiter_can_load(family, output, inputs)
    merged = merge(family, tables)
    write_atomically(output, merged.text)

    findings = [finding for table in tables for finding in table.findings]
    doubtful = [row for row in merged.winners if any(rank(row)[:2])]
    data = {
        "family": family.name,
        "output": output,
        "variable": family.variable or None,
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
            + ("unmeasured" if row.is_unmeasured else "over the error limit")
            for row in doubtful
        ),
        *(f"read all the same: {finding}" for finding in findings),
        f"wrote {counted(len(merged.winners), 'row')} and dropped {len(merged.dropped)}",
    ]
    if family is ANY_BLOCKSCALE:
        choices = ", ".join(each.name for each in BLOCKSCALE_FAMILIES)
        lines.append(f"the rows may be for any of {choices}; with --family, the variable is named")
    elif merged.winners:  # an empty table would only hide aiter's own
        lines += ["to use it:", f"  export {family.variable}={shell_command(real_path(output))}"]
    return Outcome(OK, data, lines)


def _check_aiter_can_load(family: Family, output: Path, inputs: Sequence[Path]) -> None:
    """Refuse a path that aiter would misread, or load together with the inputs' equal keys."""
    target = real_path(output)
    if os.pathsep in str(target):
        raise InputError(f"aiter would split {target} at the {os.pathsep!r}; name another file")
    if target.suffix.lower() in _ARCHIVES:
        raise InputError(f"aiter would take {target} for an archive; name a .csv file")
    allowed = BLOCKSCALE_FAMILIES if family is ANY_BLOCKSCALE else (family,)
    if other := next((f for f in families_named(target) if f not in allowed), None):
        raise InputError(f"{output} is the name of a {other.name} table, not a {family.name} one")
    folder = target.parent
    if folder.name == "model_configs":
        configs = folder.parent if family.owns(target.name) else None
    else:
        configs = folder if target.name == f"{family.stem}.csv" else None
    if configs and {*map(file_identity, family.files(configs))} & {*map(file_identity, inputs)}:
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
