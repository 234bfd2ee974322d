"""Starting real vLLM in a process of its own, on the GPU if there is one."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch

from .plugins import ENTRY_POINTS

HARNESS = Path(__file__).parent
ON = {"ROCM_MOE_PLUGIN": "1"}
OFFLINE_ON_LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
CPU_ENGINE = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
GPU_ENGINE = {
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}  # these need a compiler


def engine_options(cpu):
    options = {
        "skip_tokenizer_init": True,
        "max_model_len": 64 if cpu else 512,
        "max_num_seqs": 2 if cpu else 16,
        "max_num_batched_tokens": 64 if cpu else 512,
        "kv_cache_memory_bytes": 64 << 20,
        "gpu_memory_utilization": 0.05,
    }
    cpu_only = {"enforce_eager": True, "kernel_config": {"enable_jit_warmup": False}}
    return options | cpu_only if cpu else options


def environment(folder, cpu, switches=None, scenario=None, doubles=()):
    """The plugin is found as installed. Only the harness, and any doubles, join the path."""
    site = folder / "site"
    (site / "harness-0.dist-info").mkdir(parents=True, exist_ok=True)
    (site / "harness-0.dist-info/METADATA").write_text("Name: harness\nVersion: 0\n")
    (site / "harness-0.dist-info/entry_points.txt").write_text(ENTRY_POINTS)
    for source in (HARNESS, *(HARNESS / "doubles" / name for name in doubles)):
        (site / source.name).symlink_to(source)
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("ROCM_MOE_", "AITER_"))}
    env = {
        **inherited,
        **OFFLINE_ON_LOOPBACK,
        **(CPU_ENGINE if cpu else GPU_ENGINE),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "HARNESS": json.dumps({"cpu": cpu} | (scenario or {})),
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "ROCM_MOE_REPORT": str(folder / "report.json"),
        **(switches or {}),
    }
    # Runs side by side share what vLLM learns of a model class, which costs it a second import.
    shared, own = folder.parent / "modelinfos", Path(env["VLLM_CACHE_ROOT"], "modelinfos")
    shared.mkdir(exist_ok=True)
    own.parent.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        own.symlink_to(shared)
    return env


@contextmanager
def child(arguments, folder, env):
    """Python, logging to `folder`. It and its own children end when the block does."""
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=folder,
            env=env,
            stdout=log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@dataclass
class Run:
    folder: Path

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    def report(self, rank=0):
        name = f"report.rank{rank}.json" if rank else "report.json"
        return json.loads((self.folder / name).read_text())

    def entries(self, operator, rank=0):
        """The report's entries by the last part of their layers' names."""
        return {
            layer.rpartition(".")[2]: entry
            for entry in self.report(rank)["entries"]
            for layer in entry["layers"]
            if entry["operator"] == operator
        }


def run_engine(
    folder, model, *, switches=None, scenario=None, doubles=(), options=None, cpu=None, **job
):
    """Decode fixed token sequences and record the log-probabilities: see `engine_main`."""
    cpu = not torch.cuda.is_available() if cpu is None else cpu
    folder.mkdir(parents=True)
    env = environment(folder, cpu, switches, scenario, doubles)
    options = engine_options(cpu) | {"model": str(model)} | (options or {})
    with child(
        ["-m", "testing.engine_main", json.dumps(job | {"options": options})], folder, env
    ) as process:
        if process.wait(timeout=900):
            raise RuntimeError(f"vLLM failed; the end of {folder}/log:\n{Run(folder).log[-6000:]}")
    return Run(folder)


def gap(one, other):
    """The mean absolute difference of two tables of log-probabilities, [step][token]."""
    return fmean(
        abs(a - b) for x, y in zip(one, other, strict=True) for a, b in zip(x, y, strict=True)
    )


def assert_same_within_rounding(ours, theirs, noise):
    """Two greedy answers must be close up to where they part, and may part only at a near-tie."""
    for step, (token, other) in enumerate(zip(ours["tokens"], theirs["tokens"], strict=True)):
        logprobs = theirs["logprobs"][step]
        assert gap([ours["logprobs"][step]], [logprobs]) < noise
        assert logprobs[other] - logprobs[token] < 3 * noise
        if token != other:
            break
