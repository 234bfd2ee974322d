"""Parsing the command line, and turning a command's outcome into output and an exit status."""

from __future__ import annotations

import argparse
import io
import json
import logging
import os
import sys
from collections.abc import Sequence
from itertools import takewhile

from .. import __version__
from ..runtime.files import InputError
from ..runtime.libraries import cu_num
from ..settings import Settings, plugin_switch
from . import explain, merge_tuning, serve_line, tables, warm
from .arguments import Parser
from .bench import command as bench
from .bench.redaction import Secrets
from .check import command as check
from .output import BAD_INPUT, INTERRUPTED, Outcome, printable, progress
from .tune import command as tune

COMMANDS = (explain, check, bench, warm, tune, merge_tuning, tables)
_TAKE_A_SERVE_LINE = "explain", "check", "bench", "warm", "tune"


def parser() -> argparse.ArgumentParser:
    top = Parser(
        prog="rocm-moe",
        description="See which kernels would serve an MoE model, check and tune them on this "
        "GPU, and keep aiter's tuning tables sound. No weights are needed.",
        epilog="Exit status: 0 when all is well, 1 on a finding, 2 on bad usage or input.",
    )
    top.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        command.add_to(commands)
    return top


class _Warnings(logging.Handler):
    """Prints each of the package's warnings once."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._printed:
            self._printed.add(message)
            progress(f"rocm-moe: warning: {message}")


def _check_environment() -> None:
    """Raise InputError for a switch that is misspelt, before any work is done."""
    try:
        plugin_switch(os.environ, strict=True)
        Settings.read(os.environ)
    except ValueError as error:
        raise InputError(str(error)) from None
    cu_num()


def _parse(words: list[str]) -> argparse.Namespace:
    """Return the arguments. A server's command after `--` supplies what they leave open."""
    if "--" not in words or words[0] not in _TAKE_A_SERVE_LINE:
        arguments = parser().parse_args(words)
    else:  # argparse cannot take the rest after options that follow MODEL
        split = words.index("--")
        arguments = parser().parse_args(words[:split])
        arguments.line = line = serve_line.split(words[split + 1 :])
        if line.engine and arguments.engine not in (None, line.engine):
            raise InputError(f"--engine is {arguments.engine}, but the command is {line.engine}'s")
        arguments.model, arguments.engine = (
            arguments.model or line.model,
            arguments.engine or line.engine,
        )
        os.environ.update(line.variables)
    if words[0] in _TAKE_A_SERVE_LINE and words[0] != "check" and arguments.model is None:
        raise InputError(f"name a MODEL; see `rocm-moe {words[0]} --help`")
    return arguments


def run(argv: Sequence[str] | None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    as_json = "--json" in takewhile("--".__ne__, words)
    logger, warnings = logging.getLogger("rocm_moe_plugin"), _Warnings()
    logger.addHandler(warnings)
    try:
        arguments = _parse(words)
        as_json = arguments.json
        _check_environment()
        outcome = arguments.command(arguments)
    except (InputError, OSError) as error:
        outcome = _failure(BAD_INPUT, Secrets(words).hide(str(error)))
    except KeyboardInterrupt:
        outcome = _failure(INTERRUPTED, "interrupted")
    finally:
        logger.removeHandler(warnings)
    _show(outcome, as_json)
    return outcome.status


def _failure(status: int, message: str) -> Outcome:
    progress(f"rocm-moe: error: {message}")
    return Outcome(status, {"error": message}, [])


def _show(outcome: Outcome, as_json: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if as_json:
            print(json.dumps(outcome.data, indent=2, default=os.fspath))
        else:
            sys.stdout.writelines(f"{printable(line)}\n" for line in outcome.lines)
        sys.stdout.flush()
    except BrokenPipeError:  # `| head`. Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
