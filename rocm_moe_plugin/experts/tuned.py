"""The launch settings that `tune` may try for the experts. Needs no torch."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import zip_longest

from ..device import Device
from ..gemm.problem import BLOCK
from ..gemm.triton_launch import MAX_COUNTERS, MAX_SPLITS, Launch
from ..gemm.tuned import is_a_tile, nearby_splits, nearby_tiles
from .problem import ExpertsProblem
from .triton_gemv_launch import chunk_counts
from .triton_launch import (
    ExpertsLaunch,
    bucket,
    can_quantize_in_loop,
    chunk_tokens,
    gemv_settings,
    launch_settings,
    search_length,
)

MAX_SEARCH = 1024
MAX_GEMV_TOKENS = 64
FOUR_BIT_STEPS = (128, 256, 512)


def longest_launch(p: ExpertsProblem) -> int:
    """Return the most tokens that one launch takes. A longer batch is done in chunks."""
    return min(p.max_tokens, chunk_tokens(p.hidden, p.width, p.top_k))


def rule(p: ExpertsProblem, tokens: int, device: Device) -> ExpertsLaunch:
    """Return the launch that is used when none was measured."""
    sizes = p.experts, p.global_experts or p.experts, p.hidden, p.width, p.top_k
    return launch_settings(device, bucket(tokens), *sizes, p.format)


def fits(launch: ExpertsLaunch, tokens: int, p: ExpertsProblem) -> bool:
    """Whether a launch is valid up to this batch size. Too short a search would drop picks."""
    gate_up, down, search = launch.gate_up, launch.down, launch.search
    picks = min(tokens, chunk_tokens(p.hidden, p.width, p.top_k)) * p.top_k
    if launch.gemv:
        return tokens <= MAX_GEMV_TOKENS and _gemv_fits(gate_up, down, p)
    if not (is_a_tile(gate_up) and is_a_tile(down)):
        return False
    steps = FOUR_BIT_STEPS if p.format.is_four_bit else (BLOCK,)
    programs = launch.tiles(picks, p.experts) * launch.column_blocks(p.width)
    return (
        gate_up.block_m == down.block_m
        and (gate_up.block_n == BLOCK or p.format.is_four_bit)  # it quantises a whole block
        and gate_up.block_k in steps
        and down.block_k in steps
        and (not gate_up.quantizes or can_quantize_in_loop(p.format))
        and (search == 0 or (picks <= search <= MAX_SEARCH and search.bit_count() == 1))
        and launch.run >= 1
        and 0 <= gate_up.splits <= min(MAX_SPLITS, math.ceil(p.hidden / gate_up.block_k))
        and (not gate_up.splits or programs <= MAX_COUNTERS)
    )


def _gemv_fits(gate_up: Launch, down: Launch, p: ExpertsProblem) -> bool:
    """Return whether each tile has a row for each term, and room for two outputs."""
    steps = FOUR_BIT_STEPS if p.format.is_four_bit else (BLOCK,)
    return (
        all(
            is_a_tile(replace(tile, block_n=BLOCK))
            and tile.block_n in (16, 32, 64, 128, 256, 512, 1024)
            and tile.weight_left
            and tile.block_k in steps
            for tile in (gate_up, down)
        )
        and gate_up.splits in chunk_counts(p.hidden, p.format, gate_up.block_m)
        and 4 * gate_up.splits <= gate_up.block_n
        and p.top_k <= min(down.block_m, down.block_n // 2)
    )


def nearby_launches(
    launch: ExpertsLaunch, tokens: int, problem: ExpertsProblem, device: Device
) -> list[ExpertsLaunch]:
    """Return the launches that a search for faster settings tries next."""
    p = problem
    if launch.gemv:
        sizes = bucket(tokens), p.experts, p.global_experts or p.experts, p.hidden, p.width, p.top_k
        nearby = [launch_settings(device, *sizes, p.format), *_nearby_gemvs(launch, p, device)]
    else:
        nearby = [gemv_settings(device, p.hidden, p.width, p.top_k, p.format, p.format)]
        nearby += _nearby_tiled(launch, tokens, p, device)
    return [near for near in nearby if near != launch and fits(near, tokens, p)]


def _nearby_gemvs(launch: ExpertsLaunch, p: ExpertsProblem, device: Device) -> list[ExpertsLaunch]:
    gate_up, down = launch.gate_up, launch.down
    counts = chunk_counts(p.hidden, p.format, gate_up.block_m)[-3:]
    nearby = [replace(launch, gate_up=replace(gate_up, splits=count)) for count in counts]
    for first, second in zip_longest(_nearby_tiles(gate_up, device), _nearby_tiles(down, device)):
        nearby += replace(launch, gate_up=first or gate_up), replace(launch, down=second or down)
    return nearby


def _nearby_tiled(
    launch: ExpertsLaunch, tokens: int, problem: ExpertsProblem, device: Device
) -> list[ExpertsLaunch]:
    gate_up, down = launch.gate_up, launch.down
    splits = nearby_splits(gate_up.splits) if gate_up.splits else [1, 2]
    changes = [replace(gate_up, splits=count) for count in splits]
    changes += _nearby_tiles(gate_up, device)
    if tokens <= 64:
        changes.append(replace(gate_up, quantizes=not gate_up.quantizes))
    firsts = [
        replace(launch, gate_up=tile, down=_as_tall_as(tile, down, gate_up)) for tile in changes
    ]
    seconds = [replace(launch, run=run) for run in (launch.run * 2, launch.run // 2)]
    seconds += (replace(launch, down=tile) for tile in _nearby_tiles(down, device))
    search = search_length(tokens * problem.top_k)
    seconds.append(replace(launch, search=0 if launch.search else search))
    # In turns, so that a search which is cut short has tried both GEMMs.
    return [near for pair in zip_longest(firsts, seconds) for near in pair if near]


def _nearby_tiles(tile: Launch, device: Device) -> list[Launch]:
    steps = [replace(tile, block_k=step) for step in (tile.block_k * 2, tile.block_k // 2)]
    return [*nearby_tiles(tile, device), *steps]


def _as_tall_as(tile: Launch, down: Launch, before: Launch) -> Launch:
    """Return `down` with the height of gate_up's new `tile`, and the warps that it needs."""
    if tile.block_m == before.block_m:
        return down
    return replace(down, block_m=tile.block_m, warps=tile.warps, weight_left=tile.weight_left)
