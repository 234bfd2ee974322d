"""A tile's launch settings, and the rules that several operators share.

NVIDIA's rules are fitted to sweeps on an H200. AMD's are reasoned from wave size, CU count and the
compiled kernels' registers and LDS, and have not been timed.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..runtime.device import Device

MAX_SPLITS = 16
MAX_COUNTERS = 1024  # a launch with more tiles than this has no need to split K


@dataclass(frozen=True)
class Launch:
    block_m: int
    block_n: int
    splits: int = 1
    warps: int = 4
    stages: int = 2
    weight_left: bool = False
    quantizes: bool = False  # each program quantises its own input, which saves a launch
    block_k: int = 128  # the K loop's step. With FP8 weights, a longer one selects `decode_tile`
    sums_apart: bool = False  # a second launch adds up split K, so that the first needs no fence
    waves_per_eu: int = 0  # the occupancy that AMD's compiler aims for; 0 leaves it free
    gemv: bool = False  # run `linear_gemv`, whose chunks of K are the `splits`

    @property
    def group_m(self) -> int:
        """Row tiles that run side by side, sharing weights in the L2. The narrowest are alone."""
        return 8 if self.block_m > 16 else 1

    def tiles(self, m: int, n: int) -> int:
        return -(-m // self.block_m) * -(-n // self.block_n)

    def steps(self, k: int) -> int:
        return -(-k // self.block_k)


def gains_from_long_steps(device: Device, quantizes: bool) -> bool:
    """Return whether `decode_tile`, as compiled for an AMD GPU, has a step's loads all in flight.

    Where FP8 input must be widened, each of its blocks is waited for before the weights are loaded.
    """
    return device.is_cdna and (quantizes or device.has_fp8_matmul(device.fp8))


def compiler_options(device: Device, launch: Launch) -> dict[str, int]:
    """Return the options of `triton.jit` for a launch."""
    options = {"num_warps": launch.warps, "num_stages": launch.stages}
    if device.is_amd:
        options["waves_per_eu"] = launch.waves_per_eu
    if device.is_cdna:  # the shuffled layout is made for 16 x 16 MFMAs, fed 16 bytes a lane
        options |= {"matrix_instr_nonkdim": 16, "kpack": device.facts.kpack}
    return options


def four_bit_launch(device: Device, block_m: int, k: int) -> Launch:
    """Return a tile of `block_m` tokens, or of as many as the GPU has registers for."""
    if device.is_nvidia:
        is_deep = device.facts.has_large_shared_memory and (block_m < 64 or k <= 512)
        return Launch(block_m, 128, stages=4 if is_deep else 3, weight_left=True)
    if not device.is_amd:  # the interpreter's time depends on the number of steps, not their size
        return Launch(block_m, 128, weight_left=True, block_k=256)
    if device.is_rdna:  # a wave takes 16 x 16, or twice that where operands are held only once
        most = 8 if device.has_fp8_matmul(device.fp8) else 16
        return Launch(block_m, 64, warps=min(block_m // 4, most), weight_left=True)
    if not device.is_cdna:
        return Launch(16, 64, weight_left=True)
    if block_m == 16:  # a step of 256 reads whole 128-byte cache lines
        return Launch(16, 64, weight_left=True, block_k=256 if k % 256 == 0 or k > 2048 else 128)
    # With any more waves, Triton would split the tokens among them, and share weights through LDS.
    return Launch(block_m, 128, warps=128 // block_m, weight_left=True)
