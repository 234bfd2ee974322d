"""Moving data between lanes: DPP, permutes, swizzles and lane reads."""

from __future__ import annotations

import re
from functools import partial

import numpy as np

from ..assembly import Instruction, unknown
from ..wave import LANE, LANES, Operation, Wave
from .operands import Decoder, Reader, Step, bits_reader, scalar_reader

_ROW, _COLUMN = LANE & ~15, LANE & 15  # a row's first lane, and a lane's place in its row


def _dpp_sources(instruction: Instruction) -> np.ndarray:
    """The lane that each lane reads, or -1."""
    if "quad_perm" in instruction.modifiers:
        return LANE & ~3 | np.array(instruction.numbers("quad_perm"))[LANE & 3]
    if n := instruction.number("row_shr"):
        return np.where(n <= _COLUMN, LANE - n, -1)
    if n := instruction.number("row_shl"):
        return np.where(_COLUMN + n < 16, LANE + n, -1)
    if n := instruction.number("row_ror"):
        return _ROW | _COLUMN - n & 15
    if n := instruction.number("row_bcast"):
        return _ROW - 1 if n == 15 else np.where(LANE >= 32, 31, -1)
    if "row_newbcast" in instruction.modifiers:
        return _ROW + instruction.number("row_newbcast")
    if "row_share" in instruction.modifiers:
        return _ROW + instruction.number("row_share")
    if n := instruction.number("row_xmask"):
        return LANE ^ n
    if instruction.flag("wave_shr"):
        return LANE - 1
    if instruction.flag("row_mirror"):
        return LANE ^ 15
    if instruction.flag("row_half_mirror"):
        return LANE ^ 7
    raise unknown("this DPP pattern")


def dpp(instruction: Instruction, source: Reader) -> tuple[Reader, Reader]:
    """Readers of the shuffled first source, and of which lanes are written."""
    lanes, zero_fills = _dpp_sources(instruction), instruction.flag("bound_ctrl")
    rows, banks = instruction.number("row_mask", 15), instruction.number("bank_mask", 15)
    enabled = (rows >> LANE // 16 & banks >> _COLUMN // 4 & 1).astype(bool)

    def has_source(wave: Wave) -> np.ndarray:
        return (lanes >= 0) & wave.active[lanes]

    return (
        lambda wave: source(wave)[lanes] * has_source(wave),
        lambda wave: enabled if zero_fills else enabled & has_source(wave),
    )


def _read_lane(instruction: Instruction) -> Step:
    target, source, *lane = instruction.operands
    chosen = scalar_reader(lane[0]) if lane else lambda wave: int(wave.active.argmax())
    return lambda wave: wave.set_scalar(
        target.first, 1, int(wave.vgprs[source.first, chosen(wave) % wave.group.lanes])
    )


def _write_lane(instruction: Instruction) -> Step:
    target, value, lane = instruction.operands[0], *map(scalar_reader, instruction.operands[1:])

    def step(wave: Wave) -> None:
        wave.vgprs[target.first, lane(wave) % wave.group.lanes] = value(wave)

    return step


def _swap_rows(width: int, instruction: Instruction) -> Step:
    """Swap the first register's odd runs of `width` lanes with the second's even ones."""
    first, second = (operand.first for operand in instruction.operands)
    odd = LANE & width != 0

    def step(wave: Wave) -> None:
        a, b = wave.vgprs[[first, second]]
        wave.set_vector(first, np.where(odd, b[LANE ^ width], a))
        wave.set_vector(second, np.where(odd, b, a[LANE ^ width]))

    return step


def _select_in_row(across: int, instruction: Instruction) -> Step:
    """Each lane reads the one that its four bits of two scalars name, in its row or the other."""
    target, source = (operand.first for operand in instruction.operands[:2])
    low, high = map(scalar_reader, instruction.operands[2:])
    reads_inactive = instruction.numbers("op_sel")[0]

    def step(wave: Wave) -> None:
        selects = np.array([low(wave), high(wave)])[_COLUMN // 8] >> _COLUMN % 8 * 4 & 15
        lanes = _ROW ^ across | selects
        if not (reads_inactive or wave.active[lanes][wave.active].all()):
            raise unknown("reading an inactive lane")
        wave.set_vector(target, wave.vgprs[source][lanes])

    return step


def _swap(instruction: Instruction) -> Step:
    first, second = (operand.first for operand in instruction.operands)

    def step(wave: Wave) -> None:
        a, b = wave.vgprs[[first, second]]
        wave.set_vector(first, b)
        wave.set_vector(second, a)

    return step


def _permute(instruction: Instruction) -> Step:
    """These use the LDS unit, and so its counter, but none of its memory."""
    target, offset = instruction.take_load_destination(), instruction.number("offset")
    address, source = (bits_reader(operand, "u32") for operand in instruction.operands)
    gathers = instruction.opcode == "ds_bpermute_b32"

    def step(wave: Wave) -> None:
        lanes = (address(wave) + offset) // 4 % wave.group.lanes
        values = source(wave) * wave.active
        if gathers:
            result = values[lanes]
        else:
            result = np.zeros(LANES, np.uint32)
            result[lanes[wave.active]] = values[wave.active]
        wave.issue("lds", Operation(target.registers))
        wave.set_vector(target.first, result)

    return step


def _swizzle_sources(pattern: str) -> np.ndarray:
    mode, *settings = re.findall(r"\w+", pattern.removeprefix("swizzle"))
    if mode == "SWAP":
        return LANE ^ int(settings[0])
    if mode == "REVERSE":
        return LANE ^ int(settings[0]) - 1
    if mode == "BROADCAST":
        return LANE & -int(settings[0]) | int(settings[1])
    if mode == "QUAD_PERM":
        return LANE & ~3 | np.array(settings, int)[LANE & 3]
    if mode == "BITMASK_PERM":  # each of five bits is cleared, set, preserved or inverted
        keep, flip = (
            sum(16 >> bit for bit, action in enumerate(settings[0]) if action in actions)
            for actions in ("pi", "1i")
        )
        return LANE & (32 | keep) ^ flip
    raise unknown(pattern)


def _swizzle(instruction: Instruction) -> Step:
    target, source = instruction.take_load_destination(), instruction.operands[0].first
    lanes = _swizzle_sources(instruction.modifiers.pop("offset", "0"))

    def step(wave: Wave) -> None:
        wave.issue("lds", Operation(target.registers))
        wave.set_vector(target.first, (wave.vgprs[source] * wave.active)[lanes])

    return step


DECODERS: dict[str, Decoder] = {
    "v_readlane_b32": _read_lane,
    "v_readfirstlane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    "v_swap_b32": _swap,
    "v_permlane16_swap_b32": partial(_swap_rows, 16),
    "v_permlane32_swap_b32": partial(_swap_rows, 32),
    "v_permlane16_b32": partial(_select_in_row, 0),
    "v_permlanex16_b32": partial(_select_in_row, 16),
    "ds_bpermute_b32": _permute,
    "ds_permute_b32": _permute,
    "ds_swizzle_b32": _swizzle,
}
