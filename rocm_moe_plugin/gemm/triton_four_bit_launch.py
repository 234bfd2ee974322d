"""The tile of a four-bit product, for experts and the grouped GEMM. Needs no torch.

The weight is the left operand, so few tokens make the matrix unit's narrow side, and each wave
decodes rows of its own. NVIDIA's tiles are fitted to sweeps on an H200. AMD's are reasoned from
the compiled kernels, and have not been timed.
"""

from __future__ import annotations

from ..device import Device
from .triton_launch import Launch


def four_bit_launch(device: Device, block_m: int, k: int) -> Launch:
    """Return a tile of `block_m` tokens, or of as many as the GPU has registers for."""
    if device.is_nvidia:
        return Launch(
            block_m, 128, stages=4 if device.facts.has_large_shared_memory else 3, weight_left=True
        )
    if not device.is_amd:  # the interpreter's time depends on the number of steps, not their size
        return Launch(block_m, 128, weight_left=True, block_k=256)
    if not device.is_cdna:
        return Launch(16, 64, weight_left=True)
    if block_m == 16:  # a step of 256 reads whole 128-byte cache lines
        return Launch(16, 64, weight_left=True, block_k=256 if k % 256 == 0 or k > 2048 else 128)
    # With any more waves, Triton would split the tokens among them, and share weights through LDS.
    return Launch(block_m, 128, warps=128 // block_m, weight_left=True)
