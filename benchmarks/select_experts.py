"""The router beside vLLM's, SGLang's, aiter's and sgl_kernel's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from rocm_moe_plugin import select_experts

from .cells import OURS, Cell

TOP_K, SCALE, CALLS = 8, 2.5, 40
ROUTERS = ((256, 8), (256, 1), (384, 1), (160, 1))
TOKENS = (1, 64, 1024, 16384)
# "spread": the eight best scores differ by more than 4x, which takes our kernel's slower path.
PROBLEMS = [
    {"experts": experts, "groups": groups, "tokens": tokens, "scores": scores}
    for scores, routers in (("typical", ROUTERS), ("spread", ROUTERS[:2]))
    for experts, groups in routers
    for tokens in TOKENS
]


def cell(experts: int, groups: int, tokens: int, scores: str) -> Cell:
    torch.manual_seed(0)
    logits, bias = (
        torch.randn(tokens, experts, device="cuda"),
        torch.randn(experts, device="cuda") / 10,
    )
    if scores == "spread":
        logits, bias = 3 * logits - 12, bias / 1e4
    kept = -(-groups // 2)
    ours = partial(
        select_experts, logits, bias, TOP_K, num_groups=groups, topk_groups=kept, scale=SCALE
    )

    def vllm_grouped_topk() -> Any:
        from vllm import _custom_ops as ops

        return ops.grouped_topk(logits, groups, kept, TOP_K, True, SCALE, bias, 1)

    def vllm_topk_sigmoid() -> Any:
        from vllm import _custom_ops as ops

        weights = logits.new_empty(tokens, TOP_K)
        ids, spare = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
        ops.topk_sigmoid(weights, ids, spare, logits, True, bias, SCALE)
        return weights, ids

    def sglang() -> Any:
        from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

        scaling = {"routed_scaling_factor": SCALE, "apply_routed_scaling_factor_on_output": True}
        return moe_fused_gate(
            logits, bias, TOP_K, num_expert_group=groups, topk_group=kept, **scaling
        )

    def sglang_triton() -> Any:
        """Run SGLang's Triton router, as on ROCm. On NVIDIA it would prefer a CUDA kernel."""
        with patch("sglang.kernels.ops.moe.moe_route_warp.covered", lambda *_: False):
            return sglang()

    calls: dict[str, Callable[[], Any]] = {
        OURS: ours,
        "vLLM grouped_topk": vllm_grouped_topk,
        **({"vLLM topk_sigmoid": vllm_topk_sigmoid} if groups == 1 else {}),
        "SGLang Triton": sglang_triton,
        "SGLang default": sglang,
        "sgl_kernel": partial(ours, backend="sgl_kernel"),
    }
    if torch.version.hip:
        calls |= {
            "aiter": partial(ours, backend="aiter"),
            "our Triton": partial(ours, backend="triton"),
        }

    def by_expert(weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(logits).scatter_add(1, ids.long(), weights)

    expected = by_expert(*ours(backend="torch"))

    def error(result: Any) -> float:
        """Return the worst row's error, ignoring one row in a thousand for near-ties."""
        rows = (by_expert(*result) - expected).norm(dim=1) / expected.norm(dim=1)
        return rows.nan_to_num(torch.inf).sort().values[-1 - tokens // 1000].item()

    return Cell(
        {name: (lambda call=call: [call] * CALLS) for name, call in calls.items()}, error, 1e-3
    )
