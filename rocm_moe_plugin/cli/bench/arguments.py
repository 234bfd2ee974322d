"""The arguments of the commands that start an engine's server, and the launch that they ask for."""

from __future__ import annotations

import argparse
import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ...forecast.policy import Policy
from ...models.builtin import BUILTIN_MODELS
from ...runtime.files import InputError
from ..arguments import seconds, take_serve_line, whole_number
from ..engines import ENGINES
from ..output import progress
from .dialects import DIALECTS
from .launch import Launch, prepare, without_access_options
from .redaction import Secrets


class Launching(NamedTuple):
    engine: Policy
    engine_args: list[str]
    launch: Launch
    secrets: Secrets
    scratch: Path


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    take_serve_line(
        parser,
        "a checkpoint's folder or Hugging Face name; with --dummy also a config.json, or one "
        f"of {', '.join(BUILTIN_MODELS)}",
    )
    add = parser.add_argument
    add("--engine", type=str.lower, choices=DIALECTS, help="needed only if both are installed")
    add("--dummy", action="store_true", help="random weights, so that none is downloaded or read")
    add(
        *("--tp", "--tp-size", "--tensor-parallel-size"),
        type=whole_number(1, 4096),
        metavar="N",
        help="short for `-- --tensor-parallel-size N`",
    )
    add(
        "--timeout",
        type=seconds,
        default=3600.0,
        metavar="SECONDS",
        help="for a server to start, and for each reply (default: 3600)",
    )


@contextmanager
def launching(arguments: argparse.Namespace, command: str) -> Iterator[Launching]:
    """Yield how to start the server. Meanwhile, `kill` acts as Ctrl-C, and errors hide secrets."""
    secrets = Secrets([arguments.model, *arguments.line.flags], os.environ)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        engine = _engine(arguments.engine, command)
        flags, dropped = without_access_options(arguments.line.flags)
        for name in dropped:
            progress(f"ignoring --{name}: {command} serves only itself, on loopback")
        flags = [f"--tensor-parallel-size={arguments.tp}"] * bool(arguments.tp) + flags
        with tempfile.TemporaryDirectory(prefix="rocm-moe-") as scratch:
            launch = prepare(engine, arguments.model, flags, arguments.dummy, Path(scratch))
            yield Launching(engine, flags, launch, secrets, Path(scratch))
    except (InputError, OSError) as error:
        raise InputError(secrets.hide(str(error))) from None
    finally:
        signal.signal(signal.SIGTERM, previous)


def _engine(name: str | None, command: str) -> Policy:
    """Return the engine to start. What would keep the plugin out of it is refused at once."""
    wanted = [ENGINES[name]] if name else [ENGINES[package] for package in DIALECTS]
    installed = [engine for engine in wanted if engine.folder]
    if not installed:
        names = " or ".join(engine.name for engine in wanted)
        raise InputError(
            f"{command} starts {names}, which is not installed here; use the serving image"
        )
    if len(installed) > 1:
        raise InputError(
            f"both engines are installed: add --engine {' or --engine '.join(DIALECTS)}"
        )
    (engine,) = installed
    allowed = engine.allowed_plugins(os.environ)
    if allowed is not None and "rocm_moe_plugin" not in allowed:
        raise InputError(f"{engine.plugin_filter} is set, and does not list rocm_moe_plugin")
    return engine
