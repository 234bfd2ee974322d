"""The experts of one tensor-parallel shard, from bf16 input, beside vLLM's and aiter's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rocm_moe_plugin import BlockScaleWeight, fused_experts, prepare_weight
from rocm_moe_plugin.planning.self_check import worst_row_error

from .cells import OURS, Calls, Cell, random_fp8
from .timing import copies_past_the_cache

TOP_K = 8
SHARDS = {"DeepSeek-V3 TP8": (256, 7168, 256), "MiniMax-M2.5 TP4": (256, 3072, 384)}
# (experts on the rank, hidden, width, experts in all)
OTHER_SHARDS = {
    "DeepSeek-V3 EP8": (32, 7168, 2048, 256),
    "Kimi-K2 TP8": (384, 7168, 256),
    "Qwen3-30B TP1": (128, 2048, 768),
}
PROBLEMS = [
    *(
        {"shard": s, "tokens": t, "routing": "uniform"}
        for s in SHARDS
        for t in (1, 2, 4, 8, 16, 64, 256)
    ),
    *(
        {"shard": shard, "tokens": tokens, "routing": routing}
        for shard in SHARDS
        for tokens in (1024, 8192)
        for routing in ("uniform", "skewed")
    ),
    *({"shard": s, "tokens": t, "routing": "uniform"} for s in OTHER_SHARDS for t in (1, 32, 2048)),
]


@functools.lru_cache(maxsize=1)
def _weights(experts: int, hidden: int, width: int) -> tuple[tuple[torch.Tensor, ...], ...]:
    return random_fp8(experts, 2 * width, hidden), random_fp8(experts, hidden, width)


def _picks(tokens: int, experts: int, routing: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Skewed, the expert of rank r is picked in proportion to 1 / r."""
    rank = torch.randperm(experts, device="cuda") + 1.0
    odds = 1 / rank if routing == "skewed" else torch.ones_like(rank)
    ids = torch.multinomial(odds.expand(tokens, -1), TOP_K).int()
    return torch.rand(tokens, TOP_K, device="cuda").softmax(1), ids


def cell(shard: str, tokens: int, routing: str) -> Cell:
    torch.manual_seed(0)
    experts, hidden, width, *rest = (SHARDS | OTHER_SHARDS)[shard]
    everyone, expert_map = experts, None
    if rest:
        everyone = rest[0]
        expert_map = torch.arange(everyone, dtype=torch.int32, device="cuda")
        expert_map[experts:] = -1
    x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
    # Each call routes afresh, and so reads other weights than the last.
    expert_bytes = 3 * hidden * width
    calls = max(copies_past_the_cache(tokens * TOP_K * expert_bytes), 32 // tokens)
    picks = [_picks(tokens, everyone, routing) for _ in range(calls)]
    touched = sum((ids.unique() < experts).sum().item() for _, ids in picks) / calls

    def prepared(layout: str | None) -> list[BlockScaleWeight]:
        return [prepare_weight(*pair, layout=layout) for pair in _weights(experts, hidden, width)]

    def routed(run: Callable[..., Any], layout: str | None) -> Calls:
        weights = prepared(layout)
        return [partial(run, x, *weights, *pair) for pair in picks]

    def vllm(x: torch.Tensor, w13: Any, w2: Any, *pair: torch.Tensor) -> torch.Tensor:
        from vllm.model_executor.layers.fused_moe import config, fused_moe

        scales = config.fp8_w8a8_moe_quant_config(w13.scale, w2.scale, block_shape=[128, 128])
        sharing = {"global_num_experts": everyone, "expert_map": expert_map}
        return fused_moe.fused_experts(x, w13.data, w2.data, *pair, quant_config=scales, **sharing)

    ours = partial(fused_experts, expert_map=expert_map)
    runs = {OURS: (ours, None), "vLLM fused_experts": (vllm, "plain")}
    if torch.version.hip:
        runs["aiter"] = (partial(ours, backend="aiter"), "bpreshuffle")
        runs["our Triton, plain"] = (partial(ours, backend="triton"), "plain")

    rows = slice(None, None, tokens // 4 | 1)
    expected = ours(x[rows], *prepared("plain"), *(t[rows] for t in picks[0]), backend="torch")
    contenders = {name: partial(routed, *run) for name, run in runs.items()}
    # The FP8 rounding between the two GEMMs magnifies any difference in the first, to 4% at most.
    tolerance = 0.1 if torch.version.hip else 0.05
    return Cell(
        contenders, lambda y: worst_row_error(y[rows], expected), tolerance, touched * expert_bytes
    )
