"""Launch settings for the Triton MoE block. Needs no torch.

NVIDIA's rule is fitted to sweeps on an H200. AMD's follows it, and has not been timed.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from ..experts import launch as experts
from ..experts.launch import ExpertsLaunch, bucket
from ..formats.spec import PLAIN, WeightFormat
from ..kernels.launch import Launch
from ..norm_quant.launch import tile_rows
from ..runtime.device import Device
from .problem import MoeProblem

FP8_GEMV_TOKENS = 8  # a GEMV saves the block a launch, and its shared expert stays in the cache
ROUTING_WAVES_PER_CU = 18  # up to this many run at once, and so wait for their routing only once
NORM_TOKENS = 4  # up to this many, the norm before the block may join its gate
NORMED_VALUES_PER_CU = 32768  # past this, normalising in every program costs more than a launch
SHARED_COLUMNS = 16  # room for the shared gate's parts, which keeps each row of logits aligned
MAX_GATE_SPLITS = 8  # the router reads every part


@dataclass(frozen=True)
class MoeLaunch:
    gate: Launch
    experts: ExpertsLaunch
    routes_inside: bool = False  # each program of `gate_up_gemv` routes its own token


@functools.cache
def launch_settings(
    device: Device,
    sizes: tuple[int, int, int, int, int, int],
    w13: WeightFormat,
    w2: WeightFormat,
    layout: str = PLAIN,
) -> MoeLaunch:
    """Return the launch for the `sizes` that the experts' rule takes, the shared expert counted."""
    tokens, _, all_experts, hidden, width, top_k = sizes
    gate = _gate(device, tokens, all_experts, hidden)
    most = FP8_GEMV_TOKENS if experts.can_quantize_in_loop(w13) else experts.GEMV_TOKENS
    if tokens > most or (tokens > 1 and w13.loop == "mxfp8"):
        return MoeLaunch(gate, experts.launch_settings(device, *sizes, w13, w2, layout))

    gemvs = experts.gemv_settings(device, tokens, hidden, width, top_k, w13, w2, layout)
    if not device.is_gpu:
        return MoeLaunch(gate, gemvs, routes_inside=tokens <= 2)
    tile = gemvs.gate_up
    waves = tokens * top_k * 2 * width * tile.splits * tile.warps / tile.block_n
    if waves > ROUTING_WAVES_PER_CU * device.compute_units:
        return MoeLaunch(gate, gemvs)
    if device.is_nvidia and w13.quantizes_inputs:  # one warp routes with no barrier
        gemvs = replace(gemvs, gate_up=replace(tile, block_n=32, warps=1))
    return MoeLaunch(gate, gemvs, routes_inside=True)


def _gate(device: Device, tokens: int, count: int, hidden: int) -> Launch:
    if not device.is_gpu:  # the interpreter's time depends on the number of steps, not their size
        splits = 2 if hidden > 128 and tokens <= 64 else 1
        block_k = max(128, 1 << (hidden // 2).bit_length() - 1)
        return Launch(1 if tokens == 1 else 64, 256, splits, block_k=block_k)
    if tokens <= 4:  # one load of a whole row, and no LDS
        block_k = min(1 << (hidden - 1).bit_length(), 8192)
        return Launch(
            1, 1, warps=max(block_k // (32 * device.wave_size), 1), stages=1, block_k=block_k
        )
    if tokens <= 128:
        tile = Launch(min(max(tokens, 16), 32), 16, block_k=128)
    else:
        tile = Launch(64, 64, block_k=64)
    programs, steps = tile.tiles(tokens, count), math.ceil(hidden / tile.block_k)
    splits = max(1, min(2 * device.compute_units // programs, steps // 2, MAX_GATE_SPLITS))
    return replace(tile, splits=1 << splits.bit_length() - 1, stages=4 if device.is_nvidia else 2)


def norm_tokens(problem: MoeProblem, device: Device) -> int:
    """Return the longest batch for which the norm before the block joins its gate, or 0."""
    room = NORMED_VALUES_PER_CU * device.compute_units if device.is_gpu else math.inf
    each = problem.routing.experts * problem.experts.hidden
    sizes = (tokens for tokens in (1, 2, NORM_TOKENS) if tokens * each <= room)
    return max(sizes, default=0) if problem.norm_offset is not None else 0


def norm_warps(device: Device, hidden: int) -> int:
    """Return the waves of a `norm_gate` program: 256 lanes, or one for each 8 values."""
    return max(min(tile_rows(hidden) * 16, 256) // device.wave_size, 1)


def rule(problem: MoeProblem, tokens: int, device: Device, layout: str = PLAIN) -> MoeLaunch:
    """Return the launch that is used when none was measured."""
    p = problem.all_experts
    sizes = bucket(tokens), p.experts, p.global_experts or p.experts, p.hidden, p.width, p.top_k
    return launch_settings(device, sizes, p.format, p.format, layout)
