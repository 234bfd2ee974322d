"""The start-up self-check in real vLLM, on a DeepSeek-V3 TP8 shard, with Triton's cache warm."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from testing.checkpoints import write_config
from testing.engine import ON, run_engine

from .serving import SHARDS

MAX_TOKENS = 8192


def start_engine() -> dict[str, Any]:
    """Return the number of kernels that the check ran, and its seconds, from the report."""
    # The three dense layers and one MoE layer have every shape of the model.
    config = SHARDS["DeepSeek-V3 TP8"] | {"num_hidden_layers": 4}
    options = {"load_format": "dummy", "enforce_eager": True, "max_num_batched_tokens": MAX_TOKENS}
    with tempfile.TemporaryDirectory() as root:
        model = write_config(Path(root, "model"), config)
        run = run_engine(Path(root, "engine"), model, switches=ON, options=options, steps=1)
        return {"max_tokens": MAX_TOKENS} | run.report()["self_check"]


def measure() -> dict[str, Any]:
    start_engine()  # compiles
    return start_engine()
