"""Launch settings for the grouped GEMMs: small rules on the device and sizes. Needs no torch.

They go by a group's mean number of `rows`, since the host never knows the sizes. NVIDIA's are
fitted to sweeps on an H200. AMD's are reasoned from the compiled kernels, and have not been timed.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...device import Device
from ..triton_launch import Launch


@dataclass(frozen=True)
class Tile:
    block_m: int
    block_n: int
    block_k: int
    warps: int = 4
    stages: int = 2
    run: int = 1  # of the weight gradient: tiles that a program makes


def _height(rows: int, tallest: int) -> int:
    return min(max(1 << (rows - 1).bit_length(), 16), tallest)


def dense_tile(device: Device, rows: int) -> Tile:
    if device.is_nvidia:
        if rows <= 64:
            return Tile(
                _height(rows, 64), 64, 128, stages=4 if device.facts.has_large_shared_memory else 3
            )
        return (
            Tile(128, 256, 64, 8, 4)
            if device.facts.has_large_shared_memory
            else Tile(128, 128, 32, 4, 3)
        )
    if not device.is_amd:  # the interpreter's time goes by steps, not by their size
        return Tile(_height(rows, 64), 128, 128)
    return (
        Tile(_height(rows, 64), 64, 128 if device.is_cdna else 64)
        if rows <= 64
        else Tile(128, 128, 64 if device.is_cdna else 32, 8)
    )


def weight_grad_tile(device: Device, groups: int, n: int, k: int) -> Tile:
    """Here `block_m` is the step."""
    if device.is_nvidia:
        plenty = k >= 1024 and groups * n * k >= 32 * device.compute_units * 128 * 128
        return Tile(
            64 if device.facts.has_large_shared_memory else 32,
            128,
            128,
            4,
            3,
            run=8 if plenty else 1,
        )
    return Tile(32, 128, 128, 8) if device.is_amd else Tile(64, 128, 128)


def blockscale_launch(device: Device, rows: int) -> Launch:
    block_m = _height(rows, 64)
    if device.is_nvidia:
        return Launch(block_m, 128, stages=3, weight_left=block_m < 64)
    if not device.is_amd:
        return Launch(block_m, 128)
    if device.is_cdna or device.has_fp8_matmul(device.fp8):
        return (
            Launch(64, 128, warps=256 // device.wave_size) if block_m == 64 else Launch(block_m, 64)
        )
    return Launch(block_m, 64, warps=block_m // 4)  # RDNA 3 holds fp16 twice: 16 x 16 a wave


def fp4_tile(device: Device, rows: int, k: int) -> Tile:
    if device.is_amd:
        return Tile(_height(rows, 32 if device.is_cdna else 16), 64, 128)
    if not device.is_nvidia:
        return Tile(_height(rows, 64), 128, 256)
    if rows > 16:
        return Tile(_height(rows, 64), 128, 128, stages=3)
    # Long steps read whole cache lines, but leave room for few programs: they pay on long rows.
    return Tile(16, 128, 256, stages=3) if k > 4096 else Tile(16, 128, 128, stages=4)
