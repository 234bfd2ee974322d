"""The whole MoE block of one shard, beside the same block as separate operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from rocm_moe_plugin import (
    blockscale_linear,
    fused_experts,
    fused_moe,
    prepare_weight,
    select_experts,
)
from rocm_moe_plugin.planning.self_check import worst_row_error

from .cells import OURS, Calls, Cell, random_fp8

TOP_K, LAYERS = 8, 16


class Shard(NamedTuple):
    experts: int
    hidden: int
    width: int
    gate_dtype: torch.dtype
    has_shared: bool
    groups: dict[str, int]


SHARDS = {
    "DeepSeek-V3 TP8": Shard(
        256, 7168, 256, torch.bfloat16, True, {"num_groups": 8, "topk_groups": 4}
    ),
    "MiniMax-M2.5 TP4": Shard(256, 3072, 384, torch.float32, False, {}),
}
HELD_OUT = {"Kimi-K2 TP4": Shard(384, 7168, 512, torch.bfloat16, True, {})}
PROBLEMS = [
    {"shard": s, "tokens": t} for s in SHARDS | HELD_OUT for t in (1, 2, 4, 8, 16, 32, 64, 256)
]


@functools.lru_cache(maxsize=1)
def _layers(shard: str) -> list[tuple[Any, ...]]:
    """Return layers with a gate and a shared expert of their own, so that none stays cached."""
    s = (SHARDS | HELD_OUT)[shard]
    shapes = (2 * s.width, s.hidden), (s.hidden, s.width)
    routed = [prepare_weight(*random_fp8(s.experts, *shape)) for shape in shapes]
    bias, layers = torch.zeros(s.experts, device="cuda"), []
    for _ in range(LAYERS):
        gate = (torch.randn(s.experts, s.hidden, device="cuda") * s.hidden**-0.5).to(s.gate_dtype)
        shared = [prepare_weight(*(t[0] for t in random_fp8(1, *shape))) for shape in shapes]
        layers.append((gate, bias, *routed, tuple(shared) if s.has_shared else None))
    return layers


def cell(shard: str, tokens: int) -> Cell:
    torch.manual_seed(0)
    s, layers = (SHARDS | HELD_OUT)[shard], _layers(shard)
    inputs = torch.randn(LAYERS, tokens, s.hidden, device="cuda", dtype=torch.bfloat16)

    def fused(x: torch.Tensor, *layer: Any, backend: str | None = None) -> torch.Tensor:
        return fused_moe(x, *layer[:4], TOP_K, shared=layer[4], backend=backend, **s.groups)

    def apart(x: torch.Tensor, gate: Any, bias: Any, w13: Any, w2: Any, shared: Any) -> Any:
        if gate.dtype == torch.float32:
            logits = x.float() @ gate.T
        else:
            logits = torch.mm(x, gate.T, out_dtype=torch.float32)
        y = fused_experts(x, w13, w2, *select_experts(logits, bias, TOP_K, **s.groups))
        if shared:
            first, second = blockscale_linear(x, shared[0]).chunk(2, 1)
            y += blockscale_linear(torch.nn.functional.silu(first) * second, shared[1])
        return y

    def calls(run: Callable[..., Any]) -> Calls:
        return [partial(run, x, *layer) for x, layer in zip(inputs, layers, strict=True)]

    rows = slice(None, None, tokens // 4 | 1)
    expected = fused(inputs[0, rows], *layers[0], backend="torch")
    contenders = {OURS: partial(calls, fused), "separate operators": partial(calls, apart)}
    # The FP8 rounding between the two GEMMs magnifies any difference in the first.
    return Cell(contenders, lambda y: worst_row_error(y[rows], expected), 0.1)
