"""What the plugin adds to real vLLM's start, on caches that are filled as `rocm-moe warm` does it.

python -m benchmarks.warm_start OPTIONS    one engine, up to its KV cache; `measure` starts each
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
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
    """Write the seconds that vLLM takes to load its plugins and its model, and exit."""
    from vllm import LLM
    from vllm.plugins import load_general_plugins
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    from rocm_moe_plugin.cli.bench import dummy_weights

    dummy_weights.register_vllm()
    start = time.perf_counter()
    load_general_plugins()
    plugins, load = time.perf_counter() - start, UniProcExecutor._init_executor

    def load_and_exit(executor: Any) -> None:
        start = time.perf_counter()
        load(executor)
        Path("result.json").write_text(json.dumps(plugins + time.perf_counter() - start))
        os._exit(0)

    UniProcExecutor._init_executor = load_and_exit
    LLM(**options)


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
    """Return the load's median seconds with the plugin off and on, and what it still did."""
    with tempfile.TemporaryDirectory() as name:
        root, caches = Path(name), Path(name, "caches")
        model = write_config(root / "model", config)
        options = {"model": str(model), "load_format": "dummy"}
        options["max_num_batched_tokens"] = max_tokens
        on = ON | {"ROCM_MOE_CACHE": f"{caches}/races", "TRITON_CACHE_DIR": f"{caches}/triton"}
        _start(root / "cold", options, on | {"ROCM_MOE_WARMING": "1"})
        filled = _written(caches)
        sides = {"on": on, "off": on | {"ROCM_MOE_PLUGIN": "0"}}
        turns = [
            [_start(root / f"{side}{turn}", options, switches) for side, switches in sides.items()]
            for turn in range(STARTS)
        ]
        warm, off = (
            sorted(runs, key=lambda run: run.result)[STARTS // 2]
            for runs in zip(*turns, strict=True)
        )
        report, changed = warm.report(), _written(caches).items() - filled.items()
        return {
            "max_tokens": max_tokens,
            **report["self_check"],
            "load_seconds": {"off": off.result, "on": warm.result},
            "timing_seconds": report["race"]["timing_seconds"] if report["race"] else 0,
            "files_written": sorted(path.name for path, _ in changed),
        }


if __name__ == "__main__":
    _load(json.loads(sys.argv[1]))
