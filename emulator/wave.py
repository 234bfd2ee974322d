"""One wave's state: its registers, and the memory operations that it has not yet waited for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np

from .assembly import EXEC, FIRST_VGPR, REGISTERS, Operand, register_name
from .faults import LdsRace, MissingWait
from .lds import Access, Lds
from .memory import GlobalMemory

LANES = 64  # of every array. In a wave of 32, the upper half is never active
LANE = np.arange(LANES)
ALL_LANES = (1 << LANES) - 1
POISON = 0x7FF5_7FF5  # what registers start as: a NaN in fp32, fp16 and bf16, and a huge index
# Each wait counter follows one or two of these. CDNA's stores are in "vector", with its loads.
Queue = Literal["vector", "store", "lds", "scalar"]


def to_lanes(mask: int) -> np.ndarray:
    """A 64-bit lane mask as 64 booleans."""
    packed = np.frombuffer(mask.to_bytes(8, "little"), np.uint8)
    return np.unpackbits(packed, bitorder="little").view(bool)


def to_mask(lanes: np.ndarray) -> int:
    return int.from_bytes(np.packbits(lanes, bitorder="little").tobytes(), "little")


@dataclass(frozen=True)
class Operation:
    """A memory operation in flight."""

    registers: int = 0  # that it will write, as a bit set
    access: Access | None = None
    is_store: bool = False


@dataclass
class Workgroup:
    memory: GlobalMemory
    lds: Lds
    lanes: int  # of each wave
    waves: list[Wave] = field(default_factory=list)


class Wave:
    """Loads write their registers at once. That is exact, since any use before the wait raises."""

    def __init__(self, group: Workgroup, index: int) -> None:
        self.group, self.index = group, index
        self.state: Literal["running", "at barrier", "ended"] = "running"
        self.pc = 0
        self.scc = False
        self.saturates = False  # MODE.FP16_OVFL: conversions to FP8 clamp, and do not give NaN
        self.sgprs = [POISON] * FIRST_VGPR
        self.vgprs = np.full((REGISTERS, LANES), POISON, np.uint32)  # by register number
        self.scratch: dict[int, np.ndarray] = {}  # spilled registers, by word of private memory
        self.awaited = 0  # registers that operations in flight will write, as a bit set
        self.queues: dict[Queue, list[Operation]] = {name: [] for name in get_args(Queue)}
        self.has_signalled = False  # gfx12's barrier, for which it has not yet waited
        self.set_scalar(EXEC, 2, (1 << group.lanes) - 1)

    def scalar(self, first: int, count: int) -> int:
        return self.sgprs[first] | self.sgprs[first + 1] << 32 if count > 1 else self.sgprs[first]

    def set_scalar(self, first: int, count: int, value: int) -> None:
        for word in range(count):
            self.sgprs[first + word] = value >> 32 * word & 0xFFFF_FFFF
        if first >= EXEC:
            self.exec: int = self.scalar(EXEC, 2)
            self.active = to_lanes(self.exec)

    def set_vector(self, first: int, words: np.ndarray) -> None:
        """Write the active lanes of one register, or of several from [registers, lanes]."""
        target = self.vgprs[first] if words.ndim == 1 else self.vgprs[first : first + len(words)]
        if self.exec == ALL_LANES:
            target[...] = words
        else:
            np.copyto(target, words, where=self.active)

    def lane_bytes(self, operand: Operand) -> np.ndarray:
        """[lanes, bytes]: a copy of what each lane holds in a run of vector registers."""
        return self.vgprs[operand.first : operand.first + operand.count].T.copy().view(np.uint8)

    def issue(self, queue: Queue, operation: Operation) -> None:
        if operation.access and self.has_signalled:
            raise LdsRace("an LDS access comes between a barrier's signal and its wait")
        if operation.registers & self.awaited:  # only one queue's loads return in order
            for name, others in self.queues.items():
                if name != queue or queue == "scalar":
                    for other in others:
                        self.refuse_awaited(operation.registers & other.registers)
        self.queues[queue].append(operation)
        self.awaited |= operation.registers

    def wait(self, queue: Queue, leaving: int) -> None:
        """Complete all but a queue's last `leaving` operations."""
        operations = self.queues[queue]
        if len(operations) <= leaving:
            return
        while len(operations) > leaving:
            if access := operations.pop(0).access:
                self.group.lds.complete(access)
        self.awaited = 0
        for operation in self.in_flight():
            self.awaited |= operation.registers

    def in_flight(self) -> Iterator[Operation]:
        for operations in self.queues.values():
            yield from operations

    def refuse_awaited(self, registers: int) -> None:
        if early := registers & self.awaited:
            name = register_name(early.bit_length() - 1)
            raise MissingWait(f"{name} is used before the wait for the load that writes it")
