"""`rocm-moe explain`: what serving would choose for each shape, on a GPU that need not be here."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import textwrap
from collections import Counter
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

from ..aiter_tables.families import ALL_FAMILIES, FAMILIES
from ..aiter_tables.installed import AiterTables, installed_tables
from ..forecast.deployment import Deployment, Work
from ..forecast.fusions import fusions_of
from ..forecast.loading import LoadError, as_loaded
from ..forecast.policy import Policy
from ..models.shard import Shard
from ..operators import OPERATORS
from ..planning.report import Entry, batch_sizes, counted, joined
from ..planning.selection import Host
from ..runtime import libraries
from ..runtime.device import KNOWN_DEVICES, ROCM, Device
from ..runtime.files import InputError, check_output
from ..settings import plugin_switch
from . import machine, workload
from .arguments import add_command
from .child import Child, ChildFailedError
from .device_names import EXAMPLES, device_named
from .digest import digest
from .engines import ENGINES
from .output import FINDING, OK, Outcome
from .untuned import table_rows, write_untuned
from .verdict import changes_kernel, verdict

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
        metavar="NAME",
        help=f"an AMD GPU or architecture, such as {EXAMPLES}, or a name that a driver reports "
        f"(default: this machine's GPU, or {FALLBACK_DEVICE})",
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
        "--verbose", "-v", action="store_true", help="list every shape, with all its reasons"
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
    deployment = workload.read_deployment(arguments, shard, workload.forecast_engine(arguments))
    tables = _tables(arguments.aiter_tables)
    if arguments.untuned_csv:
        inputs = [file for each in ALL_FAMILIES.values() for file in tables.family_files(each)]
        inputs += filter(None, [deployment.settings.tuning])
        check_output(arguments.untuned_csv, [*workload.input_files(arguments), *inputs])
    notes: list[str] = []
    host = replace(_host(arguments, deployment, notes), aiter_off=deployment.aiter_off)
    try:
        shard = as_loaded(shard, deployment, host)
    except LoadError as error:
        return _outcome(FINDING, str(error), shard, deployment, host, notes)
    notes = [*_off_in_command(arguments, deployment, host), *notes]
    notes += _assumptions(deployment, host, tables)

    works = workload.works_of(arguments, shard, deployment, host)
    fusions = fusions_of(works, shard, deployment, host, tables)
    works += fusions.works
    works.sort(key=lambda work: list(OPERATORS).index(work.operator_name))
    plans, entries, lines = {}, [], []
    for work in works:
        plan, entry = deployment.forecast(work, host, tables)
        plans[work], contenders = plan, plan.contenders if plan else ()
        sizes = range(1, work.problem.max_tokens + 1)
        tuned = {
            family: [range(m, m + 1) for m in sizes if rows.is_tuned(m)]
            for family, rows in table_rows(work, host.device, tables).items()
        }
        entries.append(
            entry.as_json(work.layers)
            | ({"format": work.format.name} if work.format else {})
            | {
                "changes": changes_kernel(plan, deployment, host),
                "contenders": contenders,
                "problem": work.operator.as_json(work.problem),
                "aiter_tuned": {family: joined(spans) for family, spans in tuned.items()},
            }
        )
        lines += ["", *_paragraph(work, entry, contenders, tuned)]
    unfused: Counter[tuple[str, str]] = Counter()
    for entry, layers in fusions.refused.items():
        unplanned = {"changes": False, "contenders": (), "problem": {}, "aiter_tuned": {}}
        entries.append(entry.as_json(layers) | unplanned)
        unfused[entry.operator, entry.passed_over[0][1]] += len(layers)
    for (operator, reason), count in unfused.items():
        lines += ["", f"{operator} ({counted(count, 'layer')}): not fused", f"  {reason}"]
    said, step = verdict(arguments, shard, deployment, host, plans)
    outcome = _outcome(OK, "; ".join(filter(None, (said, step))), shard, deployment, host, notes)
    data = outcome.data | {"entries": entries}
    if arguments.verbose:
        lines = [*outcome.lines, *lines]
    else:
        _, *set_up = islice(outcome.lines, 3)
        lines = digest([f"verdict: {said}", *set_up], entries, outcome.data["notes"], step)
    if arguments.untuned_csv:
        family = FAMILIES[arguments.untuned_family]
        data["untuned_csv"], wrote = write_untuned(
            arguments.untuned_csv, family, works, host.device, tables
        )
        lines += ["", *wrote]
    return Outcome(OK, data, lines)


def _outcome(
    status: int, said: str, shard: Shard, deployment: Deployment, host: Host, notes: list[str]
) -> Outcome:
    """Return all that comes before the entries: the verdict, the set-up and the notes."""
    engine, device, notes = deployment.policy, host.device, workload.remarks(shard) + notes
    data = {
        "verdict": said,
        "model": shard.name,
        "architecture": shard.architecture,
        "tp": deployment.tp,
        "ep": deployment.ep,
        "device": asdict(device) | {"compute_units": device.compute_units or None},
        "engine": engine.package,
        "engine_version": engine.version(os.environ),
        "guest": deployment.guest_note,
        "aiter": not host.aiter_off,
        "entries": [],
        "unserved": [
            {"operator": operator, "weights": kind, "layers": layers}
            for (operator, kind), layers in shard.unserved.items()
        ],
        "notes": notes,
    }
    flag = _switch(engine, host)
    lines = [
        f"verdict: {said}",
        f"{shard.name} ({shard.architecture}), TP {deployment.tp}, EP {deployment.ep}",
        f"on {device}, in {engine.name} {data['engine_version']} with {flag}=1",
        *(f"note: {note}" for note in notes),
    ]
    return Outcome(status, data, lines)


def _tables(folder: Path | None) -> AiterTables:
    if folder is None:
        return installed_tables()
    if not any(family.files(folder) for family in FAMILIES.values()):
        raise InputError(f"--aiter-tables {folder} is not a folder with any of aiter's tables")
    return AiterTables(folder)


def _host(arguments: argparse.Namespace, deployment: Deployment, notes: list[str]) -> Host:
    """Return this machine, or a serving image on the GPU that --device names."""
    device = _local_gpu(notes) if arguments.device is None else device_named(arguments.device)
    if device is None:
        device = KNOWN_DEVICES[FALLBACK_DEVICE]
        notes.append(f"no GPU was found here, so this is for {FALLBACK_DEVICE}; see --device")
    elif arguments.device is None:
        device = replace(device, rocm=arguments.rocm or device.rocm)
        return Host(device, _missing_here, libraries.triton_interprets())

    def missing(name: str) -> str | None:
        is_sglangs = name.startswith("sgl_kernel") and deployment.engine != "sglang"
        return "sgl_kernel comes with SGLang" if is_sglangs else None

    return Host(replace(device, rocm=arguments.rocm or ROCM), missing)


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


def _missing_here(requirement: str) -> str | None:
    """Return why a library is missing or too old, without importing it: aiter may take minutes."""
    library = re.split(r"\.|>=", requirement)[0]
    if not importlib.util.find_spec(library):
        return f"{library} is not installed"
    return libraries.missing(requirement) if ">=" in requirement else None


def _off_in_command(arguments: argparse.Namespace, deployment: Deployment, host: Host) -> list[str]:
    """Return a note if a server's whole command was given, and it would leave the plugin off."""
    engine = deployment.policy
    is_on = plugin_switch(os.environ) is not None or engine.flag(os.environ, engine.aiter_flag)
    if is_on or not arguments.line.engine:
        return []
    switch = _switch(engine, host)
    return [f"the plugin is off in this command, unless the image sets {switch}=1; add that"]


def _switch(engine: Policy, host: Host) -> str:
    """Return the variable that turns the plugin on for this forecast."""
    return "ROCM_MOE_PLUGIN" if host.aiter_off or not host.device.is_amd else engine.aiter_flag


def _assumptions(deployment: Deployment, host: Host, tables: AiterTables) -> list[str]:
    """Return a note for each thing that the forecast takes for granted."""
    notes, engine = deployment.tuning_notes(host), deployment.policy
    if deployment.guest_note:
        notes.append(f"as a guest, whose trials at start-up decide: {deployment.guest_note}")
    if deployment.options.keys() & {"speculative_config", "speculative_algorithm"}:
        notes.append("the draft model's layers are served too, and are not listed here")
    if engine.package == "vllm" and 1 < deployment.ep < deployment.tp:
        notes.append("vLLM deals the experts to all of its ranks; only SGLang has a lower --ep")
    with_aiter = host.device.facts.has_aiter and not host.aiter_off
    if with_aiter and not any(map(tables.family_files, FAMILIES.values())):
        notes.append("no aiter tables were found, so nothing counts as tuned; see --aiter-tables")
    if host.device.is_amd and not with_aiter and not engine.folder:
        notes.append(
            f"{engine.name} is not installed here; it keeps any shape that it has tuned its own "
            "Triton kernel for"
        )
    return notes


def _paragraph(
    work: Work, entry: Entry, contenders: tuple[str, ...], tuned: dict[str, list[range]]
) -> list[str]:
    def where(sizes: list[range]) -> str:
        if len(sizes) == work.problem.max_tokens:
            return "at every M"
        return f"at M={batch_sizes(sizes).replace(',', ', ')}" if sizes else "at no M"

    coverage = "; ".join(f"{family} {where(sizes)}" for family, sizes in tuned.items())
    remarks = list(entry.remarks())
    if contenders:
        remarks.append(f"raced at the next start: {' and '.join(contenders)}")
    if tuned:
        remarks.append(f"aiter has tuned: {coverage}")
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
