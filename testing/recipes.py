"""Serve commands as AMD users write them, after the engines' and AMD's public recipes.

Each has a GPU, a built-in model or a small config of the checkpoint's family and format, and the
command. The tests shrink the model, and keep the flags.
"""

import shlex
from dataclasses import replace
from typing import NamedTuple

from . import expert_formats as formats
from .checkpoints import FP8, TINY, model_config
from .machines import MI250X, MI300X, MI355X, R9700

_MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'"""
_EAGLE = "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1"
_VLLM, _RADEON = "VLLM_ROCM_USE_AITER=1 vllm serve", "ROCM_MOE_PLUGIN=1 vllm serve"
_SGLANG = "SGLANG_USE_AITER=1 python3 -m sglang.launch_server --model-path"
_FAMILIES = {
    "deepseek": ("deepseek", {"num_nextn_predict_layers": 1}),
    "kimi": ("deepseek", {"n_group": 1, "topk_group": 1}),
    "minimax": ("minimax", {}),
    "qwen": ("qwen", {}),
    "gpt-oss": ("gpt-oss", {}),
}


class Recipe(NamedTuple):
    gpu: object
    family: str
    quantization: dict
    command: str

    @property
    def words(self):
        return shlex.split(self.command)

    @property
    def variables(self):
        first = next(index for index, word in enumerate(self.words) if "=" not in word)
        return dict(word.split("=") for word in self.words[:first])

    @property
    def flags(self):
        """What follows the model's name."""
        model = next(index for index, word in enumerate(self.words) if "/" in word)
        return self.words[model + 1 :]

    def config(self, ranks):
        """Return a small model that this many ranks can share."""
        base, changes = _FAMILIES[self.family]
        size = replace(TINY, heads=2 * ranks, width=128 * ranks)
        return model_config(base, size, self.quantization) | changes


VLLM = {
    "DeepSeek-R1, MI300X": Recipe(MI300X, "deepseek", FP8,
        f"{_VLLM} deepseek-ai/DeepSeek-R1-0528 --tensor-parallel-size 8 --trust-remote-code "
        "--no-enable-prefix-caching --port 8000"),
    "DeepSeek-R1 with MTP and fused shared experts": Recipe(MI355X, "deepseek", FP8,
        f"VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=1 {_VLLM} deepseek-ai/DeepSeek-R1 -tp 8 "
        f"{_MTP}"),
    "DeepSeek-V3, DP and EP": Recipe(MI300X, "deepseek", FP8,
        f"{_VLLM} deepseek-ai/DeepSeek-V3 --data-parallel-size 8 --enable-expert-parallel"),
    "DeepSeek-V3 over mori": Recipe(MI300X, "deepseek", FP8,
        f"{_VLLM} deepseek-ai/DeepSeek-V3 -dp 8 -ep --all2all-backend mori_high_throughput"),
    "DeepSeek-R1 in MXFP4": Recipe(MI355X, "deepseek", formats.QUARK_MXFP4,
        f"{_VLLM} amd/DeepSeek-R1-0528-MXFP4 --tensor-parallel-size=4 --quantization quark"),
    "Kimi-K2, eager": Recipe(MI300X, "kimi", FP8,
        f"{_VLLM} moonshotai/Kimi-K2-Instruct -tp 8 --enforce-eager --tool-call-parser kimi_k2"),
    "Kimi-K2.5 in INT4": Recipe(MI300X, "kimi", formats.INT4,
        f"{_VLLM} moonshotai/Kimi-K2.5 --tensor_parallel_size 8 --gpu-memory-utilization 0.95"),
    "Kimi-K2.5 on FlyDSL": Recipe(MI355X, "kimi", formats.INT4,
        f"{_VLLM} moonshotai/Kimi-K2.5 -tp 4 --moe-backend flydsl"),
    "Kimi-K2.5 in MXFP4": Recipe(MI355X, "kimi", formats.QUARK_MXFP4,
        f"{_VLLM} amd/Kimi-K2.5-MXFP4 -tp 4 --moe-backend aiter"),
    "MiniMax-M2.5, EP": Recipe(MI355X, "minimax", FP8,
        f"{_VLLM} MiniMaxAI/MiniMax-M2.5 -tp 4 --enable-expert-parallel --moe-backend aiter"),
    "MiniMax-M2.5, DP": Recipe(MI300X, "minimax", FP8,
        f"{_VLLM} MiniMaxAI/MiniMax-M2.5 -tp 2 -dp 2 -cc.pass_config.fuse_allreduce_rms=false"),
    "MiniMax-M2.5 on Triton": Recipe(MI300X, "minimax", FP8,
        f"{_VLLM} MiniMaxAI/MiniMax-M2.5 -tp 2 --moe-backend triton --linear-backend triton"),
    "MiniMax-M2.5 with LoRA": Recipe(MI250X, "minimax", FP8,
        f"{_RADEON} MiniMaxAI/MiniMax-M2.5 -tp 2 --enable-lora --max-loras 2"),
    "gpt-oss, MI355X": Recipe(MI355X, "gpt-oss", formats.GPT_OSS_MXFP4,
        f"{_VLLM} openai/gpt-oss-120b --no-enable-prefix-caching "
        """--compilation-config '{"cudagraph_mode": "FULL_AND_PIECEWISE"}'"""),
    "gpt-oss, MI300X": Recipe(MI300X, "gpt-oss", formats.GPT_OSS_MXFP4,
        f"{_VLLM} openai/gpt-oss-120b -tp 2 --api-key not-a-real-key"),
    "Qwen3 in bf16": Recipe(MI300X, "qwen", formats.UNQUANTIZED,
        f"{_VLLM} Qwen/Qwen3-235B-A22B -tp 4 --distributed-executor-backend mp"),
    "Qwen3, quantised at load": Recipe(MI300X, "qwen", formats.UNQUANTIZED,
        f"{_VLLM} Qwen/Qwen3-30B-A3B --quantization fp8 --load-format runai_streamer"),
    "Qwen3 in AWQ, Radeon": Recipe(R9700, "qwen", formats.AWQ,
        f"VLLM_ROCM_USE_AITER_MOE=0 {_VLLM} QuixiAI/Qwen3-30B-A3B-AWQ --dtype half -O0 "
        "--attention-backend TRITON_ATTN"),
    "Qwen3 in GPTQ, Radeon": Recipe(R9700, "qwen", formats.GPTQ,
        f"{_RADEON} Qwen/Qwen3-30B-A3B-GPTQ-Int4 -tp 2 --attention-backend TRITON_ATTN"),
    "MiniMax-M2.5 for RL": Recipe(MI300X, "minimax", FP8,
        f"{_VLLM} MiniMaxAI/MiniMax-M2.5 -tp 2 --enable-return-routed-experts "
        "--load-format sharded_state"),
}  # fmt: skip

SGLANG = {
    "DeepSeek-R1, MI300X": Recipe(MI300X, "deepseek", FP8,
        f"{_SGLANG} deepseek-ai/DeepSeek-R1-0528 --tp 8 --trust-remote-code "
        "--mem-fraction-static 0.8 --disable-radix-cache"),
    "DeepSeek-R1 with MTP": Recipe(MI355X, "deepseek", FP8,
        f"{_SGLANG} deepseek-ai/DeepSeek-R1-0528 --tp-size 8 {_EAGLE}"),
    "DeepSeek-R1 in MXFP4": Recipe(MI355X, "deepseek", formats.QUARK_MXFP4,
        f"{_SGLANG} amd/DeepSeek-R1-0528-MXFP4 --tp 4 --enable-aiter-allreduce-fusion"),
    "Kimi-K2.5 in INT4": Recipe(MI300X, "kimi", formats.INT4,
        f"{_SGLANG} moonshotai/Kimi-K2.5 --tp 8 --disable-shared-experts-fusion"),
    "MiniMax-M2.5 on Triton": Recipe(MI300X, "minimax", FP8,
        f"{_SGLANG} MiniMaxAI/MiniMax-M2.5 --tp 4 --moe-runner-backend triton"),
    "MiniMax-M2.5, deterministic": Recipe(MI300X, "minimax", FP8,
        f"{_SGLANG} MiniMaxAI/MiniMax-M2.5 --tp 4 --enable-deterministic-inference"),
    "Qwen3 in bf16": Recipe(MI355X, "qwen", formats.UNQUANTIZED,
        f"{_SGLANG} Qwen/Qwen3-235B-A22B --tp 8 --port 30000"),
}  # fmt: skip
