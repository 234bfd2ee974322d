"""`rocm-moe warm`: starting a server until a later one has nothing of ours to compile or time."""

from __future__ import annotations

import argparse
import functools
import os
import re
import sys
from pathlib import Path
from typing import Any

from ..planning.report import PROGRESS
from ..runtime.files import MIB, InputError, check_writable, read_json
from ..settings import Settings
from .arguments import add_command
from .bench.arguments import Launching, add_server_arguments, launching
from .bench.server import ServerError, log_tail, serving
from .output import FINDING, OK, Outcome, columns, printable, progress

MAX_STARTS = 3  # one is enough, unless something else is using the GPU
LOG_LINES = 25
_PROGRESS = re.compile(PROGRESS.replace("%d", r"(\d+)"))
_BAR = "{desc}: {percentage:3.0f}%|{bar:20}| {n}/{total} races, {elapsed}{postfix}"


def add_to(commands: Any) -> None:
    parser = add_command(
        commands,
        "warm",
        _warm,
        "fill the caches, so that a server starts without compiling or timing our kernels",
        "Starts the engine's server on this GPU, lets the plugin compile, check and race with no "
        "time limit, and stops it. Give it the flags and variables that you serve with.",
    )
    add_server_arguments(parser)


def _warm(arguments: argparse.Namespace) -> Outcome:
    settings = Settings.read(os.environ)
    if not settings.autotune:
        progress("ROCM_MOE_AUTOTUNE=0, so the kernels are compiled and checked, but not raced")
    races = Path(os.path.expanduser(settings.cache))
    triton = Path(os.environ.get("TRITON_CACHE_DIR") or Path.home() / ".triton/cache")
    caches = {"ROCM_MOE_CACHE": races, "TRITON_CACHE_DIR": triton}
    with launching(arguments, "warm") as launch:
        for name, folder in caches.items():
            check_writable(folder, name)
        for start in range(1, MAX_STARTS + 1):
            folder = launch.scratch / str(start)
            try:
                reports = _start(launch, folder, arguments.timeout)
            except ServerError as error:
                for line in log_tail(folder / "log", LOG_LINES):
                    progress(f"  {line}")
                raise InputError(str(error)) from None
            if not (left := _left(reports)):
                break
            progress(f"not finished: {left}")
    entries = reports[0]["entries"]
    served = sum(entry["backend"] != "engine" for entry in entries)
    outcome = f"not warm: {left}" if left else "warm"
    lines = [
        f"{outcome}; the plugin serves {served} of {len(entries)} shapes. Give a server these:",
        *columns([(f"{name}={folder}",) for name, folder in caches.items()]),
    ]
    data = {"warm": not left, "left": left, "starts": start, "caches": caches, "entries": entries}
    return Outcome(FINDING if left else OK, data, lines)


def _start(launch: Launching, folder: Path, timeout: float) -> list[dict[str, Any]]:
    """Start the server and stop it again. Return each rank's report."""
    from tqdm import tqdm

    folder.mkdir()
    environ = launch.launch.environment(plugin=True, report=folder / "report.json")
    environ["ROCM_MOE_WARMING"] = "1"
    pace = 0.5 if sys.stderr.isatty() else 30.0  # seconds. A build's log keeps every redraw
    with (
        serving(launch.launch.arguments, environ, folder / "log", launch.secrets) as server,
        tqdm(desc="loading", total=1, bar_format=_BAR, mininterval=pace, miniters=0) as bar,
    ):
        server.wait_until_ready(timeout, functools.partial(_show, bar, folder / "log"))
        _show(bar, folder / "log")
        bar.desc, bar.n = "ready", bar.total or 1
        bar.set_postfix_str("")
    if not (paths := sorted(folder.glob("report*.json"))):
        raise ServerError("the plugin wrote no report, so it did not run; try `rocm-moe check`")
    return [read_json(path, 256 * MIB) for path in paths]


def _show(bar: Any, log: Path) -> None:
    """Bring the bar up to the last count of races in a log, and show the log's last line."""
    lines = log_tail(log, 200)
    if counts := _PROGRESS.findall("\n".join(lines)):
        bar.n, bar.total = map(int, counts[-1])
        bar.desc = "racing" if bar.n < bar.total else "capturing graphs"
    bar.set_postfix_str(printable("".join(lines[-1:])[-40:]), refresh=False)
    bar.update(0)


def _left(reports: list[dict[str, Any]]) -> str | None:
    """Return why some rank would time more at its next start, or None."""
    reasons = (report["race"] and report["race"]["unfinished"] for report in reports)
    return next(filter(None, reasons), None)
