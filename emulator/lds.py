"""A workgroup's LDS, with a race detector that does not depend on the order in which waves run.

An access is *open* from its issue until its wave has waited for it and then passed a barrier. Two
waves race if their open accesses share a byte and one is a write. A wave's own accesses are in
order, but for a load straight into LDS, which even its own wave must wait for.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .faults import LdsRace, OutOfBounds
from .memory import byte_indices


@dataclass(frozen=True)
class Access:
    wave: int
    kind: Literal["read", "write", "direct load"]
    indices: np.ndarray


class Lds:
    def __init__(self, size: int) -> None:
        self._data = np.full(size, 0xFF, np.uint8)  # NaN, as any float but e4m3fnuz
        self._readers = np.zeros(size, np.int32)  # bit sets of the waves with an open access
        self._writers = np.zeros(size, np.int32)
        self._arriving = np.zeros(size, np.int8)  # direct loads that have not been waited for

    def read(self, wave: int, starts: np.ndarray, size: int) -> tuple[np.ndarray, Access]:
        access = Access(wave, "read", self._indices(starts, size))
        self._refuse(access, self._writers[access.indices] & ~(1 << wave), "another wave's write")
        self._refuse(access, self._arriving[access.indices], "a direct load")
        self._open(access)
        return self._data[access.indices], access

    def write(self, wave: int, starts: np.ndarray, values: np.ndarray, *, direct: bool) -> Access:
        indices = self._indices(starts, values.shape[1])
        access, others = Access(wave, "direct load" if direct else "write", indices), ~(1 << wave)
        self._refuse(access, self._readers[indices] & others, "another wave's read")
        changes = self._data[indices] != values  # waves that hold copies of a value all write it
        self._refuse(access, (self._writers[indices] & others) * changes, "another wave's write")
        if direct:
            self._arriving[indices] += 1
        else:
            self._refuse(access, self._arriving[indices], "a direct load")
        self._open(access)
        self._data[indices] = values
        return access

    def complete(self, access: Access) -> None:
        """Note that the access's wave has waited for it."""
        if access.kind == "direct load":
            self._arriving[access.indices] -= 1

    def barrier(self, in_flight: Iterable[Access]) -> None:
        """Close every access but those that have not been waited for."""
        self._readers[:] = self._writers[:] = 0
        for access in in_flight:
            self._open(access)

    def _open(self, access: Access) -> None:
        waves = self._readers if access.kind == "read" else self._writers
        waves[access.indices] |= 1 << access.wave

    def _indices(self, starts: np.ndarray, size: int) -> np.ndarray:
        if len(starts) and (end := int(starts.max()) + size) > len(self._data):
            raise OutOfBounds(f"byte {end - 1} of LDS, of {len(self._data)}")
        return byte_indices(starts, size)

    @staticmethod
    def _refuse(access: Access, conflicts: np.ndarray, other: str) -> None:
        if conflicts.any():
            byte = access.indices[conflicts != 0][0]
            raise LdsRace(f"a {access.kind} of LDS byte {byte} races with {other}")
