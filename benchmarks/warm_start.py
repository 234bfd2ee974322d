"""What the plugin adds to real vLLM's start, on caches that are filled as `rocm-moe warm` does it.

python -m benchmarks.warm_start OPTIONS    one engine, until it is ready; `measure` starts each
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import torch

from testing.checkpoints import write_config
from testing.engine import ON, Run, child, engine_options, environment

from .markdown import ROOT
from .serving import SHARDS

MAX_TOKENS, STARTS = 4096, 3
# The three dense layers and one MoE layer have every shape of the model.
CONFIG = SHARDS["DeepSeek-V3 TP8"] | {"num_hidden_layers": 4}


def _load(options: dict[str, Any]) -> None:
    """Write the seconds that vLLM takes to load its plugins and its model, and to be ready."""
    from vllm import LLM
    from vllm.plugins import load_general_plugins
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    from rocm_moe_plugin.cli.bench import dummy_weights

    dummy_weights.register_vllm()
    start = time.perf_counter()
    load_general_plugins()
    seconds, load = {"load": time.perf_counter() - start}, UniProcExecutor._init_executor

    def timed_load(executor: Any) -> None:
        before = time.perf_counter()
        load(executor)
        seconds["load"] += time.perf_counter() - before

    UniProcExecutor._init_executor = timed_load
    _engine = LLM(**options)  # held, so that its shutdown is not timed
    seconds["ready"] = time.perf_counter() - start
    Path("result.json").write_text(json.dumps(seconds))
    os._exit(0)


def _start(folder: Path, options: dict[str, Any], switches: dict[str, str]) -> Run:
    folder.mkdir()
    cpu = not torch.cuda.is_available()
    env = environment(folder, cpu, switches | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    env["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
    options = engine_options(cpu) | options | {"distributed_executor_backend": "uni"}
    with child(["-m", __spec__.name, json.dumps(options)], folder, env) as process:
        if process.wait():
            raise RuntimeError(f"vLLM failed:\n{Run(folder).log[-3000:]}")
    return Run(folder)


def _written(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def measure(config: dict[str, Any] = CONFIG, max_tokens: int = MAX_TOKENS) -> dict[str, Any]:
    """Return each start's seconds with the plugin off and on, and what the plugin still did.

    The load alone overstates the plugin's share: its checks make the first calls of cuBLAS, Triton
    and vLLM's compiled router, which an engine without it pays for in its first forward pass.
    """
    with tempfile.TemporaryDirectory() as name:
        root, caches = Path(name), Path(name, "caches")
        model = write_config(root / "model", config)
        options = {"model": str(model), "load_format": "dummy"}
        options["max_num_batched_tokens"] = max_tokens
        on = ON | {"ROCM_MOE_CACHE": f"{caches}/races", "TRITON_CACHE_DIR": f"{caches}/triton"}
        on["VLLM_CACHE_ROOT"] = str(root / "compiled")
        off = on | {"ROCM_MOE_PLUGIN": "0", "TRITON_CACHE_DIR": str(root / "triton")}
        sides = {"off": off, "on": on}
        for side, switches in sides.items():
            _start(root / f"cold-{side}", options, switches | {"ROCM_MOE_WARMING": "1"})
        filled, runs = _written(caches), {side: [] for side in sides}
        for turn, side in product(range(STARTS), sides):
            runs[side].append(_start(root / f"{side}{turn}", options, sides[side]))
        report, changed = runs["on"][-1].report(), _written(caches).items() - filled.items()

        def seconds(stage: str) -> dict[str, list[float]]:
            return {side: [round(run.result[stage], 2) for run in runs[side]] for side in sides}

        return {
            "max_tokens": max_tokens,
            **report["self_check"],
            "load_seconds": seconds("load"),
            "ready_seconds": seconds("ready"),
            "timing_seconds": report["race"]["timing_seconds"] if report["race"] else 0,
            "files_written": sorted(path.name for path, _ in changed),
        }


if __name__ == "__main__":
    _load(json.loads(sys.argv[1]))
