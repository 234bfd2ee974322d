"""The launch settings that `tune` may try for the experts. Needs no torch."""

from __future__ import annotations

from dataclasses import replace
from itertools import zip_longest

from ..formats.spec import BLOCK, PLAIN, WeightFormat
from ..gemm.linear.tuned import FP8_STEPS, is_a_gemv_tile, is_a_tile, nearby_splits, nearby_tiles
from ..kernels.launch import MAX_COUNTERS, MAX_SPLITS, Launch
from ..runtime.device import Device
from .launch import (
    DEEPEST_STEP,
    ExpertsLaunch,
    bucket,
    can_quantize_in_loop,
    chunk_counts,
    chunk_tokens,
    gemv_settings,
    launch_settings,
    search_length,
    takes_long_steps,
    tile_settings,
)
from .problem import ExpertsProblem

MAX_SEARCH = 1024
MAX_GEMV_TOKENS = 64
STEPS_BY_BITS = {4: (128, 256, 512), 16: (64, 128, 256)}  # of K, where inputs are not quantised


def longest_launch(p: ExpertsProblem) -> int:
    """Return the most tokens that one launch takes. A longer batch is done in chunks."""
    return min(p.max_tokens, chunk_tokens(p.hidden, p.width, p.top_k))


def rule(p: ExpertsProblem, tokens: int, device: Device, layout: str = PLAIN) -> ExpertsLaunch:
    """Return the launch that is used when none was measured."""
    sizes = p.experts, p.global_experts or p.experts, p.hidden, p.width, p.top_k
    return launch_settings(device, bucket(tokens), *sizes, p.format, p.format, layout)


def fits(launch: ExpertsLaunch, tokens: int, p: ExpertsProblem) -> bool:
    """Return whether a launch is valid up to this batch size.

    Too short a search would drop picks.
    """
    gate_up, down, search = launch.gate_up, launch.down, launch.search
    picks = min(tokens, chunk_tokens(p.hidden, p.width, p.top_k)) * p.top_k
    if launch.gemv:
        return tokens <= MAX_GEMV_TOKENS and _gemv_fits(gate_up, down, p)
    if not (is_a_tile(gate_up) and is_a_tile(down)):
        return False
    programs = launch.tiles(picks, p.experts) * launch.column_blocks(p.width)
    return (
        gate_up.block_m == down.block_m
        and (gate_up.block_n == BLOCK or not p.format.quantizes_inputs)  # a whole scale block
        and gate_up.block_k in _steps(gate_up, p.format, p.width, p.hidden)
        and down.block_k in _steps(down, p.format, BLOCK, p.width)
        and (not gate_up.quantizes or can_quantize_in_loop(p.format))
        and (search == 0 or (picks <= search <= MAX_SEARCH and search.bit_count() == 1))
        and launch.run >= 1
        and 0 <= gate_up.splits <= min(MAX_SPLITS, gate_up.steps(p.hidden))
        and (not gate_up.splits or programs <= MAX_COUNTERS)
    )


def _steps(tile: Launch, spec: WeightFormat, n: int, k: int) -> tuple[int, ...]:
    """Return the steps that a tile's K loop takes."""
    if not spec.quantizes_inputs:
        return STEPS_BY_BITS[spec.bits]
    return FP8_STEPS if tile.block_m <= 32 and takes_long_steps(spec, n, k) else (BLOCK,)


def _gemv_fits(gate_up: Launch, down: Launch, p: ExpertsProblem) -> bool:
    steps = STEPS_BY_BITS[16] if p.format.bits == 16 else range(BLOCK, DEEPEST_STEP + 1, BLOCK)
    return (
        gate_up.splits in chunk_counts(p.hidden, p.format, gate_up.block_m)
        and is_a_gemv_tile(gate_up, gate_up.splits, 2)
        and is_a_gemv_tile(down, p.top_k, 1)
        and {gate_up.block_k, down.block_k} <= set(steps)
    )


def nearby_launches(
    launch: ExpertsLaunch, tokens: int, problem: ExpertsProblem, device: Device
) -> list[ExpertsLaunch]:
    """Return the launches that a search for faster settings tries next."""
    p = problem
    if launch.gemv:
        sizes = bucket(tokens), p.experts, p.global_experts or p.experts, p.hidden, p.width, p.top_k
        nearby = [
            tile_settings(device, *sizes, p.format, p.format),
            *_nearby_gemvs(launch, p, device),
        ]
    else:
        nearby = [
            gemv_settings(device, bucket(tokens), p.hidden, p.width, p.top_k, p.format, p.format)
        ]
        nearby += _nearby_tiled(launch, tokens, p, device)
    return [near for near in nearby if near != launch and fits(near, tokens, p)]


def _nearby_gemvs(launch: ExpertsLaunch, p: ExpertsProblem, device: Device) -> list[ExpertsLaunch]:
    gate_up, down = launch.gate_up, launch.down
    counts = chunk_counts(p.hidden, p.format, gate_up.block_m)[-3:]
    nearby = [replace(launch, gate_up=replace(gate_up, splits=count)) for count in counts]
    for first, second in zip_longest(nearby_tiles(gate_up, device), nearby_tiles(down, device)):
        nearby += replace(launch, gate_up=first or gate_up), replace(launch, down=second or down)
    return nearby


def _nearby_tiled(
    launch: ExpertsLaunch, tokens: int, problem: ExpertsProblem, device: Device
) -> list[ExpertsLaunch]:
    gate_up, down = launch.gate_up, launch.down
    changes = (
        nearby_splits(gate_up) if gate_up.splits else [replace(gate_up, splits=n) for n in (1, 2)]
    )
    changes += nearby_tiles(gate_up, device)
    if tokens <= 64:
        changes.append(replace(gate_up, quantizes=not gate_up.quantizes))
    firsts = [
        replace(launch, gate_up=tile, down=_as_tall_as(tile, down, gate_up)) for tile in changes
    ]
    seconds = [replace(launch, run=run) for run in (launch.run * 2, launch.run // 2)]
    seconds += (replace(launch, down=tile) for tile in nearby_tiles(down, device))
    search = search_length(tokens * problem.top_k)
    seconds.append(replace(launch, search=0 if launch.search else search))
    # In turns, so that a search which is cut short has tried both GEMMs.
    return [near for pair in zip_longest(firsts, seconds) for near in pair if near]


def _as_tall_as(tile: Launch, down: Launch, before: Launch) -> Launch:
    """Return `down` with the height of gate_up's new `tile`, and the warps that it needs."""
    if tile.block_m == before.block_m:
        return down
    return replace(down, block_m=tile.block_m, warps=tile.warps, weight_left=tile.weight_left)
