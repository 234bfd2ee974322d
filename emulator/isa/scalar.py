"""The scalar unit's arithmetic, on Python integers, and its loads."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ..assembly import EXEC, Instruction, Operand
from ..wave import Operation, Wave
from .operands import Decoder, Step, scalar_reader

Function = Callable[..., int]
ScalarReader = Callable[[Wave], int]
SetsScc = Callable[..., bool] | None  # from the result before it is cut to size, and the inputs


def _nonzero(bits: int) -> SetsScc:
    return lambda result, *_: result % (1 << bits) != 0


def _carries(result: int, *_: int) -> bool:
    return not 0 <= result < 1 << 32


def _overflows(result: int, *_: int) -> bool:
    return not -(1 << 31) <= result < 1 << 31


def _arithmetic(kinds: str, function: Function, sets_scc: SetsScc = None) -> Decoder:
    """`kinds` has each input's type. An input is the next source operand, but for "scc", for a
    type marked "=", which is the destination's old value, and for "k", a signed 16-bit constant."""

    def decode(instruction: Instruction) -> Step:
        target, sources = instruction.operands[0], iter(instruction.operands[1:])
        readers = [_input(kind, instruction, sources) for kind in kinds.split()]

        def step(wave: Wave) -> None:
            inputs = [read(wave) for read in readers]
            result = function(*inputs)
            wave.set_scalar(target.first, target.count, result)
            if sets_scc:
                wave.scc = sets_scc(result, *inputs)

        return step

    return decode


def _input(kind: str, instruction: Instruction, sources: Iterator[Operand]) -> ScalarReader:
    if kind == "scc":
        return lambda wave: wave.scc
    if kind == "k":
        value = _signed(int(next(sources).text, 0), 16)
        return lambda wave: value
    if kind.startswith("="):
        return scalar_reader(instruction.operands[0], kind[1:])
    return scalar_reader(next(sources), kind)


def _signed(value: int, bits: int) -> int:
    sign = 1 << bits >> 1
    return (value % (1 << bits) ^ sign) - sign


def _bit_field(signed: bool, bits: int, value: int, field: int) -> int:
    value, width = value >> field % bits, field >> 16 & 0x7F
    return _signed(value, width) if signed else value % (1 << width)


def _compare(kinds: str, holds: Callable[[int, int], bool], instruction: Instruction) -> Step:
    sources = iter(instruction.operands)
    left, right = (_input(kind, instruction, sources) for kind in kinds.split())
    return lambda wave: setattr(wave, "scc", holds(left(wave), right(wave)))


def _save_exec(function: Function, instruction: Instruction) -> Step:
    target, source = instruction.operands[0], scalar_reader(instruction.operands[1], "u64")

    def step(wave: Wave) -> None:
        mask = function(source(wave), wave.exec)
        wave.set_scalar(target.first, target.count, wave.exec)
        wave.set_scalar(EXEC, target.count, mask)
        wave.scc = wave.exec != 0

    return step


def _load(instruction: Instruction) -> Step:
    target = instruction.take_load_destination()
    base, offset = instruction.operands
    read_base, read_offset = (
        scalar_reader(base, "u64"),
        scalar_reader(offset, "u32" if offset.count else "i32"),
    )
    fixed = instruction.number("offset")

    def step(wave: Wave) -> None:
        address = read_base(wave) + read_offset(wave) + fixed & ~3
        data = wave.group.memory.load(np.array([address]), 4 * target.count)
        wave.issue("scalar", Operation(target.registers))
        wave.set_scalar(target.first, target.count, int.from_bytes(data.tobytes(), "little"))

    return step


_LOGIC: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
_RELATIONS = {"lg": operator.ne} | {r: getattr(operator, r) for r in ("eq", "lt", "le", "gt", "ge")}


def _of_width(bits: int) -> dict[str, Decoder]:
    """The opcodes that exist for both 32 and 64 bits."""
    u, i, b, nonzero = f"u{bits}", f"i{bits}", f"b{bits}", _nonzero(bits)
    return {
        **{f"s_{name}_{b}": _arithmetic(f"{u} {u}", f, nonzero) for name, f in _LOGIC.items()},
        **{f"s_{name}_saveexec_{b}": partial(_save_exec, f) for name, f in _LOGIC.items()},
        f"s_mov_{b}": _arithmetic(u, int),
        f"s_not_{b}": _arithmetic(u, operator.invert, nonzero),
        f"s_brev_{b}": _arithmetic(u, lambda a: int(f"{a:0{bits}b}"[::-1], 2)),
        f"s_cselect_{b}": _arithmetic(f"{u} {u} scc", lambda a, b, scc: a if scc else b),
        f"s_lshl_{b}": _arithmetic(f"{u} u32", lambda a, n: a << n % bits, nonzero),
        f"s_lshr_{b}": _arithmetic(f"{u} u32", lambda a, n: a >> n % bits, nonzero),
        f"s_ashr_{i}": _arithmetic(f"{i} u32", lambda a, n: a >> n % bits, nonzero),
        f"s_bfe_{u}": _arithmetic(f"{u} u32", partial(_bit_field, False, bits), nonzero),
        f"s_bfe_{i}": _arithmetic(f"{i} u32", partial(_bit_field, True, bits), nonzero),
        f"s_bfm_{b}": _arithmetic("u32 u32", lambda n, at: (1 << n % bits) - 1 << at % bits),
        f"s_bcnt1_i32_{b}": _arithmetic(u, int.bit_count, nonzero),
        f"s_ff1_i32_{b}": _arithmetic(u, lambda a: (a & -a).bit_length() - 1),
        f"s_flbit_i32_{b}": _arithmetic(u, lambda a: bits - a.bit_length() if a else -1),
        f"s_bitset0_{b}": _arithmetic(f"={u} u32", lambda a, n: a & ~(1 << n % bits)),
        f"s_bitset1_{b}": _arithmetic(f"={u} u32", lambda a, n: a | 1 << n % bits),
        f"s_bitcmp0_{b}": partial(_compare, f"{u} u32", lambda a, n: a >> n % bits & 1 == 0),
        f"s_bitcmp1_{b}": partial(_compare, f"{u} u32", lambda a, n: a >> n % bits & 1 == 1),
    }


DECODERS: dict[str, Decoder] = {
    **_of_width(32),
    **_of_width(64),
    "s_movk_i32": _arithmetic("k", int),
    "s_add_u32": _arithmetic("u32 u32", operator.add, _carries),
    "s_add_i32": _arithmetic("i32 i32", operator.add, _overflows),
    "s_addk_i32": _arithmetic("=i32 k", operator.add, _overflows),
    "s_addc_u32": _arithmetic("u32 u32 scc", lambda a, b, carry: a + b + carry, _carries),
    "s_sub_u32": _arithmetic("u32 u32", operator.sub, _carries),
    "s_sub_i32": _arithmetic("i32 i32", operator.sub, _overflows),
    "s_subb_u32": _arithmetic("u32 u32 scc", lambda a, b, borrow: a - b - borrow, _carries),
    "s_mul_i32": _arithmetic("i32 i32", operator.mul),
    "s_add_nc_u64": _arithmetic("u64 u64", operator.add),
    "s_sub_nc_u64": _arithmetic("u64 u64", operator.sub),
    "s_mul_u64": _arithmetic("u64 u64", operator.mul),
    "s_mulk_i32": _arithmetic("=i32 k", operator.mul),
    "s_abs_i32": _arithmetic("i32", abs, _nonzero(32)),
    "s_sext_i32_i8": _arithmetic("u32", lambda a: _signed(a, 8)),
    "s_sext_i32_i16": _arithmetic("u32", lambda a: _signed(a, 16)),
    "s_pack_ll_b32_b16": _arithmetic("u32 u32", lambda a, b: a & 0xFFFF | b << 16),
    "s_pack_lh_b32_b16": _arithmetic("u32 u32", lambda a, b: a & 0xFFFF | b & ~0xFFFF),
    "s_pack_hl_b32_b16": _arithmetic("u32 u32", lambda a, b: a >> 16 | b << 16),
    "s_pack_hh_b32_b16": _arithmetic("u32 u32", lambda a, b: a >> 16 | b & ~0xFFFF),
    **{
        f"s_lshl{n}_add_u32": _arithmetic("u32 u32", lambda a, b, n=n: (a << n) + b, _carries)
        for n in range(1, 5)
    },
    **{f"s_load_dword{width}": _load for width in ("", "x2", "x3", "x4", "x8", "x16")},
}
for _kind in "i32", "u32":
    _both = f"{_kind} {_kind}"
    DECODERS[f"s_min_{_kind}"] = _arithmetic(_both, min, lambda _, a, b: a < b)
    DECODERS[f"s_max_{_kind}"] = _arithmetic(_both, max, lambda _, a, b: a > b)
    DECODERS[f"s_mul_hi_{_kind}"] = _arithmetic(_both, lambda a, b: a * b >> 32)
for _name, _holds in _RELATIONS.items():
    for _kind in "i32", "u32", "u64":
        DECODERS[f"s_cmp_{_name}_{_kind}"] = partial(_compare, f"{_kind} {_kind}", _holds)
    DECODERS[f"s_cmpk_{_name}_i32"] = partial(_compare, "i32 k", _holds)
    DECODERS[f"s_cmpk_{_name}_u32"] = partial(_compare, "u32 u32", _holds)
