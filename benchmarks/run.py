"""Time the public API beside every peer that is installed, on this GPU, and write JSON.

Parts that the output file already has, and that are not measured again, stay in it.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from rocm_moe_plugin.runtime import device
from testing.trained.layer import export
from testing.trained.model import DownloadError

from . import (
    blockscale_linear,
    expert_formats,
    fused_experts,
    fused_moe,
    grouped_gemm,
    norm_quant,
    overheads,
    select_experts,
    serving,
    trained_layer,
    warm_start,
)
from .result_file import Results
from .timing import copy_bandwidth, graph_us

OPERATORS = {
    "select_experts": select_experts,
    "blockscale_linear": blockscale_linear,
    "norm_quant": norm_quant,
    "fused_experts": fused_experts,
    "fused_moe": fused_moe,
    "expert_formats": expert_formats,
    "grouped_gemm": grouped_gemm,
    "trained_layer": trained_layer,
}
PARTS = (*OPERATORS, "overheads", "warm_start", "serving")
BYTES_PER_JOB = 16 << 30  # the largest shards, with their peers' copies of the weights
PACKAGES = ("torch", "triton", "vllm", "sglang", "sglang-kernel", "amd-aiter", "rocm-moe-plugin")


def _compile(operator: str, problem: dict[str, Any]) -> None:
    if problem.get("weights") == grouped_gemm.TRAINING:  # too large to run side by side
        return
    for _ in OPERATORS[operator].cell(**problem).ready({}):
        pass
    torch.cuda.empty_cache()


def _provenance() -> dict[str, Any]:
    versions = {}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    commit = os.environ.get("BENCHMARK_COMMIT")  # for a copy of the tree that has no .git
    with suppress(OSError, subprocess.CalledProcessError):
        commit = commit or subprocess.check_output(
            ["git", "describe", "--always", "--dirty"], text=True
        )
    one = torch.zeros(1, device="cuda")
    return {
        "card": str(device.describe(one.device)),
        "date": date.today().isoformat(),
        "commit": commit and commit.strip(),
        "versions": versions,
        "copy_bytes_per_s": round(copy_bandwidth()),
        "empty_launch_us": round(graph_us([lambda: one.add_(1)] * 40), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmark.json"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 14), help="compilers")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU to time")
    os.environ["VLLM_USE_DEEP_GEMM"] = "0"  # or vLLM's Triton experts round their scales for it

    try:
        results = Results(arguments.output, _provenance())
        if "trained_layer" in arguments.only:
            export()  # once, not in every compiling process
    except ValueError as error:
        parser.error(str(error))
    except DownloadError as error:
        parser.error(f"{error}\nOr leave trained_layer out with --only.")

    work = [
        (name, p) for name in OPERATORS if name in arguments.only for p in OPERATORS[name].PROBLEMS
    ]
    if work:
        print(f"compiling for {len(work)} problems", flush=True)
        spawn = multiprocessing.get_context("spawn")
        jobs = max(1, min(arguments.jobs, torch.cuda.mem_get_info()[0] // BYTES_PER_JOB))
        with ProcessPoolExecutor(jobs, spawn) as pool:
            list(pool.map(_compile, *zip(*work, strict=True)))

    def record(part: str, entry: dict[str, Any]) -> None:
        results.record(part, entry)
        print(part, {key: value for key, value in entry.items() if key != "absent"}, flush=True)

    for name, problem in work:
        record(name, problem | OPERATORS[name].cell(**problem).measure())
    if "overheads" in arguments.only:
        record("overheads", overheads.measure())
    if "warm_start" in arguments.only:
        record("warm_start", warm_start.measure())
    if "serving" in arguments.only:
        torch.cuda.empty_cache()
        for entry in serving.measure():
            record("serving", entry)
