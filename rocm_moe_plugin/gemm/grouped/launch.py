"""Launch settings for the grouped GEMMs: small rules on the device and sizes. Needs no torch.

They go by a group's mean number of `rows`, since the host never knows the sizes. NVIDIA's are
fitted to sweeps on Hopper. AMD's are reasoned from the compiled kernels, and have not been timed.
"""

from __future__ import annotations

from ...formats.spec import WeightFormat
from ...kernels.launch import Launch, four_bit_launch
from ...runtime.device import Device


def _height(rows: int, tallest: int) -> int:
    return min(max(1 << (rows - 1).bit_length(), 16), tallest)


def unquantized_launch(device: Device, rows: int) -> Launch:
    block_m, roomy = _height(rows, 64), device.facts.has_large_shared_memory
    if device.is_nvidia:
        if rows <= 64:
            return Launch(block_m, 64, stages=4 if roomy else 3)
        if roomy:
            return Launch(128, 256, warps=8, stages=4, block_k=64)
        return Launch(128, 128, stages=3, block_k=32)
    if not device.is_amd:  # the interpreter's time depends on the number of steps, not their size
        return Launch(block_m, 128)
    if device.is_rdna and 32 < rows <= 64:  # with four waves, RDNA 3 spills if `num_cu` is set
        return Launch(64, 64, warps=8, block_k=64)
    if rows <= 64:
        return Launch(block_m, 64, block_k=128 if device.is_cdna else 64)
    return Launch(128, 128, warps=8, block_k=64 if device.is_cdna else 32)


def weight_grad_launch(device: Device, groups: int, n: int, k: int) -> tuple[Launch, int]:
    """Return the launch, whose `block_m` is the step, and a program's number of tiles along K."""
    if device.is_nvidia:
        plenty = k >= 1024 and groups * n * k >= 32 * device.compute_units * 128 * 128
        step = 64 if device.facts.has_large_shared_memory else 32
        return Launch(step, 128, stages=3), 8 if plenty else 1
    return Launch(32, 128, warps=8) if device.is_amd else Launch(64, 128), 1


def quantized_launch(device: Device, spec: WeightFormat, rows: int, k: int) -> Launch:
    if spec.quantizes_inputs:
        return _fp8(device, rows)
    if device.is_nvidia and spec.loop in ("mxfp4", "nvfp4") and rows <= 16 and k >= 1024:
        # A step reads whole cache lines. Two warps select mma.sync, which overlaps with decoding.
        return Launch(16, 128, warps=2, stages=3, weight_left=True, block_k=256)
    return four_bit_launch(device, _height(rows, 64), k)


def _fp8(device: Device, rows: int) -> Launch:
    block_m = _height(rows, 64)
    if device.is_nvidia:
        return Launch(block_m, 128, stages=3, weight_left=block_m < 64)
    if not device.is_amd:
        return Launch(block_m, 128)
    if device.is_cdna or device.has_fp8_matmul(device.fp8):
        return (
            Launch(64, 128, warps=256 // device.wave_size) if block_m == 64 else Launch(block_m, 64)
        )
    if device.is_rdna and block_m == 16:  # on the right, the weight spills if `num_cu` is set
        return Launch(16, 128, warps=8, weight_left=True)
    return Launch(block_m, 64, warps=block_m // 4)  # RDNA 3 holds fp16 twice: 16 x 16 a wave
