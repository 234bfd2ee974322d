"""Reading and writing operands by type, with the modifiers that select or change their bits."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..assembly import Instruction, Operand, unknown
from ..wave import LANES, Wave, to_lanes, to_mask
from .formats import from_bf16, to_bf16

Step = Callable[[Wave], None]
Decoder = Callable[[Instruction], Step]
Reader = Callable[[Wave], np.ndarray]
Writer = Callable[[Wave, np.ndarray], None]


@dataclass(frozen=True)
class Type:
    """How an operand's bits (uint32, or uint64 for a pair) become values, and the reverse."""

    bits: int
    from_bits: Callable[[np.ndarray], np.ndarray]
    to_bits: Callable[[np.ndarray], np.ndarray]
    is_float: bool = False


def _native(dtype: type[np.number]) -> Type:
    size, is_float = np.dtype(dtype).itemsize, issubclass(dtype, np.floating)
    unsigned, word = np.dtype(f"u{size}"), np.dtype(f"u{max(size, 4)}")
    return Type(
        8 * size,
        lambda bits: bits.astype(unsigned, copy=False).view(dtype),
        lambda values: values.astype(dtype, copy=False).view(unsigned).astype(word, copy=False),
        is_float,
    )


TYPES = {
    "u16": _native(np.uint16), "i16": _native(np.int16), "f16": _native(np.float16),
    "u32": _native(np.uint32), "i32": _native(np.int32), "f32": _native(np.float32),
    "u64": _native(np.uint64), "i64": _native(np.int64), "f64": _native(np.float64),
    "u24": Type(32, lambda bits: (bits & 0xFFFFFF).astype(np.int64), np.asarray),
    "i24": Type(32, lambda bits: ((bits << 8).view(np.int32) >> 8).astype(np.int64), np.asarray),
    "bf16": Type(16, from_bf16, to_bf16, is_float=True),
}  # fmt: skip
Field = tuple[int, int]  # of a register: its lowest bit, and its width
SDWA_FIELDS: dict[str, Field] = {
    "DWORD": (0, 32),
    **{f"WORD_{i}": (16 * i, 16) for i in range(2)},
    **{f"BYTE_{i}": (8 * i, 8) for i in range(4)},
}
DWORD = SDWA_FIELDS["DWORD"]


def constant(operand: Operand, kind: str) -> int:
    """A constant's bits. One that is written as a float is in the operand's own precision."""
    bits = TYPES[kind].bits
    if re.fullmatch(r"-?(\d+|0x[\da-f]+)", operand.text):
        return int(operand.text, 0) % (1 << max(bits, 32))
    if re.fullmatch(r"-?\d+\.\d+", operand.text):
        as_float = TYPES[kind if TYPES[kind].is_float else f"f{max(bits, 32)}"]
        return int(as_float.to_bits(np.array([float(operand.text)]))[0])
    raise unknown(f"the operand {operand.text}")


def scalar_reader(operand: Operand, kind: str = "u32") -> Callable[[Wave], int]:
    first, count, bits = operand.first, operand.count, TYPES[kind].bits
    value, sign = 0 if count else constant(operand, kind), 1 << bits - 1
    if kind.startswith("i"):
        return lambda wave: ((wave.scalar(first, count) if count else value) ^ sign) - sign
    return lambda wave: wave.scalar(first, count) if count else value


def bits_reader(operand: Operand, kind: str) -> Reader:
    """Each lane's bits. They may be a view of the register."""
    first, word = operand.first, np.uint64 if TYPES[kind].bits == 64 else np.uint32
    if not operand.count:
        bits = np.full(LANES, constant(operand, kind), word)
        return lambda wave: bits
    if not operand.is_vector:
        return lambda wave: np.full(LANES, wave.scalar(first, operand.count), word)
    if word is np.uint64:
        return lambda wave: wave.lane_bytes(operand).view(np.uint64)[:, 0]
    return lambda wave: wave.vgprs[first]


def reader(operand: Operand, kind: str, field: Field = DWORD, bits: Reader | None = None) -> Reader:
    """Each lane's value of a type in `TYPES`, or its bit of a "mask"."""
    if kind == "mask":
        mask = scalar_reader(operand, "u64")
        return lambda wave: to_lanes(mask(wave))
    field = field if operand.half is None else half(operand.half)
    read_bits, from_bits = bits or bits_reader(operand, kind), TYPES[kind].from_bits
    if field == DWORD and not (operand.negated or operand.absolute):
        return lambda wave: from_bits(read_bits(wave))
    (low, width), sign = field, 1 << TYPES[kind].bits - 1

    def read(wave: Wave) -> np.ndarray:
        value = read_bits(wave)
        if field != DWORD:
            value = value << 32 - low - width
            value = value.view(np.int32) if operand.sign_extended else value
            value = (value >> 32 - width).view(np.uint32)
        if operand.absolute:
            value = value & sign - 1
        return from_bits(value ^ sign if operand.negated else value)

    return read


def writer(operand: Operand, kind: str, field: Field = DWORD, unused: str = "UNUSED_PAD") -> Writer:
    """Writes the active lanes. `unused` says what becomes of the bits outside `field`."""
    first = operand.first
    if kind == "mask":
        return lambda wave, lanes: wave.set_scalar(first, operand.count, to_mask(lanes) & wave.exec)
    if operand.half is not None:
        field, unused = half(operand.half), "UNUSED_PRESERVE"
    to_bits, (low, width) = TYPES[kind].to_bits, field
    if TYPES[kind].bits == 64:
        return lambda wave, values: wave.set_vector(
            first, to_bits(values).copy().view(np.uint32).reshape(LANES, 2).T
        )
    if field == DWORD:
        return lambda wave, values: wave.set_vector(first, to_bits(values))
    if unused not in ("UNUSED_PAD", "UNUSED_PRESERVE"):
        raise unknown(unused)
    inside = (1 << width) - 1 << low
    kept = inside ^ 0xFFFF_FFFF if unused == "UNUSED_PRESERVE" else 0
    return lambda wave, values: wave.set_vector(
        first, to_bits(values) << low & inside | wave.vgprs[first] & kept
    )


def half(index: int) -> Field:
    return 16 * index, 16
