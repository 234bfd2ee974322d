"""`rocm-moe merge-tuning`: one tuning file from several."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ..measure.tuning_file import Stored, add_entries, read_stored
from ..planning.tuning import same_model
from ..runtime.device import KNOWN_DEVICES, Device
from ..runtime.files import InputError, check_output, real_path, shell_command
from .arguments import add_command
from .output import OK, Outcome


def add_to(commands: Any) -> None:
    parser = add_command(
        commands,
        "merge-tuning",
        _merge,
        "join tuning files, and lend their entries to a like GPU",
        "Of two entries for one GPU and shape, the later file's counts. The output keeps the other "
        "entries that it has, and gains the files' other top-level fields.",
    )
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUTPUT")
    parser.add_argument(
        "--also-for",
        type=str.lower,
        choices=KNOWN_DEVICES,
        metavar="GPU",
        help="such as mi325x: copy to it the entries of GPUs with its architecture and CU count",
    )


def _merge(arguments: argparse.Namespace) -> Outcome:
    path = arguments.output
    check_output(path, arguments.files)
    entries: list[Stored] = []
    notes = read_stored(path)[1] if path.is_file() else {}
    left_out = []
    for file in arguments.files:
        its_entries, its_notes = read_stored(file)
        entries += its_entries
        for name, value in its_notes.items():
            if notes.setdefault(name, value) != value:
                left_out.append({"file": str(file), "field": name})
    lent = _lent(entries, KNOWN_DEVICES[arguments.also_for]) if arguments.also_for else []
    total, replaced = add_entries(path, entries, spare=lent, notes=notes)
    lines = [
        f"wrote {path}. Entries: {total}; replaced by a later one: {replaced}",
        *(
            f"left out {note['field']!r} of {note['file']}: the output has another value for it"
            for note in left_out
        ),
        f"to serve with it: export ROCM_MOE_TUNING={shell_command(real_path(path))}",
    ]
    data = {"output": path, "entries": total, "replaced": replaced, "left_out": left_out}
    return Outcome(OK, data, lines)


def _lent(entries: list[Stored], gpu: Device) -> list[Stored]:
    """Return copies, in `gpu`'s name, of the entries of GPUs that run the same code."""
    alike = [entry for entry in entries if entry.measurement.device.runs_like(gpu)]
    if not alike:
        raise InputError(
            f"no entry is for a {gpu.arch} with {gpu.compute_units} CUs, as {gpu.name} is"
        )
    return [e.for_device(gpu) for e in alike if not same_model(e.measurement.device, gpu)]
