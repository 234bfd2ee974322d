"""Leaving vLLM's own linears and blocks in the graphs of those batches that we never serve.

vLLM traces a model once, and compiles it once for each range of batch sizes. Where a range is all
vLLM's, our op is replaced by vLLM's kernel before any pass sees it. Such a prefill runs the very
code that it would without the plugin.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import combinations

from vllm.compilation.passes import inductor_pass
from vllm.config import CompilationMode

from ...planning.report import joined
from ...planning.selection import ENGINE
from ..plans import PLANS
from .layer_facts import is_compiled
from .protocols import VllmConfig

MAX_ENDS = 3  # that are added: each costs a compilation
last_batches: dict[str, int] = {}  # by a traced layer's plan, the longest batch that is ours
_layers: Counter[str] = Counter()  # by plan


def reset() -> None:
    last_batches.clear()
    _layers.clear()


def our_batches(key: str, vllm_config: VllmConfig) -> list[int]:
    """Return the first and the last batch size of each run of them that may be ours, in turn."""
    limit = vllm_config.scheduler_config.max_num_batched_tokens
    captured = min(vllm_config.compilation_config.max_cudagraph_capture_size or 0, limit)
    spans = (
        span
        for eager, longest in ((False, captured), (True, limit))
        for quantized in (False, True)
        for span in PLANS[key].in_mode(eager=eager).spans(longest, quantized)
    )
    ours = sorted((m for m, step in spans if step.backend != ENGINE), key=lambda m: m.start)
    return [end for run in joined(ours) for end in run]


def offer(key: str, vllm_config: VllmConfig) -> bool:
    """Note a traced layer that shares its weight with vLLM. Return whether it gives up a range."""
    last = max(our_batches(key, vllm_config), default=0)
    has_the_longest = last == vllm_config.scheduler_config.max_num_batched_tokens
    if has_the_longest or vllm_config.compilation_config.mode != CompilationMode.VLLM_COMPILE:
        return False
    last_batches[key] = last
    _layers[key] += 1
    return True


def compiles_by_range(vllm_config: VllmConfig) -> bool:
    """Return whether Inductor compiles each range, and so drops the ops that one does not need."""
    compilation = vllm_config.compilation_config
    by_range = compilation.mode == CompilationMode.VLLM_COMPILE
    return by_range and compilation.backend == "inductor" and is_compiled(vllm_config)


def split(vllm_config: VllmConfig) -> None:
    """End ranges where that frees the most layers for the most doublings of the batch."""
    compilation, limit = (
        vllm_config.compilation_config,
        vllm_config.scheduler_config.max_num_batched_tokens,
    )
    known = compilation.compile_ranges_endpoints or [limit]

    def gain(added: Sequence[int]) -> float:
        ends = *added, *known, limit
        return sum(
            count * math.log(limit / min(end for end in ends if end >= last_batches[key]))
            for key, count in _layers.items()
            if last_batches[key]
        )

    wanted = {max(last, 2) for last in last_batches.values() if 0 < last < limit - 1} - {*known}
    if wanted:
        choices = combinations(sorted(wanted), min(len(wanted), MAX_ENDS))
        compilation.compile_ranges_endpoints = sorted({*known, *max(choices, key=gain)})


def is_vllms(ours: Sequence[int]) -> bool:
    """Return whether vLLM is now compiling a range with none of `our_batches`."""
    if (context := inductor_pass._pass_context) is None:
        return False
    start, end = context.compile_range.start, context.compile_range.end
    runs = zip(ours[::2], ours[1::2], strict=True)
    return not any(first <= end and start <= last for first, last in runs)
