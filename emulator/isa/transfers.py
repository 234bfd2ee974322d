"""Moving a load's bytes into registers, and a store's out of them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..assembly import Operand
from ..wave import LANES, Wave


@dataclass(frozen=True)
class Width:
    """What one lane transfers. A store may take it from a register's high half."""

    size: int
    signed: bool = False
    high: bool = False

    def fill(self, wave: Wave, target: Operand, data: np.ndarray) -> None:
        """Write [lanes, size] bytes to the active lanes."""
        if self.size >= 4:
            words = data.view(np.uint32)
        else:
            words = data.view(f"{'i' if self.signed else 'u'}{self.size}").astype(np.uint32)
        wave.set_vector(target.first, words.T)

    def take(self, wave: Wave, source: Operand) -> np.ndarray:
        """[lanes, size] bytes."""
        start = 2 if self.high else 0
        return wave.lane_bytes(source)[:, start : start + self.size]


def spread(data: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    """Rows for the true `lanes`, as rows for all, with zeros for the rest."""
    if len(data) == LANES:
        return data
    rows = np.zeros((LANES, data.shape[1]), np.uint8)
    rows[lanes] = data
    return rows
