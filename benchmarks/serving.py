"""Real vLLM on one tensor-parallel shard of a model: elapsed time a step, and tokens a second.

    python -m benchmarks.serving SHARD MODE FOLDER    one engine; `measure` starts them all

"portable" holds vLLM to its Triton GEMM, Triton experts and unfused grouped router, which is
what it has on ROCm without aiter. "default" is what it picks for this GPU, less DeepGEMM.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from rocm_moe_plugin.cli.bench import dummy_weights
from tests.harness.checkpoints import Size, model_config, write_config
from tests.harness.engine import GPU_ENGINE, OFFLINE_ON_LOOPBACK, ON

from .spans import profile_kernels, span_us, step_replays

LAYERS, PREFILL, STEPS = 32, 4096, 32
SHARDS = {
    "DeepSeek-V3 TP8": model_config("deepseek", Size(LAYERS, 7168, 16, 1536, 256, 256, 8))
    | {"intermediate_size": 2304, "first_k_dense_replace": 3},
    "MiniMax-M2.5 TP4": model_config("minimax", Size(LAYERS, 3072, 12, 0, 384, 256, 8)),
}
UNFUSED = {"VLLM_USE_FUSED_MOE_GROUPED_TOPK": "0"}
MODES = {  # environment variables, and options for vLLM's `LLM`
    "portable": (UNFUSED, {"linear_backend": "triton", "moe_backend": "triton"}),
    "default": ({}, {}),
    "plugin": (UNFUSED | ON, {}),
}
EXPERT_SETS = 4  # far more than any cache holds
BYTES_PER_ENGINE = 12 << 30


def _share_experts() -> None:
    """Make the layers share a few sets of expert weights, so that many engines fit the GPU."""
    from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod

    create, layers = Fp8MoEMethod.create_weights, []

    def create_weights(method: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
        create(method, layer, *args, **kwargs)
        layers.append(layer)
        for name in ("w13_weight", "w2_weight"):
            getattr(layer, name).data = getattr(layers[(len(layers) - 1) % EXPERT_SETS], name).data

    Fp8MoEMethod.create_weights = create_weights


def _generate(llm: Any, batch: int, prompt: int, tokens: int) -> float:
    """Generate `tokens` for each of `batch` prompts; return the wall-clock seconds."""
    from vllm import SamplingParams

    prompts = [
        {"prompt_token_ids": [2 + (31 * i + j * j) % 509 for j in range(prompt)]}
        for i in range(batch)
    ]
    # Greedy answers from random weights would soon coincide, and share their experts.
    sampling = SamplingParams(temperature=1, max_tokens=tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    llm.generate(prompts, sampling, use_tqdm=False)
    return time.perf_counter() - start


def _timed(llm: Any) -> dict[str, Any]:
    """Return the median elapsed time of a decode step and of a prefill, and tokens a second."""
    result: dict[str, Any] = {}
    for batch in (1, 16):
        seconds = min(_generate(llm, batch, 4, 128) for _ in range(2))
        result[f"tokens_per_s_batch_{batch}"] = round(batch * 128 / seconds, 1)
        # The first token comes from the prefill.
        steps = step_replays(profile_kernels(partial(_generate, llm, batch, 4, STEPS + 1)), STEPS)
        result[f"decode_elapsed_us_batch_{batch}"] = round(median(map(span_us, steps)))
        result[f"decode_kernels_batch_{batch}"] = len(steps[0])
    prefills = [profile_kernels(partial(_generate, llm, 1, PREFILL, 1)) for _ in range(5)]
    result["prefill_elapsed_us"] = round(median(map(span_us, prefills)))
    return result


def _engine(shard: str, mode: str, folder: Path) -> None:
    from vllm import LLM

    _share_experts()
    dummy_weights.register_vllm()
    llm = LLM(
        str(write_config(folder, SHARDS[shard])),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=PREFILL + 16,
        max_num_batched_tokens=PREFILL,
        max_num_seqs=16,
        kv_cache_memory_bytes=1 << 29,
        gpu_memory_utilization=0.05,
        enable_prefix_caching=False,
        compilation_config={"cudagraph_capture_sizes": [1, 16]},
        **MODES[mode][1],
    )
    for request in (1, PREFILL, 1), (1, 4, 2), (16, 4, 2):
        _generate(llm, *request)
    profile_kernels(partial(_generate, llm, 1, 4, 2))  # the profiler is slow to start
    (folder / "ready").touch()
    sys.stdin.read()  # closed when no other engine is using the GPU or the CPUs
    result = _timed(llm)
    if "ROCM_MOE_PLUGIN" in MODES[mode][0]:
        report = json.loads(Path(os.environ["ROCM_MOE_REPORT"]).read_text())
        result["self_check"] = report["self_check"]
        result["backends"] = sorted({f"{e['operator']}: {e['backend']}" for e in report["entries"]})
    (folder / "result.json").write_text(json.dumps(result))


def _start(shard: str, mode: str, folder: Path) -> subprocess.Popen[bytes]:
    folder.mkdir()
    env = os.environ | OFFLINE_ON_LOOPBACK | GPU_ENGINE
    env |= {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "ROCM_MOE_PLUGIN": "0",
        "ROCM_MOE_REPORT": str(folder / "report.json"),
        **MODES[mode][0],
    }
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", __spec__.name, shard, mode, str(folder)]
        return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log)


def measure() -> Iterator[dict[str, Any]]:
    """Yield a result for each shard and mode. Engines start in parallel and are timed in turn."""
    runs = [(shard, mode) for shard in SHARDS for mode in MODES]
    together = max(1, torch.cuda.mem_get_info()[0] // BYTES_PER_ENGINE)
    for start in range(0, len(runs), together):
        with tempfile.TemporaryDirectory() as root:
            folders = {
                run: Path(root, " ".join(run).replace(" ", "_"))
                for run in runs[start : start + together]
            }
            engines = {run: _start(*run, folder) for run, folder in folders.items()}
            try:
                for run, process in engines.items():
                    _wait_until_ready(process, folders[run])
                for run, process in engines.items():
                    process.communicate()
                    yield {"shard": run[0], "mode": run[1]} | _result(folders[run])
            finally:
                for process in engines.values():
                    process.kill()


def _wait_until_ready(process: subprocess.Popen[bytes], folder: Path) -> None:
    while process.poll() is None and not (folder / "ready").exists():
        time.sleep(0.2)


def _result(folder: Path) -> dict[str, Any]:
    if not (folder / "result.json").exists():
        return {"failed": (folder / "log").read_text()[-3000:]}
    return json.loads((folder / "result.json").read_text())


if __name__ == "__main__":
    _engine(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
    os._exit(0)  # the next engine is waiting, and vLLM takes seconds to shut down
