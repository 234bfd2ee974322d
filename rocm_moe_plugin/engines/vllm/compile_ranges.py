"""Leaving vLLM's own linears in the graphs of those batches that we never serve.

vLLM traces a model once, and compiles it once for each range of batch sizes. Where a range is all
vLLM's, our op is replaced by vLLM's kernel before any pass sees it. Such a prefill runs the very
code that it would without the plugin.
"""

from __future__ import annotations

import math
from collections import Counter

from vllm.compilation.passes import inductor_pass
from vllm.config import CompilationMode

from ...planning.selection import ENGINE, Plan
from ..plans import PLANS
from .protocols import VllmConfig

last_batches: dict[str, int] = {}  # by a traced linear's plan, the longest batch that is ours
_layers: Counter[str] = Counter()  # by plan


def reset() -> None:
    last_batches.clear()
    _layers.clear()


def offer(key: str, vllm_config: VllmConfig) -> bool:
    """Note a traced linear that shares its weight with vLLM. Return whether it gives up a range."""
    compilation, limit = (
        vllm_config.compilation_config,
        vllm_config.scheduler_config.max_num_batched_tokens,
    )
    captured = min(compilation.max_cudagraph_capture_size or 0, limit)
    modes = (PLANS[key].in_mode(eager=False), captured), (PLANS[key].in_mode(eager=True), limit)
    last = max(_last_batch(*mode) for mode in modes)
    if last == limit or compilation.mode != CompilationMode.VLLM_COMPILE:
        return False
    last_batches[key] = last
    _layers[key] += 1
    return True


def _last_batch(plan: Plan, limit: int) -> int:
    spans = (*plan.spans(limit), *plan.spans(limit, quantized=True))
    return max((sizes[-1] for sizes, step in spans if step.backend != ENGINE), default=0)


def split(vllm_config: VllmConfig) -> None:
    """End a range where that frees the most layers for the most doublings of the batch.

    Only one end is added, since each costs a compilation.
    """
    compilation, limit = (
        vllm_config.compilation_config,
        vllm_config.scheduler_config.max_num_batched_tokens,
    )

    def gain(end: int) -> float:
        freed = sum(count for key, count in _layers.items() if 0 < last_batches[key] <= end)
        return freed * math.log(limit / end)

    if ends := [max(last, 2) for last in last_batches.values() if 0 < last < limit - 1]:
        known = compilation.compile_ranges_endpoints or [limit]
        compilation.compile_ranges_endpoints = sorted({*known, max(sorted(ends), key=gain)})


def is_vllms(key: str) -> bool:
    """Return whether vLLM is now compiling a range in which a plan has no batch of ours."""
    context = inductor_pass._pass_context
    return context is not None and context.compile_range.start > last_batches[key]
