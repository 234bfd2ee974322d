"""Real vLLM on one tensor-parallel shard of a model: elapsed time a step, and tokens a second.

    python -m benchmarks.serving SHARD MODE FOLDER    one engine; `measure` starts them all

"portable" holds vLLM to its Triton GEMM, Triton experts and unfused grouped router, which is
what it has on ROCm without aiter. "default" is what it picks for this GPU, less DeepGEMM.
"guest" is the plugin as in a release that it does not know.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import torch

from rocm_moe_plugin.cli.bench import dummy_weights
from rocm_moe_plugin.engines.planner import Planner
from rocm_moe_plugin.measure.race.entrant import Entrant
from rocm_moe_plugin.measure.verdict import spread
from testing.checkpoints import FP8, Size, model_config, write_config
from testing.engine import GPU_ENGINE, OFFLINE_ON_LOOPBACK, ON
from testing.expert_formats import AWQ, INT4

from .overheads import served_host_times
from .spans import profile_kernels, span_us, step_replays
from .timing import extra_bytes

LAYERS, STEPS = 32, 32
BATCHES = (1, 4, 16)
PROMPTS = (256, 768, 2048, 4096)
HOST_RUN, HOST_TOKENS = ("DeepSeek-V3 TP8", "plugin"), 768  # whose calls' host time is measured
TURNS = [f"turn {number}" for number in range(11)]  # stages, between "raced" and "prefilled"
KIMI, QWEN_AWQ = "Kimi-K2.5 TP8, INT4", "Qwen3-30B, AWQ"
# As in Qwen's own checkpoints, the gates stay in 16 bits.
QWEN_FP8 = FP8 | {"modules_to_not_convert": [f"model.layers.{n}.mlp.gate" for n in range(LAYERS)]}
SHARDS = {
    "DeepSeek-V3 TP8": model_config("deepseek", Size(LAYERS, 7168, 16, 1536, 256, 256, 8))
    | {"intermediate_size": 2304, "first_k_dense_replace": 3},
    "MiniMax-M2.5 TP4": model_config("minimax", Size(LAYERS, 3072, 12, 0, 384, 256, 8)),
    # No rule or threshold was set on this one.
    "Qwen3-235B TP4": model_config("qwen", Size(LAYERS, 4096, 16, 0, 384, 128, 8), QWEN_FP8),
    # Fewer layers, as vLLM repacks INT4 experts and so they cannot be shared.
    QWEN_AWQ: model_config("qwen", Size(24, 2048, 32, 0, 768, 128, 8), AWQ),
    KIMI: model_config("deepseek", Size(12, 7168, 8, 1536, 256, 384, 8), INT4)
    | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},  # one layer in 61 is dense
}
UNFUSED = {"VLLM_USE_FUSED_MOE_GROUPED_TOPK": "0"}
TRITON_EXPERTS = {"moe_backend": "triton"}
FP8_MODES = {  # environment variables, and options for vLLM's `LLM`
    "portable": (UNFUSED, TRITON_EXPERTS | {"linear_backend": "triton"}),
    "default": ({}, {}),
    "plugin": (UNFUSED | ON, {}),
}
INT4_MODES = {  # vLLM's default for INT4 is Marlin, which ROCm lacks
    "portable": (UNFUSED, TRITON_EXPERTS),
    "plugin": (UNFUSED | ON, TRITON_EXPERTS),
}
AS_ON_ROCM = {"quantization": "moe_wna16", "attention_backend": "TRITON_ATTN"}  # for AWQ
MODES = {
    "DeepSeek-V3 TP8": FP8_MODES
    | {"guest": (UNFUSED | ON | {"ROCM_MOE_ENGINE_VERSION": "0.99"}, {})},
    KIMI: INT4_MODES,
    QWEN_AWQ: {mode: (env, options | AS_ON_ROCM) for mode, (env, options) in INT4_MODES.items()},
}
RUNS = {(shard, mode): how for shard in SHARDS for mode, how in MODES.get(shard, FP8_MODES).items()}
EXPERT_SETS = 4  # far more than any cache holds
BYTES_PER_SHARD = 32 << 30  # for all its engines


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


def _time_prefill(llm: Any, folder: Path) -> dict[str, Any]:
    """Return the first token's wall-clock time and its noise, by the prompt's length.

    They drift with the host's speed, so engines take turns.
    """
    seconds: dict[int, list[float]] = {prompt: [] for prompt in PROMPTS}
    for turn in TURNS:
        _pause(folder, turn)
        _generate(llm, 1, PROMPTS[0], 1)  # wakes the GPU and the host's caches
        for prompt, samples in seconds.items():
            samples.append(_generate(llm, 1, prompt, 1))
    return {
        "first_token_us": {prompt: round(median(s) * 1e6) for prompt, s in seconds.items()},
        "first_token_spread": {prompt: round(spread(s), 3) for prompt, s in seconds.items()},
    }


def _time_decode(llm: Any) -> dict[str, Any]:
    """Return the median elapsed time of a decode step, and tokens a second."""
    result: dict[str, Any] = {}
    for batch in BATCHES:
        seconds = min(_generate(llm, batch, 4, 128) for _ in range(2))
        result[f"tokens_per_s_batch_{batch}"] = round(batch * 128 / seconds, 1)
        # The first token comes from the prefill.
        steps = step_replays(profile_kernels(partial(_generate, llm, batch, 4, STEPS + 1)), STEPS)
        result[f"decode_elapsed_us_batch_{batch}"] = round(median(map(span_us, steps)))
        result[f"decode_kernels_batch_{batch}"] = len(steps[0])
    return result


def _pause(folder: Path, stage: str) -> None:
    """Tell `measure` how far this engine is, and wait until it may go on."""
    (folder / stage).touch()
    sys.stdin.readline()


def _compile_contenders(planner: Planner, entrants: list[Entrant]) -> None:
    """Run the race's self-checks early, so that the engines compile side by side."""
    for race in (entrant.race for entrant in entrants):
        for span in race.pending(None):
            planner._check_contender(race, "triton", span)


def _race_alone(folder: Path, memory: dict[str, int], entrants: list[Entrant]) -> None:
    """Pause round the plugin's race, which gives no verdict on a busy GPU, and weigh it."""
    from vllm.v1.worker.gpu_worker import Worker

    from rocm_moe_plugin.engines.vllm import worker as hooks

    race, size_cache = hooks.race, Worker.determine_available_memory

    def weighed_race(planner: Planner, *args: Any) -> None:
        entrants.extend(planner._entrants.values())
        _compile_contenders(planner, entrants)
        _pause(folder, "loaded")
        before = torch.cuda.memory_allocated()
        memory["peak_bytes"] = extra_bytes(partial(race, planner, *args))
        memory["kept_bytes"] = torch.cuda.memory_allocated() - before

    def after_the_races(worker: Any) -> int:
        _pause(folder, "raced")
        return size_cache(worker)

    hooks.race, Worker.determine_available_memory = weighed_race, after_the_races


def _engine(shard: str, mode: str, folder: Path) -> None:
    from vllm import LLM
    from vllm.model_executor.layers.fused_moe import fused_moe
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    # vLLM would spend a minute compiling for sampling options that no request here has.
    GPUModelRunner._dummy_sampler_run = lambda *_, **__: None
    fused_moe.should_moe_wna16_use_cuda = lambda *_, **__: False  # as on ROCm
    _share_experts()
    dummy_weights.register_vllm()
    _race_alone(folder, memory := {}, entrants := [])
    llm = LLM(
        str(write_config(folder, SHARDS[shard])),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=PROMPTS[-1] + 16,
        max_num_batched_tokens=PROMPTS[-1],
        max_num_seqs=16,
        kv_cache_memory_bytes=1 << 29,
        gpu_memory_utilization=0.05,
        enable_prefix_caching=False,
        kernel_config={"enable_jit_warmup": False},
        compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
        **RUNS[shard, mode][1],
    )
    for request in *((1, prompt, 1) for prompt in PROMPTS), *((batch, 4, 2) for batch in BATCHES):
        _generate(llm, *request)
    profile_kernels(partial(_generate, llm, 1, 4, 2))  # the profiler is slow to start
    result = _time_prefill(llm, folder)
    _pause(folder, "prefilled")
    result |= _time_decode(llm)
    if mode in ("plugin", "guest"):
        report = json.loads(Path(os.environ["ROCM_MOE_REPORT"]).read_text())
        result["self_check"] = report["self_check"]
        result["race"] = {k: v for k, v in (report["race"] or {}).items() if k != "cache"} | memory
        if (shard, mode) == HOST_RUN:  # last, since binding a block's norm resets its ranges
            result["host_us"] = served_host_times(entrants, HOST_TOKENS)
        result["kernels"] = [
            {key: entry[key] for key in ("operator", "shape", "backend", "notes")}
            for entry in report["entries"]
        ]
    (folder / "result.json").write_text(json.dumps(result))


class Engine:
    """An engine's process, which pauses at each stage."""

    def __init__(self, shard: str, mode: str, root: Path) -> None:
        self.run = {"shard": shard, "mode": mode}
        self.folder = folder = Path(tempfile.mkdtemp(dir=root))
        env = os.environ | OFFLINE_ON_LOOPBACK | GPU_ENGINE
        env |= {
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_CACHE_ROOT": str(folder / "cache"),
            "ROCM_MOE_PLUGIN": "0",
            "ROCM_MOE_CACHE": str(folder / "races"),
            "ROCM_MOE_REPORT": str(folder / "report.json"),
            **RUNS[shard, mode][0],
        }
        command = [sys.executable, "-m", __spec__.name, shard, mode, str(folder)]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                command, bufsize=0, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log
            )

    def wait_for(self, *stages: str) -> str | None:
        """Return the stage at which the engine has paused, or None if it has died."""
        while self.process.poll() is None:
            for stage in stages:
                if (self.folder / stage).exists():
                    return stage
            time.sleep(0.02)
        return None

    def resume(self) -> None:
        with suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")

    def result(self) -> dict[str, Any]:
        self.process.communicate()
        if not (self.folder / "result.json").exists():
            return self.run | {"failed": (self.folder / "log").read_text()[-3000:]}
        return self.run | json.loads((self.folder / "result.json").read_text())


def _measure_together(engines: list[Engine]) -> Iterator[dict[str, Any]]:
    """Load and compile in parallel. Race, and be timed, one at a time on an idle GPU."""
    for engine in [each for each in engines if each.wait_for("loaded", "raced") == "loaded"]:
        engine.resume()
        engine.wait_for("raced")
    for engine in engines:
        engine.resume()
    for engine in engines:
        engine.wait_for(TURNS[0])
    for stage in (*TURNS[1:], "prefilled"):
        for engine in engines:
            engine.resume()
            engine.wait_for(stage)
    yield from map(Engine.result, engines)


def measure() -> Iterator[dict[str, Any]]:
    """Yield a result for each shard and mode. A shard's modes always run side by side."""
    metadata.distribution("rocm-moe-plugin")  # raises: vLLM would not find it in the checkout
    together = max(1, torch.cuda.mem_get_info()[0] // BYTES_PER_SHARD)
    for start in range(0, len(SHARDS), together):
        shards = list(SHARDS)[start : start + together]
        with tempfile.TemporaryDirectory() as root:
            engines = [Engine(shard, mode, Path(root)) for shard, mode in RUNS if shard in shards]
            try:
                yield from _measure_together(engines)
            finally:
                for engine in engines:
                    engine.process.kill()


if __name__ == "__main__":
    _engine(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
    os._exit(0)  # the next engine is waiting, and vLLM takes seconds to shut down
