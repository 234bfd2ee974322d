"""The vector unit's arithmetic, logic and comparisons, as functions of 64-lane arrays."""

from __future__ import annotations

import operator
from functools import partial

import numpy as np

from ..assembly import Instruction
from ..wave import LANE, LANES, Wave
from .encodings import Function, half_reader, lanewise, packed
from .operands import TYPES, Decoder, Step, half, reader, writer

Lanes = np.ndarray
_BELOW = (1 << LANE.astype(np.uint64)) - 1  # for each lane, a mask of the lanes below it
UNARY_FLOATS: dict[str, Function] = {
    "rcp": np.reciprocal, "sqrt": np.sqrt, "rsq": lambda a: a.astype(np.float64) ** -0.5,
    "exp": lambda a: np.exp2(a, dtype=np.float64),
    "log": lambda a: np.log2(a, dtype=np.float64),
    "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rndne": np.rint,
}  # fmt: skip
_ORDERED = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
FLOAT_RELATIONS = _ORDERED | {"lg": lambda a, b: (a < b) | (a > b)}
FLOAT_RELATIONS |= {f"n{name}": lambda a, b, f=f: ~f(a, b) for name, f in FLOAT_RELATIONS.items()}
FLOAT_RELATIONS |= {"o": lambda a, b: (a == a) & (b == b), "u": lambda a, b: (a != a) | (b != b)}


def _same(kind: str, inputs: int, function: Function, *, op_sel: bool = False) -> Decoder:
    """An operation whose result and inputs are all of one type."""
    return lanewise(f"{kind} <- {' '.join([kind] * inputs)}", function, op_sel=op_sel)


def fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    return a.astype(np.float64) * b + c


def _mad(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    return a * b + c


def _shift_left(count: Lanes, a: Lanes) -> Lanes:
    return a << (count & 8 * a.itemsize - 1).astype(a.dtype)


def _shift_right(count: Lanes, a: Lanes) -> Lanes:
    return a >> (count & 8 * a.itemsize - 1).astype(a.dtype)


def _with_carry(total: Lanes) -> tuple[Lanes, Lanes]:
    return total, total >> 32 != 0


def _add(a: Lanes, b: Lanes, carry: Lanes | int = 0) -> tuple[Lanes, Lanes]:
    return _with_carry(a.astype(np.int64) + b + carry)


def _subtract(a: Lanes, b: Lanes, borrow: Lanes | int = 0) -> tuple[Lanes, Lanes]:
    return _with_carry(a.astype(np.int64) - b - borrow)


def _mad_64(a: Lanes, b: Lanes, c: Lanes) -> tuple[Lanes, Lanes]:
    total = a.astype(c.dtype) * b + c
    return total, total < c


def _bit_field(a: Lanes, low: Lanes, width: Lanes) -> Lanes:
    spare = (32 - (width & 31)).astype(a.dtype)
    return np.where(spare == 32, 0, _shift_right(low, a) << spare >> spare)


def _join(high: Lanes, low: Lanes) -> Lanes:
    return high.astype(np.uint64) << 32 | low


def _permute_bytes(high: Lanes, low: Lanes, selectors: Lanes) -> Lanes:
    """Selectors 0 to 7 take a byte, 8 to 11 an odd byte's sign, 12 gives 0, and the rest 0xFF."""
    choices = np.zeros((LANES, 14), np.uint8)
    choices[:, :8] = _join(high, low).view(np.uint8).reshape(LANES, 8)
    choices[:, 8:12], choices[:, 13] = (choices[:, 1:8:2] >> 7) * 0xFF, 0xFF
    chosen = np.minimum(selectors.view(np.uint8).reshape(LANES, 4), 13)
    return choices[LANE[:, None], chosen].view(np.uint32)[:, 0]


def _bits(a: Lanes) -> Lanes:
    """[lanes, 32], the lowest bit first."""
    return np.unpackbits(a.astype(np.uint32).view(np.uint8), bitorder="little").reshape(LANES, 32)


def _count_bits(a: Lanes, start: Lanes) -> Lanes:
    return _bits(a).sum(1) + start


def _truth_table(kind: str, instruction: Instruction) -> Step:
    table = instruction.number("bitop3")
    terms = [(row & 4, row & 2, row & 1) for row in range(8) if table >> row & 1]

    def apply(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        result = np.zeros_like(a)
        for in_a, in_b, in_c in terms:
            result |= (a if in_a else ~a) & (b if in_b else ~b) & (c if in_c else ~c)
        return result

    return _same(kind, 3, apply, op_sel=kind == "u16")(instruction)


def _median(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """With a NaN among them, it is the least of the others."""
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle == middle, middle, np.fmin(np.fmin(a, b), c))


def _is_of_class(a: Lanes, classes: Lanes) -> Lanes:
    """The classes are the two NaNs, then from -inf by normal, subnormal and zero up to +inf."""
    size = np.abs(a)
    rank = (size > 0).astype(np.int32) + (size >= np.finfo(a.dtype).tiny) + np.isinf(a)
    index = np.where(np.isnan(a), 1, np.where(np.signbit(a), 5 - rank, 6 + rank))
    return classes >> index & 1 != 0


def _mixed_fma(result_half: int | None, instruction: Instruction) -> Step:
    """An fp32 fma, each of whose inputs is fp32 or either half of a register as fp16."""
    target, *sources = instruction.operands
    halves, is_f16 = instruction.numbers("op_sel"), instruction.numbers("op_sel_hi")
    readers = [
        reader(source, "f16", half(halves[i])) if is_f16[i] else reader(source, "f32")
        for i, source in enumerate(sources)
    ]
    if result_half is None:
        write = writer(target, "f32")
    else:
        write = writer(target, "f16", half(result_half), "UNUSED_PRESERVE")
    return lambda wave: write(wave, fma(*(read(wave) for read in readers)))


def _move_pair(instruction: Instruction) -> Step:
    (target, *sources), selects = instruction.operands, instruction.numbers("op_sel")
    instruction.numbers("op_sel_hi")
    low, high = (half_reader(source, "u32", selects[i]) for i, source in enumerate(sources))

    def step(wave: Wave) -> None:
        wave.set_vector(target.first, np.array([low(wave), high(wave)]))

    return step


def _logic(bits: int) -> dict[str, Decoder]:
    u = f"u{bits}"
    return {
        f"v_cndmask_b{bits}": lanewise(f"{u} <- {u} {u} mask", lambda a, b, on: np.where(on, b, a)),
        f"v_not_b{bits}": _same(u, 1, np.invert),
        f"v_and_b{bits}": _same(u, 2, np.bitwise_and),
        f"v_or_b{bits}": _same(u, 2, np.bitwise_or),
        f"v_xor_b{bits}": _same(u, 2, np.bitwise_xor),
    }


def _moves_and_logic() -> dict[str, Decoder]:
    return {
        **{f"v_mov_b{n}": _same(f"u{n}", 1, np.asarray) for n in (16, 32, 64)},
        "v_pk_mov_b32": _move_pair,
        **{f"v_accvgpr_{way}_b32": _same("u32", 1, np.asarray) for way in ("read", "write", "mov")},
        **_logic(16),
        **_logic(32),
        "v_xor3_b32": _same("u32", 3, lambda a, b, c: a ^ b ^ c),
        "v_xnor_b32": _same("u32", 2, lambda a, b: ~(a ^ b)),
        "v_or3_b32": _same("u32", 3, lambda a, b, c: a | b | c),
        "v_and_or_b32": _same("u32", 3, lambda a, b, c: a & b | c),
        "v_lshl_or_b32": _same("u32", 3, lambda a, n, c: _shift_left(n, a) | c),
        "v_bitop3_b32": partial(_truth_table, "u32"),
        "v_bitop3_b16": partial(_truth_table, "u16"),
        "v_bfi_b32": _same("u32", 3, lambda mask, a, b: mask & a | ~mask & b),
        "v_bfe_u32": _same("u32", 3, _bit_field),
        "v_bfe_i32": _same("i32", 3, _bit_field),
        "v_bfm_b32": _same("u32", 2, lambda n, low: _shift_left(low, (1 << (n & 31)) - 1)),
        "v_bfrev_b32": _same("u32", 1, lambda a: _bits(a) @ (1 << np.arange(31, -1, -1))),
        "v_ffbh_u32": _same("u32", 1, lambda a: np.where(a, _bits(a)[:, ::-1].argmax(1), -1)),
        "v_ffbl_b32": _same("u32", 1, lambda a: np.where(a, _bits(a).argmax(1), -1)),
        "v_bcnt_u32_b32": _same("u32", 2, _count_bits),
        "v_mbcnt_lo_u32_b32": _same("u32", 2, lambda a, n: _count_bits(a & _BELOW, n)),
        "v_mbcnt_hi_u32_b32": _same("u32", 2, lambda a, n: _count_bits(a & _BELOW >> 32, n)),
        "v_perm_b32": _same("u32", 3, _permute_bytes),
        "v_alignbit_b32": _same("u32", 3, lambda a, b, n: _join(a, b) >> (n & 31)),
        "v_alignbyte_b32": _same("u32", 3, lambda a, b, n: _join(a, b) >> 8 * (n & 3)),
        **{f"v_lshlrev_b{n}": lanewise(f"u{n} <- u32 u{n}", _shift_left) for n in (16, 32, 64)},
        **{f"v_lshrrev_b{n}": lanewise(f"u{n} <- u32 u{n}", _shift_right) for n in (16, 32, 64)},
        **{f"v_ashrrev_i{n}": lanewise(f"i{n} <- u32 i{n}", _shift_right) for n in (16, 32, 64)},
        "v_pk_lshlrev_b16": packed("u16", _shift_left),
        "v_pk_lshrrev_b16": packed("u16", _shift_right),
        "v_pk_ashrrev_i16": packed("i16", _shift_right),
    }


def _integers() -> dict[str, Decoder]:
    carry_out, carry_through = "u32 mask <- u32 u32", "u32 mask <- u32 u32 mask"
    table: dict[str, Decoder] = {
        "v_add_co_u32": lanewise(carry_out, _add),
        "v_addc_co_u32": lanewise(carry_through, _add),
        "v_sub_co_u32": lanewise(carry_out, _subtract),
        "v_subb_co_u32": lanewise(carry_through, _subtract),
        "v_subrev_co_u32": lanewise(carry_out, lambda a, b: _subtract(b, a)),
        "v_subbrev_co_u32": lanewise(carry_through, lambda a, b, borrow: _subtract(b, a, borrow)),
        "v_add3_u32": _same("u32", 3, lambda a, b, c: a + b + c),
        "v_xad_u32": _same("u32", 3, lambda a, b, c: (a ^ b) + c),
        "v_add_lshl_u32": _same("u32", 3, lambda a, b, n: _shift_left(n, a + b)),
        "v_lshl_add_u32": _same("u32", 3, lambda a, n, c: _shift_left(n, a) + c),
        "v_lshl_add_u64": lanewise("u64 <- u64 u32 u64", lambda a, n, c: (a << (n & 7)) + c),
        "v_mul_lo_u32": _same("u32", 2, np.multiply),
        "v_mul_lo_u16": _same("u16", 2, np.multiply),
        "v_pk_mul_lo_u16": packed("u16", np.multiply),
        "v_mad_legacy_u16": _same("u16", 3, _mad),
    }
    for s in "ui":
        table |= {
            f"v_mul_hi_{s}32": _same(f"{s}32", 2, lambda a, b: a.astype(np.int64) * b >> 32),
            f"v_mul_{s}32_{s}24": lanewise(f"{s}32 <- {s}24 {s}24", np.multiply),
            f"v_mul_hi_{s}32_{s}24": lanewise(f"{s}32 <- {s}24 {s}24", lambda a, b: a * b >> 32),
            f"v_mad_{s}32_{s}24": lanewise(f"{s}32 <- {s}24 {s}24 {s}32", _mad),
            f"v_mad_{s}64_{s}32": lanewise(f"{s}64 mask <- {s}32 {s}32 {s}64", _mad_64),
            f"v_mad_{s}32_{s}16": lanewise(f"{s}32 <- {s}16 {s}16 {s}32", fma, op_sel=True),
            f"v_mad_{s}16": _same(f"{s}16", 3, _mad, op_sel=True),
            f"v_pk_mad_{s}16": packed(f"{s}16", _mad),
        }
    return table


def _floats() -> dict[str, Decoder]:
    table: dict[str, Decoder] = {
        "v_rcp_iflag_f32": _same("f32", 1, np.reciprocal),
        "v_fma_f32": _same("f32", 3, fma),
        "v_fmaak_f32": _same("f32", 3, fma),
        "v_fmamk_f32": _same("f32", 3, fma),
        "v_fmac_f32": lanewise("f32 <- f32 f32 =f32", fma),
        "v_fma_f16": _same("f16", 3, fma, op_sel=True),
        "v_fma_mix_f32": partial(_mixed_fma, None),
        "v_fma_mixlo_f16": partial(_mixed_fma, 0),
        "v_fma_mixhi_f16": partial(_mixed_fma, 1),
        "v_ldexp_f32": lanewise("f32 <- f32 i32", np.ldexp),
        "v_frexp_mant_f32": _same("f32", 1, lambda a: np.frexp(a)[0]),
        "v_frexp_exp_i32_f32": lanewise("i32 <- f32", lambda a: np.frexp(a)[1]),
        "v_maximum3_f32": _same("f32", 3, lambda a, b, c: np.maximum(np.maximum(a, b), c)),
        "v_minimum3_f32": _same("f32", 3, lambda a, b, c: np.minimum(np.minimum(a, b), c)),
        # The division sequence rounds correctly, so its last step gives the quotient outright.
        "v_div_scale_f32": lanewise("f32 mask <- f32 f32 f32", lambda a, *_: (a, LANE < 0)),
        "v_div_fmas_f32": _same("f32", 3, fma),
        "v_div_fixup_f32": _same("f32", 3, lambda _, divisor, dividend: dividend / divisor),
    }
    for kind in "f16", "f32":
        table |= {f"v_{name}_{kind}": _same(kind, 1, f) for name, f in UNARY_FLOATS.items()}
        table[f"v_mul_{kind}"] = _same(kind, 2, np.multiply)
        table[f"v_pk_mul_{kind}"] = packed(kind, np.multiply)
        table[f"v_pk_fma_{kind}"] = packed(kind, fma)
        table[f"v_cmp_class_{kind}"] = lanewise(f"mask <- {kind} u32", _is_of_class)
    return table | {"v_pk_add_f32": packed("f32", np.add)}


def _of_every_type() -> dict[str, Decoder]:
    binary: dict[str, Function] = {
        "add": np.add, "sub": np.subtract, "subrev": lambda a, b: b - a,
        "min": np.fmin, "max": np.fmax,
    }  # fmt: skip
    ternary: dict[str, Function] = {
        "min3": lambda a, b, c: np.fmin(np.fmin(a, b), c),
        "max3": lambda a, b, c: np.fmax(np.fmax(a, b), c),
        "med3": _median,
        "maxmin": lambda a, b, c: np.fmin(np.fmax(a, b), c),
        "minmax": lambda a, b, c: np.fmax(np.fmin(a, b), c),
    }
    table: dict[str, Decoder] = {}
    for kind in "u16", "i16", "f16", "u32", "i32", "f32":
        is_half = TYPES[kind].bits == 16
        table |= {f"v_{name}_{kind}": _same(kind, 2, f) for name, f in binary.items()}
        table |= {
            f"v_{name}_{kind}": _same(kind, 3, f, op_sel=is_half) for name, f in ternary.items()
        }
        if is_half:
            table |= {f"v_pk_{name}_{kind}": packed(kind, f) for name, f in binary.items()}
    return table


def _comparisons() -> dict[str, Decoder]:
    integers = _ORDERED | {"ne": operator.ne}
    return {
        f"v_cmp_{name}_{kind}": lanewise(f"mask <- {kind} {kind}", holds)
        for kind in ("u16", "i16", "f16", "u32", "i32", "f32", "u64", "i64")
        for name, holds in (FLOAT_RELATIONS if kind[0] == "f" else integers).items()
    }


DECODERS = _moves_and_logic() | _integers() | _floats() | _of_every_type() | _comparisons()
