"""`rocm-moe bench`: its arguments, the order of its servers, and the files that it leaves."""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

from ...forecast.policy import Policy
from ...runtime.device import Device
from ...runtime.files import MIB, InputError, read_json, shell_command
from ...runtime.libraries import installed_versions
from ..arguments import add_command, whole_number
from ..output import FINDING, OK, Outcome, progress
from . import dummy_weights, summary
from .arguments import add_server_arguments, launching
from .client import Answer, Client, Workload
from .comparison import Comparison, Side
from .dialects import DIALECTS
from .launch import Launch, relevant_variables
from .redaction import Secrets
from .server import ServerError, log_tail, serving
from .summary import Setup

FORMAT_VERSION = 1
LOG_LINES = 25
MESSAGE_LENGTH = 500  # of a server's error


def add_to(commands: Any) -> None:
    parser = add_command(
        commands,
        "bench",
        run,
        "find out whether the plugin helps, in the real engine",
        "Starts the engine's server with the plugin off and then on, and compares speed, noise "
        "and log-probabilities. What follows `--` goes to both servers.",
    )
    add_server_arguments(parser)
    add = parser.add_argument
    add(
        "--concurrency",
        type=_concurrencies,
        default=(1, 16, 64),
        metavar="N,N",
        help="requests that are sent at once (default: 1,16,64)",
    )
    for flag, least, most, default, meaning in (
        ("--input-len", 1, 1 << 20, 512, "tokens in a prompt"),
        ("--output-len", 2, 1 << 16, 128, "tokens in an answer"),
        ("--rounds", 3, 1000, 5, "timed rounds at each concurrency, after each start"),
        ("--starts", 1, 100, 1, "starts of each server; with 2 the noise covers restarts too"),
    ):
        number = whole_number(least, most)
        add(flag, type=number, default=default, metavar="N", help=f"{meaning} (default: {default})")
    add(
        "-o",
        "--output",
        metavar="DIR",
        help="a new folder for the result, plot and logs (default: rocm-moe-bench-DATE-TIME)",
    )


def _concurrencies(text: str) -> tuple[int, ...]:
    return tuple(sorted({*map(whole_number(1, 512), text.replace(",", " ").split() or [text])}))


def run(arguments: argparse.Namespace) -> Outcome:
    with launching(arguments, "bench") as (engine, engine_args, launch, secrets, _):
        setup = _setup(arguments, engine, engine_args, launch, secrets)
        folder = _folder(arguments.output)
        sides = {side: Side(starts=arguments.starts) for side in ("off", "on")}
        order = _order(arguments.starts)
        for number, side in enumerate(order, 1):
            log = folder / f"{number}-{side}.log"
            progress(f"[{number}/{len(order)}] plugin {side}: starting {engine.name}, log in {log}")
            environ = launch.environment(plugin=side == "on", report=folder / "report.json")
            try:
                with serving(launch.arguments, environ, log, secrets) as server:
                    ready = server.wait_until_ready(arguments.timeout)
                    setup.start_seconds[side].append(round(ready, 1))
                    if side == "on":
                        entries = _read_report(folder / "report.json", setup, engine)
                    progress(f"  ready after {ready:.0f} s")
                    dialect = DIALECTS[engine.package]
                    client = Client(server, dialect, setup.workload, arguments.timeout)
                    sides[side].answers += _answers(client, is_baseline=side == "off")
                    _measure(client, sides[side])
            except ServerError as error:
                return _failure(setup, side, secrets.hide(str(error))[:MESSAGE_LENGTH], log)
        if arguments.dummy and not Path(launch.environ[dummy_weights.FILLED]).exists():
            setup.notes.append(
                f"{engine.name} kept its own dummy weights, with which all tokens pick the same "
                "experts and agreement shows nothing"
            )
        return _result(setup, Comparison.of(sides["off"], sides["on"], entries), folder)


def _setup(
    arguments: argparse.Namespace,
    engine: Policy,
    engine_args: list[str],
    launch: Launch,
    secrets: Secrets,
) -> Setup:
    load = Workload(
        concurrencies=arguments.concurrency,
        input_tokens=arguments.input_len,
        output_tokens=arguments.output_len,
        rounds=arguments.rounds,
        vocabulary=launch.vocabulary,
        has_tokenizer=launch.has_tokenizer,
    )
    model = secrets.hide(arguments.model)
    command = [
        *("rocm-moe", "bench", model, f"--engine={engine.package}"),
        *(["--dummy"] if arguments.dummy else []),
        f"--concurrency={','.join(map(str, load.concurrencies))}",
        *(f"--input-len={load.input_tokens}", f"--output-len={load.output_tokens}"),
        *(f"--rounds={load.rounds}", f"--starts={arguments.starts}"),
        *(["--", *map(secrets.hide, engine_args)] if engine_args else []),
    ]
    return Setup(
        model=model + (" with dummy weights" if arguments.dummy else ""),
        engine=engine.name,
        command=shell_command(*command),
        workload=load,
        versions=installed_versions(),
        variables=relevant_variables(secrets),
        notes=[],
        start_seconds={"off": [], "on": []},
    )


def _folder(name: str | None) -> Path:
    folder = Path(os.path.expanduser(name or f"rocm-moe-bench-{datetime.now():%Y%m%d-%H%M%S}"))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in the way; give -o a new or an empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    return folder.absolute()


def _order(starts: int) -> list[str]:
    """Return off, on, on, off and so on, in which a steady drift favours neither side."""
    return [("off", "on", "on", "off")[index % 4] for index in range(2 * starts)]


def _read_report(path: Path, setup: Setup, engine: Policy) -> list[dict[str, Any]]:
    """Return the entries of the plugin's start-up report, and note its device in `setup`."""
    if not path.exists():
        raise ServerError("the plugin wrote no report, so it did not run; try `rocm-moe check`")
    report = read_json(path, 256 * MIB)
    if report["device"]:
        device = Device(**report["device"])
        setup.device = str(device)
        note = f"both servers ran without aiter; if you serve with it, set {engine.aiter_flag}=1"
        if device.is_cdna and not engine.flag(os.environ, engine.aiter_flag):
            setup.notes = [note]
    return report["entries"]


def _answers(client: Client, is_baseline: bool) -> list[Answer]:
    """Return a server's answers at each concurrency that is timed."""
    progress("  recording answers")
    answers = [answer for n in client.workload.concurrencies for answer in client.answers(n)]
    if is_baseline and any(answer.has_nan for answer in answers):
        raise ServerError("the engine returns NaN by itself, so there is nothing to compare with")
    return answers


def _measure(client: Client, side: Side) -> None:
    """Add one server's rounds to `side`. Concurrencies take turns, so a slow spell hits all."""
    load = client.workload
    progress("  warming up")
    for concurrency in load.concurrencies:
        client.round(concurrency, "warm-up")
    for number in range(1, load.rounds + 1):
        times = []
        for concurrency in load.concurrencies:
            side.rounds[concurrency].append(measured := client.round(concurrency, number))
            times.append(f"{measured.tpot_ms:.2f} at {concurrency}")
        progress(f"  round {number} of {load.rounds}, ms per token: {', '.join(times)}")


def _failure(setup: Setup, side: str, error: str, log: Path) -> Outcome:
    """Report a server's failure: the plugin's if it was on, and otherwise the command line's."""
    message, tail = f"with the plugin {side}, {error}", log_tail(log, LOG_LINES)
    (log.parent / "summary.md").write_text(summary.bug_report(setup, message, tail), "utf-8")
    for line in (f"The end of {log}:", *(f"  {line}" for line in tail)):
        progress(line)
    if side == "off":
        raise InputError(message)
    lines = [f"For a bug report: {log.parent / 'summary.md'}", f"Verdict: {message}."]
    return Outcome(FINDING, {"error": message, "log": str(log)}, lines)


def _result(setup: Setup, comparison: Comparison, folder: Path) -> Outcome:
    finding, verdict = comparison.verdict()
    lines = summary.text(setup, comparison)
    data = {"format_version": FORMAT_VERSION} | comparison.as_json() | asdict(setup)
    (folder / "result.json").write_text(json.dumps(data, indent=2) + "\n")
    (folder / "summary.md").write_text(summary.bug_report(setup, verdict, lines[:-2]), "utf-8")
    plotted = summary.plot(setup, comparison, folder / "plot.png")
    plot = "plot.png" if plotted else "no plot (matplotlib is not installed)"
    progress(f"In {folder}: summary.md to paste into a bug report, result.json, logs and {plot}")
    progress("")
    return Outcome(FINDING if finding in ("disagree", "slower") else OK, data, lines)
