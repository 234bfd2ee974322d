"""Arguments that several commands share."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from ..runtime.files import InputError
from .output import Outcome
from .serve_line import ServeLine

Command = Callable[[argparse.Namespace], Outcome]


class Parser(argparse.ArgumentParser):
    """Raises a usage error as one line, with no usage text round it."""

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized"):
            message += " (an engine's flags go after `--`)"
        raise InputError(f"{message}; see `{self.prog} --help`")


def add_command(
    commands: Any, name: str, command: Command, summary: str, details: str
) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name, help=summary, description=f"{summary[0].upper()}{summary[1:]}. {details}"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(command=command)
    return parser


def take_serve_line(parser: argparse.ArgumentParser, model_help: str) -> None:
    """Add MODEL, which a server's command after `--` may name instead."""
    parser.usage = "%(prog)s MODEL [options] [-- ENGINE ARGS]"
    parser.add_argument("model", nargs="?", metavar="MODEL", help=model_help)
    parser.set_defaults(line=ServeLine([], {}))


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least} to {most}")
        return int(text)

    return parse


def seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def add_process_options(parser: argparse.ArgumentParser) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    parser.add_argument(
        "--jobs",
        type=whole_number(1, 256),
        default=min(cores, 14),
        metavar="N",
        help="processes that compile, each with a GPU context of its own (default: %(default)s)",
    )
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=900.0,
        metavar="SECONDS",
        help="after which one call, compiling included, counts as hung (default: 900)",
    )
