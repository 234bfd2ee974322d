"""Buffer and global loads, stores and atomics, and loads that go straight to LDS."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from ..assembly import M0, Instruction, Operand, unknown
from ..faults import OutOfBounds
from ..wave import LANE, Operation, Queue, Wave
from .control import ignore_cache_policy, refuse_stores_in_flight
from .operands import Decoder, Step, reader, scalar_reader
from .transfers import Width, into_halves, spread

Addresses = Callable[[Wave], tuple[np.ndarray, np.ndarray]]  # which lanes access memory, and where


def _addresses(instruction: Instruction, operands: list[Operand], offset: int) -> Addresses:
    ignore_cache_policy(instruction)
    if instruction.opcode.startswith("global"):
        return _global_addresses(*operands, offset=offset)
    lane_offset, descriptor, scalar_offset = operands
    offsets = reader(lane_offset if instruction.flag("offen") else Operand("0"), "u32")
    shared = scalar_reader(scalar_offset)

    def addresses(wave: Wave) -> tuple[np.ndarray, np.ndarray]:
        """A lane past the descriptor's size is masked: that is how Triton masks."""
        low, high, size, _ = wave.sgprs[descriptor.first : descriptor.first + 4]
        if high >> 16 & 0x3FFF and wave.sgprs[descriptor.first + 3] >> 23 & 1:
            raise unknown("a buffer that is indexed by lane")
        within = offsets(wave) + offset
        if (within[wave.active] >= 0xC000_0000).any():  # Triton's mask is 0x8000_0000
            raise OutOfBounds("a negative buffer offset, which hardware takes for a masked lane")
        lanes = wave.active & (within < size)
        return lanes, within[lanes].astype(np.int64) + ((high & 0xFFFF) << 32 | low) + shared(wave)

    return addresses


def _global_addresses(address: Operand, base: Operand, *, offset: int) -> Addresses:
    each = reader(address, "u32" if base.count else "i64")
    shared = scalar_reader(base if base.count else Operand("0"), "i64")
    return lambda wave: (
        wave.active,
        each(wave)[wave.active].astype(np.int64) + shared(wave) + offset,
    )


def _load(width: Width, instruction: Instruction) -> Step:
    if instruction.flag("lds"):
        return _load_to_lds(width, instruction)
    target = instruction.take_load_destination()
    addresses = _addresses(instruction, instruction.operands, instruction.number("offset"))

    def step(wave: Wave) -> None:
        lanes, where = addresses(wave)
        wave.issue("vector", Operation(target.registers))
        width.fill(wave, target, spread(wave.group.memory.load(where, width.size), lanes))

    return step


def _load_to_lds(width: Width, instruction: Instruction) -> Step:
    """The lanes' data lie side by side from M0. A lane that the descriptor masks writes zeros."""
    if width.size not in (4, 16):
        raise unknown(f"a load of {width.size} bytes to LDS")
    offset = instruction.number("offset")
    addresses = _addresses(instruction, instruction.operands, offset)

    def step(wave: Wave) -> None:
        lanes, where = addresses(wave)
        data = spread(wave.group.memory.load(where, width.size), lanes)[wave.active]
        starts = wave.sgprs[M0] + offset + LANE[wave.active] * width.size
        access = wave.group.lds.write(wave.index, starts, data, direct=True)
        wave.issue("vector", Operation(access=access))

    return step


def _split_data(instruction: Instruction, operands: list[Operand]) -> tuple[Operand, Addresses]:
    """The data operand of a store or atomic, and its addresses."""
    index = 1 if instruction.opcode.startswith("global") else 0
    rest = operands[:index] + operands[index + 1 :]
    return operands[index], _addresses(instruction, rest, instruction.number("offset"))


def _store(width: Width, instruction: Instruction) -> Step:
    source, addresses = _split_data(instruction, instruction.operands)
    queue: Queue = "store" if instruction.is_rdna else "vector"

    def step(wave: Wave) -> None:
        lanes, where = addresses(wave)
        wave.group.memory.store(where, width.take(wave, source)[lanes])
        wave.issue(queue, Operation(is_store=len(where) > 0))

    return step


def _atomic(dtype: type[np.number], combine: np.ufunc, instruction: Instruction) -> Step:
    returns, operands = instruction.flag("sc0"), instruction.operands
    names_result = returns and instruction.opcode.startswith("global")
    source, addresses = _split_data(instruction, operands[1:] if names_result else operands)
    queue: Queue = "store" if instruction.is_rdna and not returns else "vector"

    def step(wave: Wave) -> None:
        (lanes, where), memory = addresses(wave), wave.group.memory
        if instruction.is_rdna and len(where):  # with one L2, a release is only a wait
            refuse_stores_in_flight(wave.group.waves)
        values, old = (
            wave.lane_bytes(source)[lanes].view(dtype),
            np.empty((len(where), 4), np.uint8),
        )
        for i in range(len(where)):
            old[i] = memory.load(where[i : i + 1], 4)
            memory.store(
                where[i : i + 1], combine(old[i].view(dtype), values[i]).view(np.uint8)[None]
            )
        wave.issue(queue, Operation(operands[0].registers if returns else 0))
        if returns:
            Width(4).fill(wave, operands[0], spread(old, lanes))

    return step


_WORDS = {"dword": Width(4), "dwordx2": Width(8), "dwordx3": Width(12), "dwordx4": Width(16)}
_LOADS = _WORDS | {
    "ubyte": Width(1), "sbyte": Width(1, signed=True),
    "ushort": Width(2), "sshort": Width(2, signed=True),
}  # fmt: skip
_LOADS |= into_halves(_LOADS | {"short": Width(2)})
_STORES = _WORDS | {
    "byte": Width(1), "byte_d16_hi": Width(1, high=True),
    "short": Width(2), "short_d16_hi": Width(2, high=True),
}  # fmt: skip
_ATOMICS: dict[str, tuple[type[np.number], np.ufunc]] = {
    "add": (np.uint32, np.add), "add_f32": (np.float32, np.add), "or": (np.uint32, np.bitwise_or),
    "smax": (np.int32, np.maximum), "smin": (np.int32, np.minimum),
}  # fmt: skip
DECODERS: dict[str, Decoder] = {
    f"global_load_lds_{name}": partial(_load_to_lds, width) for name, width in _WORDS.items()
}
for _space in "buffer", "global":
    DECODERS |= {f"{_space}_load_{name}": partial(_load, w) for name, w in _LOADS.items()}
    DECODERS |= {f"{_space}_store_{name}": partial(_store, w) for name, w in _STORES.items()}
    DECODERS |= {f"{_space}_atomic_{name}": partial(_atomic, *a) for name, a in _ATOMICS.items()}
