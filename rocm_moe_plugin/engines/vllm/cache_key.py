"""Putting the plugin into the key of vLLM's compile cache.

vLLM loads a cached graph without checking its guards, and hashes only the variables that it
knows. Registering ours also forwards them to Ray workers.
"""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path
from typing import Any

from vllm import envs

from ... import __version__
from ...aiter_tables.installed import GEMM_FAMILIES, installed_tables
from ...settings import SWITCHES
from ..patches import Patch, set_item
from ..planner import Planner
from . import compile_ranges

# By layer, what its traced code does. Which of our backends serves is not here, nor in any graph.
traced: dict[str, str] = {}


def patches(planner: Planner) -> list[Patch]:
    traced.clear()
    getters: dict[str, Any] = {name: functools.partial(os.environ.get, name) for name in SWITCHES}
    # Forwarded, but no graph depends on them: of a tuning file, it is the content that counts.
    for name in "CACHE", "REPORT", "STRICT", "TUNING", "WARMING":
        getters[f"ROCM_MOE_{name}"] = lambda: None
    getters["ROCM_MOE_FINGERPRINT"] = functools.partial(fingerprint, planner.tuning.digest)
    return [set_item(envs, "environment_variables", *item) for item in getters.items()]


def fingerprint(tuning: str) -> str:
    """Return a hash of all that a compiled graph depends on: our code, plans and tables."""
    layers = sorted(traced.items()), sorted(compile_ranges.ours.items())
    digest = hashlib.sha256(repr((__version__, tuning, layers)).encode())
    tables = [path for layout in GEMM_FAMILIES for path in installed_tables().files(layout)]
    for path in (*sorted(Path(__file__).parent.glob("*.py")), *tables):
        if os.access(path, os.R_OK) and path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()
