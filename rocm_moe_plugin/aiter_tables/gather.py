"""From the files and folders that a user names to each family's tables. No family is guessed."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ..runtime.files import InputError, real_path
from .families import ALL_FAMILIES, ANY_BLOCKSCALE, GEMM, Family
from .reader import parse
from .source import Source, either, open_source
from .table import Table

Tables = dict[Family, list[Table]]
_Found = tuple[Source, list[Family]]  # and the families that it may belong to


def gather(
    groups: Sequence[Sequence[Path]],
    only: Family | None = None,
    reading: Callable[[Path], None] = lambda path: None,
) -> list[Tables]:
    """Return each group's tables, by family."""
    found = [list(_open_group(paths, only, reading)) for paths in groups]
    certain = {families[0] for group in found for _, families in group if len(families) == 1}
    gathered = []
    for group in found:
        tables: Tables = {}
        for source, families in group:
            family = _decide(source, families, certain)
            tables.setdefault(family, []).append(parse(source, family))
        gathered.append(tables)
    return gathered


def folder_files(folder: Path, families: Iterable[Family]) -> list[tuple[Path, Family]]:
    """Return the files that aiter would load from a `configs` or `model_configs` folder."""
    everything = [(path, f) for f in ALL_FAMILIES.values() for path in f.files(folder)]
    loose = [path for path in sorted(folder.glob("*.csv")) if path.is_file()]
    everything = everything or [(path, f) for path in loose for f in families_named(path)]
    return [(path, family) for path, family in everything if family in families]


def families_named(path: Path) -> list[Family]:
    """Return the families whose name is in the file's name."""
    name = path.with_suffix(".csv").name if path.name else ""
    return [family for family in ALL_FAMILIES.values() if family.owns(name)]


def unread_files(paths: Sequence[Path], read: Iterable[Path]) -> list[Path]:
    """Return what is not `read` in the folders among `paths`, and in their `model_configs`."""
    skip = {*map(_entry, read)}
    folders = [f for path in paths for f in (path, path / "model_configs") if f.is_dir()]
    skip |= {_entry(folder) for folder in folders}
    entries = dict.fromkeys(entry for folder in folders for entry in sorted(folder.iterdir()))
    return [e for e in entries if _entry(e) not in skip and not e.name.startswith("__")]


def _entry(path: Path) -> Path:
    """Return the path with its folder resolved. A link to a table is a second table to aiter."""
    return real_path(path.parent) / path.name


def _open_group(
    paths: Sequence[Path], only: Family | None, reading: Callable[[Path], None]
) -> Iterator[_Found]:
    seen = set()
    for named in paths:
        files = [named]
        if named.is_dir():
            wanted = [only] if only else list(ALL_FAMILIES.values())
            files = [path for path, _ in folder_files(named, wanted)]
            if not files:
                example = f"{wanted[0].stem}.csv"
                raise InputError(f"{named} has no table that aiter would load, such as {example}")
        for path in files:
            if _entry(path) not in seen:
                seen.add(_entry(path))
                reading(path)
                source = open_source(path)
                yield source, _families(source, only)


def _families(source: Source, only: Family | None) -> list[Family]:
    """Return the families that a table may be of: by its name or `only`, or else its content."""
    named = families_named(source.path)
    if len(named) > 1:
        raise InputError(f"{source.path} has the name of a {either(named)} table; rename it")
    if named and only and only not in named:
        raise InputError(f"{source.path} is a {named[0].name} table, not of --family {only.name}")
    if family := only or next(iter(named), None):
        source.require(family)
        return [family]
    return source.possible_families()


def _decide(source: Source, families: Sequence[Family], certain: set[Family]) -> Family:
    """Return a table's family. One that fits several goes with the tables named beside it."""
    beside = [family for family in families if family in certain]
    if len(beside) == 1:
        return beside[0]
    has_unknown_family_name = re.search("_tuned|tuned_", source.path.name)
    if not beside and GEMM in families and not has_unknown_family_name:
        return ANY_BLOCKSCALE
    raise InputError(
        f"{source.path} may be {either(beside or families)}, and neither its name nor its kernels "
        "say which; pass --family"
    )
