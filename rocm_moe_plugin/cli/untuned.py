"""`explain --untuned-csv`: the input for aiter's tuner."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..aiter_tables.families import Family
from ..aiter_tables.installed import AiterTables
from ..forecast.deployment import Work
from ..planning.operator import TableRows
from ..planning.report import counted
from ..runtime.device import Device
from ..runtime.files import real_path, shell_command, write_atomically

_GEMM_TUNER = ("csrc/ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_tune.py", "--libtype", "all")
AITER_TUNERS = {
    "gemm": _GEMM_TUNER,
    "bpreshuffle": (*_GEMM_TUNER, "--preshuffle"),
    "fmoe": ("csrc/ck_gemm_moe_2stages_codegen/gemm_moe_tune.py",),
}


def table_rows(work: Work, device: Device, tables: AiterTables) -> dict[str, TableRows]:
    """Return the problem's rows in each family of aiter's tables; none on a GPU without aiter."""
    return work.operator.table_rows(work.problem, device, tables) if device.facts.has_aiter else {}


def write_untuned(
    path: Path, family: Family, works: Iterable[Work], device: Device, tables: AiterTables
) -> tuple[dict[str, Any], list[str]]:
    """Write the last row that aiter looks for at each untuned M. Return the JSON and lines."""
    missing = dict.fromkeys(
        rows.tuner_input(m)
        for work in works
        if (rows := table_rows(work, device, tables).get(family.name)) and rows.tuner_input
        for m in range(1, work.problem.max_tokens + 1)
        if not rows.is_tuned(m)
    )
    write_atomically(path, "".join(f"{','.join(map(str, r))}\n" for r in (family.shape, *missing)))
    lines = [f"wrote {counted(len(missing), 'untuned row')} of the {family.name} family to {path}"]
    if missing:
        tuner = "python", *AITER_TUNERS[family.name], "-i", real_path(path), "-o", "tuned.csv"
        shipped = real_path(tables.folder) if tables.folder else "aiter/configs"
        merge = "tables", "merge", shipped, "tuned.csv", "--family", family.name, "-o", "merged.csv"
        lines += [
            "to tune them, on that GPU and in aiter's source tree:",
            f"  {shell_command(*tuner)}",
            f"  {shell_command('rocm-moe', *merge)}",
            f'  export {family.variable}="$PWD/merged.csv"',
            "then start once with AITER_REBUILD=1, so that aiter builds the kernels that they name",
        ]
    return {"file": path, "family": family.name, "rows": len(missing)}, lines
