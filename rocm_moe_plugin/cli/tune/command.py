"""`rocm-moe tune`: shares out the time budget, writes the file, and restarts after a crash."""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...forecast.deployment import Deployment, Work
from ...measure.tune.contest import ENGINE_ALONE, Candidate, Tuned
from ...measure.tuning_file import as_json, read_tuning, record
from ...operators import OPERATORS
from ...planning.report import counted
from ...planning.selection import ENGINE, Host
from ...planning.tuning import Measurement, Tuning
from ...runtime.device import Device
from ...runtime.files import InputError, check_output, real_path, shell_command
from ...runtime.libraries import installed_versions, triton_interprets
from .. import machine, workload
from ..arguments import add_command, add_process_options, seconds
from ..child import Child, ChildFailedError
from ..engines import ENGINES, chosen_engines
from ..output import FINDING, INTERRUPTED, OK, Outcome, columns, progress

_WORKER = f"{__package__}.worker"  # imported in the child alone, since it needs torch
BUDGET = 240.0
MAX_CRASHES = 4  # on one shape
_SEARCHING = 0.5  # of a share. The rest is for checking and timing each backend, and for the finals


def add_to(commands: Any) -> None:
    parser = add_command(
        commands,
        "tune",
        _tune,
        "time every backend, layout and launch on this GPU, and write the winners",
        "A winner is correct, and no slower than the default at any size that was timed. Serve "
        "with ROCM_MOE_TUNING=FILE. Run it again to go on after Ctrl-C or a spent budget, or to "
        "add another model or GPU to the file. The GPU should be otherwise idle.",
    )
    workload.add_model_arguments(parser)
    parser.add_argument(
        "-o", "--output", required=True, type=Path, metavar="FILE", help="the tuning file"
    )
    parser.add_argument(
        "--budget",
        type=seconds,
        default=BUDGET,
        metavar="SECONDS",
        help=f"after which no new shape or search is begun (default: {BUDGET:g})",
    )
    parser.add_argument(
        "--engine",
        choices=[*ENGINES, "none"],
        help="whose own kernels to time as well (default: the one that is installed)",
    )
    parser.add_argument(
        "--again", action="store_true", help="also time the shapes that the file has already"
    )
    add_process_options(parser)


@dataclass
class _Session:
    child: Child
    deployment: Deployment
    jobs: int
    done: dict[Work, Tuned] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    # By operator, once the engine's kernel has taken a process down: it would on the next shape.
    engine_faults: dict[str, str] = field(default_factory=dict)

    def run(self, todo: list[Work], path: Path, deadline: float) -> None:
        """Tune each problem, and write it to the file before the next is begun."""
        if not self._prepare(todo):
            return
        for index, work in enumerate(todo):
            left = deadline - time.monotonic()
            if left <= 0 and any(tuned.measurement for tuned in self.done.values()):
                return
            share = work.operator.tuning_share / sum(w.operator.tuning_share for w in todo[index:])
            progress(f"[{index + 1}/{len(todo)}] {work} ({work.layer_names}), {left:.0f} s left")
            tuned = self._tune(work, left * share * _SEARCHING)
            if tuned.measurement:
                record(path, tuned.measurement)
                progress(f"  {_verdict(tuned.measurement)}, of {tuned.timed} timings")
            self.done[work] = tuned

    def _prepare(self, todo: list[Work]) -> bool:
        try:
            self.child.call(f"{_WORKER}:prepare", self.deployment, self.jobs, todo)
        except ChildFailedError as error:
            if error.token != ENGINE_ALONE:
                self.findings.append(f"{error}. If aiter is the cause, try --no-aiter")
                return False
            self.engine_faults = dict.fromkeys(OPERATORS, str(error))
        return True

    def _tune(self, work: Work, searching: float) -> Tuned:
        barred: dict[Candidate, str] = {}
        if fault := self.engine_faults.get(work.operator_name):
            barred[ENGINE_ALONE] = fault
        tuned = Tuned(None)
        for _ in range(MAX_CRASHES):
            try:
                tuned = self.child.call(
                    f"{_WORKER}:tune", self.deployment, self.jobs, work, searching, barred
                )
                break
            except ChildFailedError as error:
                progress(f"  {error}")
                if not isinstance(error.token, Candidate) or error.token in barred:
                    tuned.notes.append(str(error))
                    break
                barred[error.token] = str(error)
                if error.token.backend == ENGINE:
                    self.engine_faults[work.operator_name] = str(error)
        tuned.wrong |= barred
        return tuned


def _tune(arguments: argparse.Namespace) -> Outcome:
    start, shard, path = time.monotonic(), workload.read_shard(arguments), arguments.output
    check_output(path, workload.input_files(arguments))
    known = read_tuning(path) if path.exists() else Tuning()
    _check_writable(path)
    machine.require_torch("tune")
    engine = next(iter(chosen_engines(arguments)), None)
    deployment = workload.read_deployment(arguments, shard, engine, follow_tuning=False)
    with Child(arguments.timeout, machine.environment(deployment.aiter_off)) as child:
        session = _Session(child, deployment, arguments.jobs, notes=workload.remarks(shard))
        device = _gpu(child)
        if engine is None:
            session.notes.append("no engine's kernels are timed, so an engine keeps its tuned ones")
        if not device.is_gpu:
            session.notes.append("this is a rehearsal in Triton's interpreter: no GPU will use it")
        host = Host.assumed(device, deployment.aiter_off)
        works = _distinct(
            work
            for work in workload.read_works(arguments, shard, deployment, host)
            if not isinstance(deployment.engine_kernel(work, host), str)
        )
        earlier = {work: work.operator.measurement(work.problem, known, device) for work in works}
        todo = [work for work in works if arguments.again or _needs_work(work, earlier[work])]
        todo.sort(key=lambda work: earlier[work] is not None)
        progress(f"tuning {len(todo)} of {counted(len(works), 'shape')} on {device}")
        status = None
        try:
            if todo:
                session.run(todo, path, start + arguments.budget)
        except KeyboardInterrupt:
            status = INTERRUPTED
    outcome = _outcome(path, device, earlier, session, time.monotonic() - start)
    return Outcome(status or outcome.status, outcome.data, outcome.lines)


def _check_writable(path: Path) -> None:
    """Raise now if the file cannot be written, and not after minutes of work."""
    folder = next(parent for parent in real_path(path).parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"cannot write {path}: {folder} is not a writable folder")


def _gpu(child: Child) -> Device:
    try:
        device = child.call(machine.find_device)
    except ChildFailedError as error:
        raise InputError(f"tune needs a working GPU: {error}") from None
    if not (device.is_gpu or triton_interprets()):
        raise InputError(
            "tune times kernels on a GPU, and torch finds none here; run it where you will serve"
        )
    return device


def _distinct(works: Iterable[Work]) -> list[Work]:
    """Return one problem for each tuning key, those that weigh most in a step first."""
    distinct: dict[str, Work] = {}
    for work in sorted(works, key=lambda w: -w.operator.tuning_priority(w.problem) * len(w.layers)):
        distinct.setdefault(repr(work.operator.tuning_key(work.problem)), work)
    return list(distinct.values())


def _needs_work(work: Work, earlier: Measurement | None) -> bool:
    """Return whether it lacks a complete search, up to this batch size and with these libraries."""
    return (
        earlier is None
        or not earlier.complete
        or earlier.versions != installed_versions()
        or earlier.steps[-1].tokens < work.operator.checks.spans(work.problem)[-1][-1]
    )


def _verdict(measurement: Measurement) -> str:
    gains = [step.default_us / step.us for step in measurement.steps]
    runs = " and ".join(measurement.backends)
    if OPERATORS[measurement.operator].owns_layout:
        runs += f", {measurement.layout}"
    if not any(step.launch or step.us != step.default_us for step in measurement.steps):
        return f"{runs}: the default stands"
    return f"{runs}: {measurement.speedup:.2f}x the default ({min(gains):.2f} to {max(gains):.2f})"


def _outcome(
    path: Path,
    device: Device,
    earlier: dict[Work, Measurement | None],
    session: _Session,
    elapsed: float,
) -> Outcome:
    rows, pending = [], []
    entries: list[dict[str, Any]] = []
    done, notes, findings = session.done, session.notes, session.findings
    for work, before in earlier.items():
        tuned = done.get(work, Tuned(None))
        notes += [f"{work}: {note}" for note in tuned.notes]
        for candidate, reason in tuned.wrong.items():
            # A launch that is only being tried, or the engine's own kernel, is not one we serve.
            ours = candidate.launch is None and candidate.backend != ENGINE
            (findings if ours else notes).append(f"{work}: left out {candidate}: {reason}")
        if measurement := tuned.measurement or before:
            state = "" if tuned.measurement else "from an earlier run"
            state = state if measurement.complete else "searched in part"
            rows.append((work, _verdict(measurement), state))
            entries.append(as_json(measurement) | {"speedup": measurement.speedup})
        else:
            rows.append((work, "not tuned", ""))
            pending.append(str(work))
            if work in done:
                findings.append(f"{work} could not be tuned; see the notes")
    lines = [f"on {device}, in {elapsed:.0f} s:", *columns(rows)]
    if gains := [step["default_us"] / step["us"] for entry in entries for step in entry["steps"]]:
        faster, slower = sum(gain > 1 for gain in gains), sum(gain < 1 for gain in gains)
        lines.append(
            f"over {len(gains)} pairs of a shape and a batch size, against the default: {faster} "
            f"faster, {slower} slower, {statistics.geometric_mean(gains):.2f}x in geometric mean"
        )
    lines += [*(f"note: {note}" for note in notes), *(f"FAULT: {fault}" for fault in findings)]
    if any(work not in done and before is None for work, before in earlier.items()) or any(
        not entry["complete"] for entry in entries
    ):
        lines.append("the same command goes on from here")
    if entries:
        lines.append(f"to serve with it: export ROCM_MOE_TUNING={shell_command(real_path(path))}")
    data = {
        "output": path if entries else None,
        "seconds": elapsed,
        "entries": entries,
        "not_tuned": pending,
        "findings": findings,
        "notes": notes,
    }
    return Outcome(FINDING if findings else OK, data, lines)
