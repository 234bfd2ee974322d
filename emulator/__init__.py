"""An emulator of the CDNA and RDNA assembly that Triton emits. See docs/kernels.md.

    from emulator import install
    gpu = install("gfx950")      # for the rest of the process; TRITON_INTERPRET must be unset
    y = rocm_moe_plugin.fused_experts(..., backend="triton")      # on CPU tensors

A launch raises a `Fault` at the first thing that hardware might get wrong, whether or not this
run's result would show it.
"""

from .driver import GPUS, EmulatedGpu, install
from .faults import (
    Fault,
    LdsRace,
    MissingWait,
    OutOfBounds,
    UnequalHalves,
    UnfencedStore,
    UnknownInstruction,
)

__all__ = [
    "GPUS",
    "EmulatedGpu",
    "Fault",
    "LdsRace",
    "MissingWait",
    "OutOfBounds",
    "UnequalHalves",
    "UnfencedStore",
    "UnknownInstruction",
    "install",
]
