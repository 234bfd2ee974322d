"""One layer of a trained model on its real activations, and on random ones, beside vLLM's kernels.

Trained routers favour some experts, and their best scores can lie far apart. The first changes the
experts' tiles, and the second takes our router's slower path.
"""

from __future__ import annotations

import functools
from functools import partial
from typing import Any

import torch

from rocm_moe_plugin import (
    BlockScaleWeight,
    blockscale_linear,
    fused_experts,
    prepare_weight,
    select_experts,
)
from rocm_moe_plugin.planning.self_check import worst_row_error
from testing.trained.layer import TOP_K, TrainedLayer

from .cells import OURS, Calls, Cell
from .timing import copies_past_the_cache

CALLS = 48  # in a graph, each on other rows, so that a one-token time is a mean over tokens
PROBLEMS = [
    {"operator": operator, "tokens": tokens, "input": kind}
    for operator, sizes, kinds in (
        ("router", (1, 64, 16384), ("real", "random")),
        ("linear", (1, 256), ("real",)),
        ("experts", (1, 16, 256), ("real", "random")),
    )
    for tokens in sizes
    for kind in kinds
]
route = partial(select_experts, bias=None, top_k=TOP_K, scoring="softmax")


@functools.cache
def _layer() -> TrainedLayer:
    return TrainedLayer("cuda")


def _batches(rows: torch.Tensor, tokens: int) -> list[torch.Tensor]:
    """Return `CALLS` runs of consecutive rows, which start evenly through the text and wrap."""
    offsets = torch.arange(tokens, device=rows.device)
    return [rows[(offsets + i * len(rows) // CALLS) % len(rows)] for i in range(CALLS)]


def _copies(name: str, layout: str | None) -> list[BlockScaleWeight]:
    """Return a weight for each call, from enough copies that none stays in the cache."""
    values, scale = _layer().weight(name)
    copies = copies_past_the_cache(values.nbytes)
    weights = [prepare_weight(values.clone(), scale, layout=layout) for _ in range(copies)]
    return [weights[i % copies] for i in range(max(copies, CALLS))]


def _router(logits: list[torch.Tensor]) -> Cell:
    def vllm(rows: torch.Tensor) -> Any:
        from vllm import _custom_ops as ops

        weights = rows.new_empty(len(rows), TOP_K)
        ids, spare = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
        ops.topk_softmax(weights, ids, spare, rows, True)
        return weights, ids

    def by_expert(weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(logits[0]).scatter_add(1, ids.long(), weights)

    expected = by_expert(*route(logits[0], backend="torch"))
    contenders = {
        name: lambda run=run: [partial(run, rows) for rows in logits]
        for name, run in ((OURS, route), ("vLLM", vllm))
    }
    return Cell(contenders, lambda picks: worst_row_error(by_expert(*picks), expected), 1e-3)


def _linear(tokens: int) -> Cell:
    def vllm(x: torch.Tensor, w: BlockScaleWeight) -> torch.Tensor:
        from vllm.model_executor.layers.quantization.utils import fp8_utils

        q, scale = fp8_utils.per_token_group_quant_fp8(x, 128, use_ue8m0=False)
        return fp8_utils.w8a8_triton_block_scaled_mm(q, w.data, scale, w.scale, [128, 128], x.dtype)

    def calls(run: Any, layout: str | None) -> Calls:
        return [partial(run, xs[i % CALLS], w) for i, w in enumerate(_copies("q_proj", layout))]

    xs = _batches(_layer().input("q_proj"), tokens)
    expected = blockscale_linear(xs[0], prepare_weight(*_layer().weight("q_proj")), backend="torch")
    contenders = {
        OURS: partial(calls, blockscale_linear, None),
        "vLLM": partial(calls, vllm, "plain"),
    }
    return Cell(
        contenders, lambda y: worst_row_error(y, expected), 0.06 if torch.version.hip else 0.01
    )


def _experts(xs: list[torch.Tensor], logits: list[torch.Tensor]) -> Cell:
    def vllm(x: torch.Tensor, w13: Any, w2: Any, *picks: torch.Tensor) -> torch.Tensor:
        from vllm.model_executor.layers.fused_moe import config, fused_moe

        scales = config.fp8_w8a8_moe_quant_config(w13.scale, w2.scale, block_shape=[128, 128])
        return fused_moe.fused_experts(x, w13.data, w2.data, *picks, quant_config=scales)

    def calls(run: Any, layout: str | None) -> Calls:
        operands = zip(xs, _copies("w13", layout), _copies("w2", layout), logits, strict=False)
        return [partial(run, x, w13, w2, *route(rows)) for x, w13, w2, rows in operands]

    expected = calls(partial(fused_experts, backend="torch"), "plain")[0]()
    contenders = {OURS: partial(calls, fused_experts, None), "vLLM": partial(calls, vllm, "plain")}
    # The FP8 rounding between the two GEMMs magnifies any difference in the first.
    return Cell(contenders, lambda y: worst_row_error(y, expected), 0.1)


def cell(operator: str, tokens: int, input: str) -> Cell:
    """The router gets every layer's logits. Random ones are too close for its slower path."""
    torch.manual_seed(0)
    if operator == "linear":
        return _linear(tokens)
    x = _layer().input("moe")
    logits = _layer().all_layers_logits if operator == "router" else _layer().logits
    if input == "random":
        x, logits = torch.randn_like(x), torch.rand_like(logits)
    if operator == "router":
        return _router(_batches(logits, tokens))
    return _experts(_batches(x, tokens), _batches(logits, tokens))
