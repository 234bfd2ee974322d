"""Conversions between number formats."""

from __future__ import annotations

from functools import partial

import numpy as np

from ..assembly import Instruction
from ..wave import Wave
from .encodings import lanewise
from .formats import FP4, FP8, from_e8m0, to_bf16, to_fp8
from .operands import TYPES, Decoder, Reader, Step, half, reader, writer


def to_integer(kind: type[np.integer], values: np.ndarray) -> np.ndarray:
    limits = np.iinfo(kind)
    return np.nan_to_num(values.astype(np.float64)).clip(limits.min, limits.max)


def _pair(kind: str, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Two values side by side, in one register or, for fp32, in two."""
    low, high = TYPES[kind].to_bits(low), TYPES[kind].to_bits(high)
    return high.astype(np.uint64) << TYPES[kind].bits | low


def _f16_toward_zero(values: np.ndarray) -> np.ndarray:
    nearest = values.astype(np.float16)
    return np.where(np.abs(nearest) > np.abs(values), np.nextafter(nearest, np.float16(0)), nearest)


def _scale(instruction: Instruction) -> Reader:
    """A scaled conversion's last operand, of which only the exponent counts."""
    if "scalef32" not in instruction.opcode:
        return lambda wave: np.ones(1)
    bits = reader(instruction.operands[-1], "u32")
    return lambda wave: from_e8m0(bits(wave) >> 23 & 0xFF)


def _pack_fp8(instruction: Instruction) -> Step:
    target, *sources = instruction.operands
    low, high = (reader(source, "f32") for source in sources[:2])
    scale, arch = _scale(instruction), instruction.arch
    write = writer(
        target, "u16", half(instruction.numbers("op_sel")[len(sources)]), "UNUSED_PRESERVE"
    )

    def step(wave: Wave) -> None:
        codes = to_fp8(np.array([low(wave), high(wave)]) / scale(wave), arch, wave.saturates)
        write(wave, codes[0] | codes[1] << 8)

    return step


def _unpack_scaled(kind: str, bits: int, instruction: Instruction) -> Step:
    """Two FP8 or FP4 values, from the part of a register that `op_sel` numbers, times a scale."""
    target, source, _ = instruction.operands
    table, selects = FP4 if bits == 4 else FP8[instruction.arch], instruction.numbers("op_sel")
    part = selects[0] + 2 * selects[1]
    codes, scale = reader(source, "u32", (2 * bits * part, 2 * bits)), _scale(instruction)
    write = writer(target, "u64" if kind == "f32" else "u32")

    def step(wave: Wave) -> None:
        high, low = np.divmod(codes(wave), 1 << bits)
        write(wave, _pair(kind, table[low] * scale(wave), table[high] * scale(wave)))

    return step


def _unpack_fp8(instruction: Instruction) -> Step:
    table = FP8[instruction.arch]
    if instruction.opcode == "v_cvt_f32_fp8":
        return lanewise("f32 <- u32", lambda codes: table[codes & 0xFF])(instruction)
    return lanewise("u64 <- u16", lambda c: _pair("f32", table[c & 0xFF], table[c >> 8]))(
        instruction
    )


_SOURCES = {"f32": "u32 i32 f16 bf16", "f16": "u16 i16 f32", "u32": "u16", "i32": "i16"}
DECODERS: dict[str, Decoder] = {
    **{
        f"v_cvt_{result}_{source}": lanewise(f"{result} <- {source}", np.asarray)
        for result, sources in _SOURCES.items()
        for source in sources.split()
    },
    **{
        f"v_cvt_f32_ubyte{i}": lanewise("f32 <- u32", lambda a, i=i: a >> 8 * i & 255)
        for i in range(4)
    },
    "v_cvt_off_f32_i4": lanewise("f32 <- i32", lambda a: (a << 28 >> 28) / 16),
    "v_cvt_u32_f32": lanewise("u32 <- f32", partial(to_integer, np.uint32)),
    "v_cvt_i32_f32": lanewise("i32 <- f32", partial(to_integer, np.int32)),
    "v_pack_b32_f16": lanewise("u32 <- f16 f16", partial(_pair, "f16"), op_sel=True),
    "v_cvt_pk_f16_f32": lanewise("u32 <- f32 f32", partial(_pair, "f16")),
    "v_cvt_pk_bf16_f32": lanewise("u32 <- f32 f32", lambda a, b: to_bf16(a) | to_bf16(b) << 16),
    "v_cvt_pkrtz_f16_f32": lanewise(
        "u32 <- f32 f32", lambda a, b: _pair("f16", _f16_toward_zero(a), _f16_toward_zero(b))
    ),
    "v_cvt_f32_fp8": _unpack_fp8,
    "v_cvt_pk_f32_fp8": _unpack_fp8,
    "v_cvt_pk_fp8_f32": _pack_fp8,
    "v_cvt_scalef32_pk_fp8_f32": _pack_fp8,
    **{
        f"v_cvt_scalef32_pk_{kind}_fp{bits}": partial(_unpack_scaled, kind, bits)
        for kind in ("f32", "f16", "bf16")
        for bits in (4, 8)
    },
}
