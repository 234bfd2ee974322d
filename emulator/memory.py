"""Global memory, which is the launch's tensors and nothing else."""

from __future__ import annotations

import numpy as np

from .faults import OutOfBounds

_SLOT_BITS = 40
_MIDDLE = 1 << _SLOT_BITS - 1


def byte_indices(starts: np.ndarray, size: int) -> np.ndarray:
    """[lanes, size]: each byte that the lanes access."""
    return starts[:, None] + np.arange(size)


class GlobalMemory:
    """Maps each tensor far from every other, so that no stray access lands in a neighbour."""

    def __init__(self) -> None:
        self._slots: dict[int, tuple[str, int, np.ndarray]] = {}

    def map(self, name: str, data: np.ndarray) -> int:
        """The address given to the bytes `data`. It has the alignment that they have."""
        slot = len(self._slots) + 1
        base = (slot << _SLOT_BITS) + _MIDDLE + data.ctypes.data % 4096
        self._slots[slot] = name, base, data
        return base

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        loaded, slots = np.empty((len(addresses), size), np.uint8), addresses >> _SLOT_BITS
        for slot in set(slots.tolist()):  # lanes may read different tensors
            data, starts = self._locate(addresses[slots == slot], size)
            loaded[slots == slot] = data[byte_indices(starts, size)]
        return loaded

    def store(self, addresses: np.ndarray, values: np.ndarray) -> None:
        if len(addresses):
            data, starts = self._locate(addresses, values.shape[1])
            data[byte_indices(starts, values.shape[1])] = values

    def _locate(self, addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        low, high = int(addresses.min()), int(addresses.max()) + size
        if low >> _SLOT_BITS not in self._slots:
            raise OutOfBounds(f"address {low:#x} is in no tensor")
        name, base, data = self._slots[low >> _SLOT_BITS]
        if low < base or high > base + len(data):
            raise OutOfBounds(f"bytes {low - base} to {high - base} of {name}, of {len(data)}")
        return data, addresses - base
