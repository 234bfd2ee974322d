"""Digests of all that decides how the kernels behave on a GPU. Needs no torch."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ...aiter_tables.installed import installed_tables
from ...planning.selection import Host
from ...runtime.device import Device
from ...runtime.libraries import installed_versions

# Variables that name tables of launch settings. The tables' content counts, wherever they lie.
_TABLES = re.compile("AITER_CONFIG|VLLM_TUNED_CONFIG_FOLDER|SGLANG_MOE_CONFIG_DIR|ROCM_MOE_TUNING$")
# Variables that change a baseline but not its name. The last three change a fused block's.
_SWITCHES = re.compile(
    "AITER_(?!LOG|.*DIR)|VLLM_ROCM_(?!USE_AITER$)|SGLANG_(ROCM|MOE)_"
    "|ROCM_MOE_(ROUTER|LINEAR|EXPERTS)$"
)


def software(gpu: Device) -> str:
    """Return a digest of the libraries and of our kernels."""
    return digest(gpu.arch, gpu.rocm, installed_versions(), _source())


def setup(host: Host) -> str:
    """Return a digest of the software, and of the tables and switches that set its speed."""
    folder = installed_tables().folder
    facts: list[object] = [*_contents(folder.rglob("*.csv") if folder else ())]
    for name, value in sorted(os.environ.items()):
        if _TABLES.match(name) and value:
            named = [Path(os.path.expanduser(path)) for path in value.split(os.pathsep) if path]
            inside = (file for path in named for file in path.rglob("*.json"))
            facts += name, *_contents([*named, *inside])
        elif _SWITCHES.match(name) and value not in ("", "auto"):
            facts += name, value
    return digest(software(host.device), bool(host.aiter_off), facts)


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


@functools.cache
def _source() -> str:
    """Return a digest of the whole package, since any change may move a kernel's speed."""
    return digest(*_contents(Path(__file__).parents[2].rglob("*.py")))


def _contents(paths: Iterable[Path]) -> Iterator[str]:
    for path in sorted(filter(os.path.isfile, paths)):
        with suppress(OSError):
            yield hashlib.sha256(path.read_bytes()).hexdigest()
