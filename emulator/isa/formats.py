"""The floating-point formats that NumPy lacks: bf16, FP8 and FP4."""

from __future__ import annotations

import numpy as np


def _minifloats(exponent_bits: int, mantissa_bits: int, bias: int) -> np.ndarray:
    """The value of every code, in a format with no NaN or infinity."""
    exponent, mantissa = np.divmod(
        np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits
    )
    fraction = (exponent > 0) + mantissa / (1 << mantissa_bits)
    sizes = np.ldexp(fraction, np.maximum(exponent, 1) - bias).astype(np.float32)
    return np.concatenate([sizes, -sizes])


FP4 = _minifloats(2, 1, bias=1)
_E4M3FNUZ = np.where(np.arange(256) == 0x80, np.float32("nan"), _minifloats(4, 3, bias=8))
_E4M3FN = np.where(np.arange(256) % 128 == 127, np.float32("nan"), _minifloats(4, 3, bias=7))
FP8 = {"gfx942": _E4M3FNUZ, "gfx950": _E4M3FN, "gfx1201": _E4M3FN}


def from_fp4(packed: np.ndarray) -> np.ndarray:
    """Bytes [..., n] to values [..., 2n], the low nibble first."""
    return FP4[np.stack([packed & 15, packed >> 4], -1)].reshape(*packed.shape[:-1], -1)


def from_e8m0(exponent: np.ndarray) -> np.ndarray:
    return np.where(exponent == 255, np.nan, np.ldexp(1.0, exponent.astype(np.int32) - 127))


def from_bf16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bf16(values: np.ndarray) -> np.ndarray:
    """Bits, rounded to nearest even."""
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def to_fp8(values: np.ndarray, arch: str, saturate: bool) -> np.ndarray:
    """Bytes, rounded to nearest even. Too large a value gives NaN, or the largest if `saturate`."""
    table = FP8[arch]
    nan = int(np.flatnonzero(np.isnan(table))[0])  # it follows the largest value
    sizes = np.append(table[:nan], 2 * table[nan - 1] - table[nan - 2])
    midpoints = (sizes[:-1] + sizes[1:]) / 2
    down, up = (np.searchsorted(midpoints, np.abs(values), side) for side in ("left", "right"))
    codes = np.where(down % 2 == 0, down, up)
    if saturate:
        codes = np.where(np.isfinite(values), np.minimum(codes, nan - 1), nan)
    negative = np.signbit(values) & ((codes > 0) | (table[0x80] == 0))  # fnuz has no -0
    return (codes | negative << 7).astype(np.uint32)
