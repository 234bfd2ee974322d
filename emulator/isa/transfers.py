"""Moving a load's bytes into registers, and a store's out of them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..assembly import Operand
from ..wave import LANES, Wave


@dataclass(frozen=True)
class Width:
    """What one lane transfers. It may go to a half of a register, or come from the high one."""

    size: int
    signed: bool = False
    high: bool = False
    keeps_half: bool = False  # a load writes 16 bits, and leaves the others

    def fill(self, wave: Wave, target: Operand, data: np.ndarray) -> None:
        """Write [lanes, size] bytes to the active lanes."""
        if self.size >= 4:
            words = data.view(np.uint32)
        else:
            words = data.view(f"{'i' if self.signed else 'u'}{self.size}").astype(np.uint32)
        if self.keeps_half:
            shift = 16 * self.high
            words = (words & 0xFFFF) << shift | wave.vgprs[
                target.first, :, None
            ] & 0xFFFF0000 >> shift
        wave.set_vector(target.first, words.T)

    def take(self, wave: Wave, source: Operand) -> np.ndarray:
        """[lanes, size] bytes."""
        start = 2 if self.high else 0
        return wave.lane_bytes(source)[:, start : start + self.size]


def into_halves(widths: dict[str, Width]) -> dict[str, Width]:
    """Return RDNA's loads of these widths to each half of a register, by their names."""
    return {
        name + suffix: replace(width, high=high, keeps_half=True)
        for name, width in widths.items()
        for suffix, high in (("_d16", False), ("_d16_hi", True))
        if width.size < 4
    }


def spread(data: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    """Rows for the true `lanes`, as rows for all, with zeros for the rest."""
    if len(data) == LANES:
        return data
    rows = np.zeros((LANES, data.shape[1]), np.uint8)
    rows[lanes] = data
    return rows
