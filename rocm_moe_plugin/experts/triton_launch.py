"""Launch settings for the Triton experts: a small rule on the device and sizes. Needs no torch.

NVIDIA's rule is fitted to sweeps on an H200. AMD's is reasoned from wave size, CU count and the
compiled kernels' registers and LDS (docs/amd.md), and has not been timed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ..device import Device
from ..gemm.problem import BLOCK
from ..gemm.triton_launch import MAX_COUNTERS, MAX_SPLITS, Launch

CHUNK_ELEMENTS = 1 << 29  # of the largest intermediate, which is 1 GiB of bf16
LARGEST_BUCKET = 8192


@dataclass(frozen=True)
class ExpertsLaunch:
    """The two GEMMs share `block_m`. `gate_up.splits` is along K for each half; 0 is for none."""

    gate_up: Launch
    down: Launch
    search: int = 0  # up to this many picks, each program finds its own tile, with no sort
    run: int = 1  # column tiles that a program of `down` makes, if that divides their number

    def tiles(self, picks: int, experts: int) -> int:
        return picks if self.search else picks // self.down.block_m + experts


def bucket(tokens: int) -> int:
    """Settings change only from one bucket to the next, so a few launches compile them all."""
    return min(1 << (tokens - 1).bit_length(), LARGEST_BUCKET)


def chunk_tokens(hidden: int, width: int, top_k: int) -> int:
    """How many tokens are done at a time, which bounds the workspace."""
    return max(1, CHUNK_ELEMENTS // (top_k * max(hidden, width)))


def launch_settings(
    device: Device, tokens: int, experts: int, all_experts: int, hidden: int, width: int, top_k: int
) -> ExpertsLaunch:
    """`tokens` is a bucket. This rank has `experts` of the `all_experts` that tokens pick from."""
    picks = tokens * top_k
    rows = picks / all_experts  # to an expert, on average
    search = max(16, 1 << (picks - 1).bit_length()) if picks <= 256 and rows <= 4 else 0
    busy = math.ceil(experts * (1 - (1 - 1 / all_experts) ** picks))
    columns = width // BLOCK
    if device.is_nvidia:
        gate_up, down = _nvidia(device, rows, bool(search), busy * columns)
    elif device.is_amd:  # Radeons lack the registers to quantise
        down = _amd(device, rows)
        gate_up = replace(down, quantizes=bool(search) and device.is_cdna)
    else:  # the interpreter's time goes by steps, not by their size
        down = Launch(16 if search else 64, BLOCK)
        gate_up = replace(down, quantizes=bool(search))

    # Only NVIDIA's compiler joins a run's loops. It pays on tall tiles of few steps, if many.
    spare = busy * math.ceil(rows / down.block_m) * (hidden // BLOCK) // (8 * device.compute_units)
    run = max(1, min(down.block_m // 8, 32 // columns, spare)) if device.is_nvidia else 1
    launch = ExpertsLaunch(replace(gate_up, splits=0), down, search, 1 << run.bit_length() - 1)
    if gate_up.block_m > 16 or launch.tiles(picks, experts) * columns > MAX_COUNTERS:
        return launch

    # A few busy tiles leave most of the GPU idle, unless each is shared out along K.
    most = min(hidden // BLOCK // 3, MAX_SPLITS // 2)  # the last to arrive holds both halves' parts
    splits = min(2 * device.compute_units // (busy * columns), most)
    return replace(launch, gate_up=replace(launch.gate_up, splits=splits))


def _nvidia(device: Device, rows: float, search: bool, programs: int) -> tuple[Launch, Launch]:
    if search and programs <= 3 * device.compute_units:  # all at once
        tile = Launch(8 if rows <= 2 else 16, BLOCK, stages=3, weight_left=True)
        return replace(tile, quantizes=True), tile
    block_m = 16 if rows <= 8 else 32 if rows <= 16 else 64
    tile = Launch(block_m, BLOCK, stages=3, weight_left=block_m < 64)
    if not device.facts.has_large_shared_memory:
        return tile, tile
    # Two deep pipelines to an SM: a last wave of few programs then still fills the memory bus.
    deep = replace(tile, stages=6 if block_m == 16 else 4)
    return deep, deep if block_m == 64 else tile


def _amd(device: Device, rows: float) -> Launch:
    block_m = 16 if rows <= 8 else 32 if rows <= 24 else 64
    native = device.has_fp8_matmul(device.fp8)
    if device.is_cdna and native:
        return Launch(block_m, BLOCK, warps=8 if block_m == 64 else 4)
    if device.is_cdna or native or block_m == 16:  # each wave on its own 16 rows of the weight
        return Launch(block_m, BLOCK, warps=8)
    return Launch(32, BLOCK, warps=16)  # RDNA 3 holds each fp16 operand twice: 16 x 16 a wave
