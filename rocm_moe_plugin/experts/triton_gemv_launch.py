"""Tiles for the GEMV kernels, whose rows are the terms of one sum. Needs no torch."""

from __future__ import annotations

from dataclasses import replace

from ..device import Device
from ..formats.spec import BLOCK, WeightFormat
from ..gemm.triton_launch import Launch


def chunk_counts(k: int, spec: WeightFormat, most: int) -> list[int]:
    """Return the numbers of equal chunks, up to `most`, that cut no scale group or load of K."""
    unit = BLOCK if spec.is_fp8 else max(spec.group or 0, 32)
    return [count for count in range(1, most + 1) if count == 1 or k % (count * unit) == 0]


def gemv_columns(tile: Launch, rows_each: int, spec: WeightFormat) -> int:
    """Return how many outputs a tile makes. Four-bit scales are best loaded four rows at a time."""
    columns = tile.block_n // rows_each
    return columns - columns % 4 if spec.is_four_bit and columns > 4 else columns


def gate_up_tile(device: Device, hidden: int, spec: WeightFormat) -> Launch:
    """Return the tile of `gate_up_gemv`. Its `splits` are the chunks of K."""
    chunks = chunk_counts(hidden, spec, 16 if device.is_amd else 8)[-1]
    return _tile(device, chunks, hidden // chunks, spec, splits=chunks)


def down_tile(
    device: Device, tokens: int, hidden: int, width: int, top_k: int, spec: WeightFormat
) -> Launch:
    """Return the tile of `down_gemv`."""
    tile = _tile(device, top_k, width, spec)
    if device.is_gpu and tokens * top_k * hidden < 2 * device.compute_units * tile.block_n:
        tile = replace(tile, block_n=64)
    # A stage that a short K never fills only takes LDS. With many programs, they overlap instead.
    return replace(tile, stages=max(min(tile.stages, tile.steps(width) - (tokens > 4)), 1))


def _tile(device: Device, terms: int, k: int, spec: WeightFormat, splits: int = 1) -> Launch:
    block_m = max(8 if device.is_nvidia else 16, 1 << (terms - 1).bit_length())
    block_k = 256 if spec.is_four_bit and k % 256 == 0 else BLOCK
    if not device.is_gpu:  # the interpreter's time depends on the number of programs
        return Launch(block_m, 1024, splits, weight_left=True, quantizes=True, block_k=block_k)
    block_n = 128 if device.is_nvidia or (device.is_cdna and spec.is_fp8) else 64
    stages = 3 if device.is_nvidia else 2
    return Launch(block_m, block_n, splits, 4, stages, True, quantizes=True, block_k=block_k)
