"""The launch settings that `tune` may try for the linear. Needs no torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...formats.spec import BLOCK, BPRESHUFFLE
from ...kernels.launch import MAX_COUNTERS, MAX_SPLITS, Launch
from ...runtime.device import Device
from .launch import bucket, gemv_launch, launch_settings
from .problem import LinearProblem

MAX_STAGES = 8
MAX_GEMV_TOKENS = 8
FP8_STEPS = (128, 256, 512, 1024)
_SIZES = (8, 16, 32, 64, 128, 256)


def rule_launches(problem: LinearProblem, layout: str, m: int, device: Device) -> list[Launch]:
    """Return the rule's launch for 16-bit input, and its launch for FP8 input."""
    sizes, shuffled = (bucket(m), problem.n, problem.k), layout == BPRESHUFFLE
    return [launch_settings(device, *sizes, shuffled=shuffled, quantized=q) for q in (False, True)]


def is_a_tile(launch: Launch) -> bool:
    """Return whether the kernels support this tile.

    For one, a tile must lie within one scale block.
    """
    return (
        launch.block_m in _SIZES
        and launch.block_n in _SIZES
        and 16 <= launch.block_n <= BLOCK
        and (launch.block_m <= 128 or not launch.weight_left)
        and launch.warps in (1, 2, 4, 8, 16)
        and 1 <= launch.stages <= MAX_STAGES
        and 0 <= launch.waves_per_eu <= 8
    )


def is_a_gemv_tile(tile: Launch, terms: int, rows_each: int) -> bool:
    """Return whether a GEMV tile has a row of x for each term, and weight rows for two outputs."""
    return (
        is_a_tile(replace(tile, block_n=BLOCK))
        and tile.block_n in (16, 32, 64, 128, 256, 512, 1024)
        and tile.weight_left
        and terms <= min(tile.block_m, tile.block_n // (2 * rows_each))
    )


def fits(launch: Launch, m: int, n: int, k: int) -> bool:
    """Return whether a launch is valid up to M rows.

    Each split-K tile needs a counter of its own.
    """
    if launch.gemv:
        whole_chunks = launch.splits >= 1 and k % (launch.splits * BLOCK) == 0
        return m <= MAX_GEMV_TOKENS and whole_chunks and is_a_gemv_tile(launch, launch.splits, 1)
    return (
        is_a_tile(launch)
        and launch.block_k in (FP8_STEPS if k % BLOCK == 0 else (BLOCK,))
        and 1 <= launch.splits <= min(MAX_SPLITS, launch.steps(k))
        and (launch.splits == 1 or launch.tiles(m, n) <= MAX_COUNTERS)
    )


def nearby_tiles(tile: Launch, device: Device) -> Iterator[Launch]:
    """Yield the tiles that differ by one notch of one setting, and may fit in the registers."""
    deeper = 2 if tile.stages >= 4 else 1
    nearby = [
        replace(tile, stages=tile.stages + deeper),
        replace(tile, block_n=tile.block_n // 2),
        replace(tile, block_n=tile.block_n * 2),
        replace(tile, block_m=tile.block_m // 2),
        replace(tile, block_m=tile.block_m * 2),
        replace(tile, stages=tile.stages - 1),
        replace(tile, warps=tile.warps * 2),
        replace(tile, warps=tile.warps // 2),
        replace(tile, weight_left=not tile.weight_left),
        replace(tile, block_m=tile.block_m * 2, warps=tile.warps * 2),
        replace(tile, block_k=tile.block_k * 2),
        replace(tile, block_k=tile.block_k // 2),
    ]
    if device.is_amd:
        nearby.append(replace(tile, waves_per_eu=0 if tile.waves_per_eu else 2))
        if tile.block_m <= 16:  # one wave needs no barrier
            nearby += replace(tile, block_n=16, warps=1), replace(tile, stages=3)
    for changed in dict.fromkeys(nearby):
        # The experts' `down` may be half empty already, as it takes its height from `gate_up`.
        wasteful = _is_half_empty(changed) and not _is_half_empty(tile)
        if is_a_tile(changed) and not wasteful and changed.warps * device.wave_size <= 1024:
            sums_per_lane = changed.block_m * changed.block_n / (changed.warps * device.wave_size)
            if 2 <= sums_per_lane <= 64:  # each is held twice: the block's, and the running one
                yield changed


def _is_half_empty(tile: Launch) -> bool:
    """Return whether a tile fills only 8 of a matrix instruction's 16 rows."""
    return tile.block_m == 8 and not (tile.weight_left or tile.block_k > BLOCK)


def nearby_splits(tile: Launch) -> list[Launch]:
    """Return a split-K tile with other numbers of splits, and with the other way to sum them."""
    counts = dict.fromkeys(tile.splits * quarters // 4 for quarters in (8, 2, 6, 3))
    nearby = [replace(tile, splits=count) for count in counts]
    if tile.splits > 1 and not tile.gemv:
        nearby.insert(0, replace(tile, sums_apart=not tile.sums_apart))
    return nearby


def nearby_launches(launch: Launch, m: int, problem: LinearProblem, device: Device) -> list[Launch]:
    """Return the launches that a search for faster settings tries next."""
    n, k, nearby = problem.n, problem.k, nearby_splits(launch)
    if m == 1 and launch.gemv:
        nearby.append(launch_settings(device, 8, n, k, shuffled=device.is_cdna, quantized=False))
    elif m == 1 and (gemv := gemv_launch(device, n, k, quantized=False)):
        nearby.insert(0, gemv)
    if m <= 32:
        nearby.append(replace(launch, quantizes=not launch.quantizes))
    for tile in nearby_tiles(launch, device):
        if tile.block_m < max(2 * m, 32) and (tile.block_k == BLOCK or (m <= 32 and not tile.gemv)):
            nearby.append(replace(tile, splits=min(tile.splits, tile.steps(k))))
    return [near for near in nearby if near != launch and fits(near, m, n, k)]
