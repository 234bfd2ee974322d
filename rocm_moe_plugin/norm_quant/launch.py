"""Launch settings for the Triton `norm_quant`. Needs no torch."""

from __future__ import annotations

from ..formats.spec import BLOCK
from ..runtime.device import Device

DECODE_TOKENS = 256  # up to here, a row has a CU nearly to itself
MAX_LANES = 512


def tile_rows(hidden: int) -> int:
    """Return the rows of the [rows, 128] tile that holds one token: a power of two."""
    return 1 << (hidden // BLOCK - 1).bit_length()


def warps(device: Device, tokens: int, hidden: int) -> int:
    """Return the waves in a program.

    Decode waits on one row's latency, so a lane takes few values. Prefill is bound by memory, and
    smaller programs let a CU load one row while it reduces another.
    """
    values_per_lane = 8 if tokens <= DECODE_TOKENS else 32
    lanes = min(tile_rows(hidden) * BLOCK // values_per_lane, MAX_LANES)
    return max(lanes // device.wave_size, 1)
