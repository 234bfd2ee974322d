"""`rocm-moe explain`: what serving would choose for each shape, on a GPU that need not be here."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import textwrap
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..device import KNOWN_DEVICES, ROCM, Device
from ..engines.policies import ENGINES, VLLM
from ..files import InputError, check_output, real_path, shell_command, write_atomically
from ..libraries import triton_interprets
from ..operator_base import TableRows
from ..operators import OPERATORS
from ..report import Entry, batch_sizes, joined
from ..selection import Host
from ..settings import plugin_switch
from ..tuning.aiter_tables import AiterTables, installed_tables
from ..tuning.tables.families import FAMILIES
from . import machine, workload
from .arguments import add_command
from .child import Child, ChildFailedError
from .deployment import Deployment, Work
from .output import OK, Outcome, counted

_GEMM_TUNER = ("csrc/ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_tune.py", "--libtype", "all")
AITER_TUNERS = {
    "gemm": _GEMM_TUNER,
    "bpreshuffle": (*_GEMM_TUNER, "--preshuffle"),
    "fmoe": ("csrc/ck_gemm_moe_2stages_codegen/gemm_moe_tune.py",),
}
FALLBACK_DEVICE = "mi300x"


def add_to(commands: Any) -> None:
    parser = add_command(
        commands,
        "explain",
        _explain,
        "show which kernel would serve each shape, and why not a better one",
        "It runs no kernel, and reads the ROCM_MOE_* switches as serving would.",
    )
    workload.add_model_arguments(parser)
    parser.add_argument(
        "--device",
        type=str.lower,
        choices=KNOWN_DEVICES,
        metavar="NAME",
        help=f"{', '.join(KNOWN_DEVICES)} (default: this machine's GPU, or {FALLBACK_DEVICE})",
    )
    parser.add_argument(
        "--rocm",
        type=_release,
        metavar="X.Y",
        help="the ROCm release on that device (default: {}.{})".format(*ROCM),
    )
    parser.add_argument(
        "--engine", choices=ENGINES, help="(default: the one that is installed, or vllm)"
    )
    parser.add_argument(
        "--aiter-tables",
        type=Path,
        metavar="DIR",
        help="a folder laid out like aiter/configs (default: what the installed aiter would load)",
    )
    parser.add_argument(
        "--untuned-csv", type=Path, metavar="FILE", help="write the input for aiter's tuner"
    )
    parser.add_argument(
        "--untuned-family",
        choices=FAMILIES,
        default="bpreshuffle",
        help="which tuner that is for (default: bpreshuffle)",
    )


def _release(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,3})\.(\d{1,3})(\.\d+)?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a release like 7.2")
    return int(match[1]), int(match[2])


def _explain(arguments: argparse.Namespace) -> Outcome:
    shard = workload.read_shard(arguments)
    engine = ENGINES.get(arguments.engine) or next(iter(workload.installed_engines()), VLLM)
    deployment = workload.read_deployment(arguments, shard, engine)
    notes, tables = workload.remarks(shard), _tables(arguments.aiter_tables)
    host = replace(_host(arguments, notes), aiter_off=deployment.aiter_off)
    device = host.device
    notes += _assumptions(deployment, host, tables)

    works = workload.read_works(arguments, shard, deployment, host)
    works.sort(key=lambda work: list(OPERATORS).index(work.operator_name))
    entries, lines = [], []
    for work in works:
        _, entry = deployment.forecast(work, host, tables)
        tuned = {
            family: [range(m, m + 1) for m in _sizes(work) if rows.is_tuned(m)]
            for family, rows in _table_rows(work, device, tables).items()
        }
        problem = work.operator.as_json(work.problem)
        spans = {family: joined(sizes) for family, sizes in tuned.items()}
        entries.append(entry.as_json(work.layers) | {"problem": problem, "aiter_tuned": spans})
        lines += ["", *_paragraph(work, entry, tuned)]
    data = {
        "model": shard.name,
        "architecture": shard.architecture,
        "tp": arguments.tp,
        "ep": arguments.ep,
        "device": asdict(device),
        "engine": engine.package,
        "aiter": not host.aiter_off,
        "entries": entries,
        "unserved": [
            {"operator": operator, "weights": kind, "layers": layers}
            for (operator, kind), layers in shard.unserved.items()
        ],
        "notes": notes,
    }
    if arguments.untuned_csv:
        data["untuned_csv"], said = _write_untuned(arguments, deployment, works, device, tables)
        lines += ["", *said]
    flag = "ROCM_MOE_PLUGIN" if host.aiter_off or not device.is_amd else engine.aiter_flag
    head = [
        f"{shard.name} ({shard.architecture}), TP {arguments.tp}, EP {arguments.ep}",
        f"on {device}, in {engine.name} with {flag}=1",
    ]
    return Outcome(OK, data, [*head, *(f"note: {note}" for note in notes), *lines])


def _tables(folder: Path | None) -> AiterTables:
    if folder is None:
        return installed_tables()
    if not any(family.files(folder) for family in FAMILIES.values()):
        raise InputError(f"--aiter-tables {folder} is not a folder with any of aiter's tables")
    return AiterTables(folder)


def _host(arguments: argparse.Namespace, notes: list[str]) -> Host:
    device = KNOWN_DEVICES.get(arguments.device) or _local_gpu(notes)
    if device is None:
        device = KNOWN_DEVICES[FALLBACK_DEVICE]
        notes.append(f"no GPU was found here, so this is for {FALLBACK_DEVICE}; see --device")
    elif not arguments.device:
        return Host(
            replace(device, rocm=arguments.rocm or device.rocm), _not_installed, triton_interprets()
        )
    return Host.assumed(replace(device, rocm=arguments.rocm or ROCM))


def _local_gpu(notes: list[str]) -> Device | None:
    if not machine.has_torch() or not any(map(os.path.exists, machine.GPU_DRIVERS)):
        return None
    try:
        with Child(timeout=120) as child:
            device = child.call(machine.find_device)
    except ChildFailedError as error:
        notes.append(str(error))
        return None
    return device if device.is_gpu else None


def _not_installed(name: str) -> str | None:
    """Say so if a library is not installed. It is not imported: aiter may take minutes."""
    library = name.partition(".")[0]
    return None if importlib.util.find_spec(library) else f"{library} is not installed"


def _assumptions(deployment: Deployment, host: Host, tables: AiterTables) -> list[str]:
    """Return a note for each thing that the forecast takes for granted."""
    notes, engine = deployment.tuning_notes(host), deployment.policy
    if plugin_switch(os.environ) is False:
        notes.append("ROCM_MOE_PLUGIN=0 is set here, which would keep the plugin off")
    with_aiter = host.device.facts.has_aiter and not host.aiter_off
    if with_aiter and not any(map(tables.family_files, FAMILIES.values())):
        notes.append("no aiter tables were found, so nothing counts as tuned; see --aiter-tables")
    if host.device.is_amd and not with_aiter and not engine.folder:
        notes.append(
            f"{engine.name} is not installed here; it keeps any shape that it has tuned its own "
            "Triton kernel for"
        )
    return notes


def _sizes(work: Work) -> range:
    return range(1, work.problem.max_tokens + 1)


def _table_rows(work: Work, device: Device, tables: AiterTables) -> dict[str, TableRows]:
    if not device.facts.has_aiter:
        return {}
    return work.operator.table_rows(work.problem, device, tables)


def _paragraph(work: Work, entry: Entry, tuned: dict[str, list[range]]) -> list[str]:
    def where(sizes: list[range]) -> str:
        if len(sizes) == work.problem.max_tokens:
            return "at every M"
        return f"at M={batch_sizes(sizes).replace(',', ', ')}" if sizes else "at no M"

    coverage = "; ".join(f"{family} {where(sizes)}" for family, sizes in tuned.items())
    remarks = [*entry.remarks(), *([f"aiter has tuned: {coverage}"] if tuned else [])]
    return [
        f"{work} ({work.layer_names}): {entry.runs}",
        *(
            line
            for remark in remarks
            for line in textwrap.wrap(
                remark, 100, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
            )
        ),
    ]


def _write_untuned(
    arguments: argparse.Namespace,
    deployment: Deployment,
    works: list[Work],
    device: Device,
    tables: AiterTables,
) -> tuple[dict[str, Any], list[str]]:
    """Write the input for aiter's tuner: for each M that has no row, the last one it looks for."""
    path, family = arguments.untuned_csv, FAMILIES[arguments.untuned_family]
    inputs = [file for each in FAMILIES.values() for file in tables.family_files(each)]
    inputs += filter(None, [deployment.settings.tuning])
    check_output(path, [*workload.input_files(arguments), *inputs])
    missing = dict.fromkeys(
        rows.tuner_input(m)
        for work in works
        if (rows := _table_rows(work, device, tables).get(family.name)) and rows.tuner_input
        for m in _sizes(work)
        if not rows.is_tuned(m)
    )
    write_atomically(path, "".join(f"{','.join(map(str, r))}\n" for r in (family.shape, *missing)))
    said = [f"wrote {counted(len(missing), 'untuned row')} of the {family.name} family to {path}"]
    if missing:
        tuner = "python", *AITER_TUNERS[family.name], "-i", real_path(path), "-o", "tuned.csv"
        said += [
            "to tune them, on that GPU and in aiter's source tree:",
            f"  {shell_command(*tuner)}",
        ]
    return {"file": path, "family": family.name, "rows": len(missing)}, said
