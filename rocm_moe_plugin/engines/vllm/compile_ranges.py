"""Leaving vLLM's own linears and blocks in the graphs of those batches that are vLLM's.

vLLM traces a model once, and compiles it once for each range of batch sizes. In a range that is not
ours, our op is replaced by vLLM's kernel before any pass sees it. Such a batch runs the very code
that it would without the plugin.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm.compilation.passes import inductor_pass
from vllm.config import CompilationConfig, CompilationMode
from vllm.config.utils import Range

from ...planning.report import Entry, Report, batch_sizes, batches_of, joined
from ...planning.selection import ENGINE, Plan
from ..patches import Patch, wrap
from ..plans import PLANS, in_capture_phase
from . import compat
from .layer_facts import is_compiled
from .protocols import VllmConfig
from .range_ends import CompileRange, Graphs, Layers, best_ends

# By plan, the first and the last batch size of each run of ranges that has our op, in turn.
ours: dict[str, list[int]] = {}
_offered: dict[tuple[str, bool], list[str]] = defaultdict(list)  # names, by plan and `is_block`
_added_ranges: dict[tuple[int, int], Range] = {}  # by first and last size, where `Range` won't do


class _AddedRange(Range):
    """A range whose eager calls may have other sizes than its captured ones."""

    def __init__(self, sizes: range, eager: range) -> None:
        super().__init__(sizes[0], sizes[-1])
        self.eager = eager

    def __contains__(self, size: int) -> bool:
        return self.start <= size <= self.end if in_capture_phase() else size in self.eager

    def is_single_size(self) -> bool:
        return False  # or vLLM would fix its shapes and autotune it, which takes minutes


def patch() -> Patch:
    """Forget the last model, and return the patch that hands vLLM the ranges as we split them."""

    def get_compile_ranges(stock: Any, config: Any) -> list[Any]:
        ranges = [_added_ranges.get((each.start, each.end), each) for each in stock(config)]
        # A compiled encoder replaces the last range, and still needs one for its short calls.
        # Nothing catches an error here, so assume one if a release has renamed the option.
        is_replaced = _added_ranges and getattr(config, "compile_mm_encoder", True)
        return [*ranges[-1:], *ranges] if is_replaced else ranges

    for state in ours, _offered, _added_ranges:
        state.clear()
    return wrap(CompilationConfig, "get_compile_ranges", get_compile_ranges)


def compiles_by_range(vllm_config: VllmConfig) -> bool:
    """Return whether Inductor compiles each range, and so drops the ops that one does not need."""
    compilation = vllm_config.compilation_config
    by_range = compilation.mode == CompilationMode.VLLM_COMPILE
    return by_range and compilation.backend == "inductor" and is_compiled(vllm_config)


def offer(key: str, name: str, vllm_config: VllmConfig, *, is_block: bool = False) -> bool:
    """Note a traced layer that shares its weight with vLLM. Return whether it may lose a range."""
    backends = PLANS[key].backends
    if ENGINE not in backends or len(backends) == 1 or not compiles_by_range(vllm_config):
        return False
    ours[key] = [1, vllm_config.scheduler_config.max_num_batched_tokens]
    _offered[key, is_block].append(name)
    return True


def split(vllm_config: VllmConfig, report: Report) -> None:
    """Add ends, give each range of each layer to one side, and report the wins that this costs."""
    if not _offered:
        return
    graphs = _graphs(vllm_config)
    offered = [Layers(PLANS[key], len(names), kind) for (key, kind), names in _offered.items()]
    added = best_ends(graphs, offered)
    compilation = vllm_config.compilation_config
    compilation.compile_ranges_endpoints = sorted({*graphs.ends, *added})
    ranges = list(graphs.ranges(added))
    fixed = compilation.compile_sizes or ()  # whose graphs the user wants autotuned
    for sizes, _, eager in ranges:
        eager = sizes if graphs.captures_prefills else eager
        is_plain = eager == sizes if len(sizes) > 1 else sizes[0] in fixed and len(eager) <= 1
        if not is_plain and (sizes[0] - 1 in added or sizes[-1] in added):
            _added_ranges[sizes[0], sizes[-1]] = _AddedRange(sizes, eager)
    for ((key, _), names), layers in zip(_offered.items(), offered, strict=True):
        kept = [each for each in ranges if layers.gain(each)]
        ours[key] = [end for run in joined(each.sizes for each in kept) for end in run]
        lost = [each for each in ranges if each not in kept]
        PLANS[key] = plan = _without(layers.plan, lost)
        wins = [run for each in lost for run in layers.runs(each) if run[2]]
        for name in names & report.layers.keys() if wins else ():
            report.layers[name] = _amended(report.layers[name], plan, wins, graphs.ends[-1])


def up_to(runs: Sequence[int], longest: int) -> list[int]:
    """Return the part of some runs of `ours` that is no longer than a batch size."""
    pairs = zip(runs[::2], runs[1::2], strict=True)
    return [end for first, last in pairs if first <= longest for end in (first, min(last, longest))]


def is_vllms(runs: Sequence[int]) -> bool:
    """Return whether vLLM is now compiling a range that is outside these runs of `ours`."""
    if (context := inductor_pass._pass_context) is None:
        return False
    start, end = context.compile_range.start, context.compile_range.end
    pairs = zip(runs[::2], runs[1::2], strict=True)
    return not any(first <= end and start <= last for first, last in pairs)


def _graphs(vllm_config: VllmConfig) -> Graphs:
    compilation = vllm_config.compilation_config
    limit = vllm_config.scheduler_config.max_num_batched_tokens
    ends = tuple(sorted({limit, *(compilation.compile_ranges_endpoints or ())}))
    mode = compilation.cudagraph_mode
    captured = min(compilation.max_cudagraph_capture_size or 0, limit) if mode else 0
    # If attention is inside the graphs, its backend may yet make vLLM drop those for prefills.
    keeps_mode = compilation.splitting_ops_contain_attention()
    is_as_long = compat.longest_captured_prefill(compilation) >= captured
    return Graphs(ends, captured, bool(mode.mixed_mode()) and keeps_mode and is_as_long)


def _without(plan: Plan, lost: Sequence[CompileRange]) -> Plan:
    captured, eager = plan.in_mode(eager=False), plan.in_mode(eager=True)
    for each in lost:
        captured, eager = captured.giving_up(each.captured), eager.giving_up(each.eager)
    return captured.with_eager(eager)


def _amended(
    entry: Entry, plan: Plan, wins: Sequence[tuple[range, bool, bool]], limit: int
) -> Entry:
    notes = list(entry.notes)
    for eager, calls in (False, ""), (True, "in eager calls, "):
        runs = sorted((run for run, kind, _ in wins if kind == eager), key=lambda run: run.start)
        if runs:
            why = "a compile range is all ours or all vLLM's"
            notes.append(f"{calls}vLLM also keeps M={batch_sizes(runs)}: {why}")
    forms = list(dict.fromkeys(each.input for each in entry.batches))
    batches = (batches_of(plan.in_mode(eager=eager), forms, limit) for eager in (False, True))
    return replace(entry, notes=tuple(notes), batches=next(batches), eager_batches=next(batches))
