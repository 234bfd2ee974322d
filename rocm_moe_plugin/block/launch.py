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
from ..runtime.device import Device
from .problem import MoeProblem

DECODE_TOKENS = 16  # up to this many, the block takes four launches
MAX_GATE_SPLITS = 8  # the router reads every part


@dataclass(frozen=True)
class MoeLaunch:
    gate: Launch
    experts: ExpertsLaunch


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
    if tokens <= DECODE_TOKENS:
        tiles = experts.gemv_settings(device, tokens, hidden, width, top_k, w13, w2, layout)
    else:
        tiles = experts.launch_settings(device, *sizes, w13, w2, layout)
    return MoeLaunch(_gate(device, tokens, all_experts, hidden), tiles)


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


def rule(problem: MoeProblem, tokens: int, device: Device, layout: str = PLAIN) -> MoeLaunch:
    """Return the launch that is used when none was measured."""
    p = problem.all_experts
    sizes = bucket(tokens), p.experts, p.global_experts or p.experts, p.hidden, p.width, p.top_k
    return launch_settings(device, sizes, p.format, p.format, layout)
