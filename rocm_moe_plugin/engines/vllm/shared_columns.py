"""The columns that vLLM's routers add for shared experts that are fused into the routed ones.

The biased router concatenates them. The grouped one returns a buffer that all layers share, whose
last columns were filled at load.
"""

from __future__ import annotations

from typing import Any

import torch
from vllm._aiter_ops import rocm_aiter_ops

from ...topk.dispatch import with_shared_columns
from ...topk.problem import Routing
from . import policy


def refusal(router: Any, routing: Routing, vllm_config: Any) -> str | None:
    """Return why the router's shared columns are not the constant ones that `routing` gives."""
    if not routing.shared_experts:
        return None
    if _uses_ep(vllm_config.parallel_config):
        return policy.SHARED_UNDER_EP
    # Without aiter, routers omit the shared columns or leave them unmasked.
    if not rocm_aiter_ops.is_fused_moe_enabled():
        return "shared experts are fused into the routing, and aiter's MoE is off"
    if router.global_num_experts != routing.experts:
        return "the fused shared experts' ids follow those of redundant experts"
    if type(router).__name__ == "GroupedTopKRouter" and not _buffer_matches(routing):
        return "vLLM's buffer holds other ids or weights for the fused shared experts"
    return None


def _uses_ep(parallel: Any) -> bool:
    ranks = parallel.tensor_parallel_size * parallel.data_parallel_size
    ranks *= parallel.prefill_context_parallel_size
    return bool(parallel.enable_expert_parallel) and ranks > 1


def _buffer_matches(routing: Routing) -> bool:
    from vllm.model_executor.layers.fused_moe.experts import rocm_aiter_moe

    if (buffers := rocm_aiter_moe.aiter_topK_meta_data) is None:
        return False
    weights, ids = buffers
    ours = with_shared_columns(weights[:, :0], ids[:, :0], routing)
    return all(map(torch.equal, ours, (weights[:, routing.top_k :], ids[:, routing.top_k :])))
