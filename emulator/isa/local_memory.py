"""LDS reads and writes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from ..assembly import Instruction
from ..wave import LANES, Operation, Wave
from .operands import Decoder, Reader, Step
from .transfers import Width, into_halves, spread


def _starts(instruction: Instruction, size: int) -> Reader:
    """The active lanes' addresses. A `read2` or `write2` has two for each lane."""
    address, unit = (
        instruction.operands[0].first,
        64 * size if "st64" in instruction.opcode else size,
    )
    if instruction.opcode.startswith(("ds_read2", "ds_write2")):
        offsets = [unit * instruction.number(name) for name in ("offset0", "offset1")]
    else:
        offsets = [instruction.number("offset")]
    added = np.array(offsets, np.uint32)
    return lambda wave: (wave.vgprs[address][wave.active, None] + added).ravel().astype(np.int64)


def _read(
    width: Width, arrange: Callable[[np.ndarray], np.ndarray], instruction: Instruction
) -> Step:
    target = instruction.take_load_destination()
    starts = _starts(instruction, width.size)
    size = width.size * (2 if instruction.opcode.startswith("ds_read2") else 1)

    def step(wave: Wave) -> None:
        data, access = wave.group.lds.read(wave.index, starts(wave), width.size)
        wave.issue("lds", Operation(target.registers, access))
        width.fill(wave, target, arrange(spread(data.reshape(-1, size), wave.active)))

    return step


def _write(width: Width, instruction: Instruction) -> Step:
    starts, sources = _starts(instruction, width.size), instruction.operands[1:]

    def step(wave: Wave) -> None:
        data = np.hstack([width.take(wave, source) for source in sources])[wave.active]
        rows = data.reshape(-1, width.size)
        access = wave.group.lds.write(wave.index, starts(wave), rows, direct=False)
        wave.issue("lds", Operation(access=access))

    return step


def _transpose(bits: int, data: np.ndarray) -> np.ndarray:
    """Each 16 lanes have read a matrix of 16 columns, row by row; each lane gets a column."""
    matrices = np.unpackbits(data, bitorder="little").reshape(LANES // 16, -1, 16, bits)
    return np.packbits(matrices.swapaxes(1, 2), bitorder="little").reshape(LANES, -1)


_WORDS = {f"b{bits}": Width(bits // 8) for bits in (32, 64, 96, 128)}
_READS = _WORDS | {
    "u8": Width(1), "i8": Width(1, signed=True), "u16": Width(2), "i16": Width(2, signed=True),
}  # fmt: skip
_READS |= into_halves(_READS)
_WRITES = _WORDS | {
    "b8": Width(1), "b8_d16_hi": Width(1, high=True),
    "b16": Width(2), "b16_d16_hi": Width(2, high=True),
}  # fmt: skip
_PAIRS = {f"2{stride}_{name}": _WORDS[name] for stride in ("", "st64") for name in ("b32", "b64")}
DECODERS: dict[str, Decoder] = {
    **{f"ds_read_{name}": partial(_read, width, np.asarray) for name, width in _READS.items()},
    **{f"ds_read{name}": partial(_read, width, np.asarray) for name, width in _PAIRS.items()},
    **{
        f"ds_read_b64_tr_b{n}": partial(_read, Width(8), partial(_transpose, n)) for n in (4, 8, 16)
    },
    **{f"ds_write_{name}": partial(_write, width) for name, width in _WRITES.items()},
    **{f"ds_write{name}": partial(_write, width) for name, width in _PAIRS.items()},
}
