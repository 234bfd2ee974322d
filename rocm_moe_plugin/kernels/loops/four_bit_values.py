"""Decoding four-bit weights to 16-bit floats, in the registers that feed the matrix unit.

These instructions set the K loop's speed, so values are decoded two at a time where they can be.
`DECODE` says what the GPU offers for that:

    "bf16"  multiplication of bf16 pairs (NVIDIA)
    "fp16"  `fp16_pairs`; what is to be bf16 is then scaled as with "fp32" (RDNA)
    "fp32"  no bf16 arithmetic: values are scaled in fp32 and cut to bf16 (gfx90a, the interpreter)
    "fp8"   as "fp32", but codes are placed in FP8 bytes, which convert in pairs (gfx942)
    "fp4"   also conversions from FP4, and rounding to bf16 (gfx950)

bf16 holds any e2m1 value times any scale exactly. An INT4 value times its scale is rounded to the
activations' type, to nearest even, as compressed-tensors rounds it.
"""

import triton
import triton.language as tl

from ..cdna_convert import fp4_to_fp32, fp8_to_fp32, mxfp4_to_bf16
from ..fp8 import widen
from .fp16_pairs import fp4_pairs, int4_pairs

# With "bf16" decoding, weights come out 2^HEADROOM too small, so that their scales have
# room for the power of two that subnormal values lack. The accumulator makes up for it.
HEADROOM = tl.constexpr(32)


@triton.jit
def _as_half(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return the 16-bit floats in the low halves of int32 `bits`."""
    return bits.to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def _times(tile: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    # By way of fp32: Triton rounds a bf16 constant to six decimal places.
    return tile * tl.full(tile.shape, FACTOR, tl.float32).to(tile.dtype)


@triton.jit
def _pair(
    word: tl.tensor, PAIR: tl.constexpr, FORMAT: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """Return values PAIR and PAIR + 4 of a word's eight, as two floats of type HALF in an int32.

    An INT4 code is only masked, and read as a subnormal: 16 times larger if PAIR is odd. An e2m1
    code has its exponent put at the bottom of the wider one, which leaves it 2^126 too small in
    bf16 and 2^14 in fp16.
    """
    SHIFT: tl.constexpr = 4 * (PAIR % 2)
    codes = (word >> 8 * (PAIR // 2)) & (0x000F000F << SHIFT)
    if FORMAT == "int4":
        return codes
    elif HALF == tl.bfloat16:  # the product is two copies: one places the sign, one the magnitude
        return codes * (0x1040 >> SHIFT) & -0x7E3F7E40  # 0x81C081C0
    else:  # by shifts, since AMD multiplies 32-bit integers at a quarter of the rate
        top = word << 12 - 4 * PAIR
        return top & -0x7FFF8000 | (top >> 3) & 0x0E000E00  # 0x80008000


@triton.jit
def _unpack(word: tl.tensor, FORMAT: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """Return [n, words, 2, 2, 2] of HALF, in which [..., a, b, c] is a word's value 2a + b + 4c."""
    even = tl.join(_pair(word, 0, FORMAT, HALF), _pair(word, 2, FORMAT, HALF))
    odd = tl.join(_pair(word, 1, FORMAT, HALF), _pair(word, 3, FORMAT, HALF))
    return _halves(tl.join(even, odd), HALF)


@triton.jit
def _halves(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return _as_half(tl.join(pairs, pairs >> 16), HALF)


@triton.jit
def _for_each_value(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Spread two numbers for each word over its even and odd values, in `_unpack`'s order.

    By joins, which are free: a broadcast would send the weights through LDS.
    """
    both = tl.join(tl.join(even, even), tl.join(odd, odd))
    return tl.join(both, both)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Return a * b + c, rounded once."""
    if a.dtype == tl.bfloat16:  # given one value at a time, ptxas swaps each pair's halves, twice
        return tl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, is_pure=True, pack=2
        )
    else:
        return tl.fma(a, b, c)


@triton.jit
def _multiply(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return _fma(values, _for_each_value(scale, scale), tl.zeros_like(values))


@triton.jit
def _cut_to_bf16(values: tl.tensor) -> tl.tensor:
    return _as_half(values.to(tl.int32, bitcast=True) >> 16, tl.bfloat16)


@triton.jit
def _decode_int4_in_pairs(word: tl.tensor, scale: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """Return the values that `_decode_int4` does, for a scale of the activations' type."""
    if scale.dtype == tl.float16:
        return _halves(int4_pairs(word, zero, scale), tl.float16)
    else:  # 2^16 + 1 times a bf16 scale is exact, so scaling and rounding take two fmas in all
        steps = _halves(int4_pairs(word, zero, None), tl.float16).to(tl.float32)
        scales = _for_each_value(scale, scale).to(tl.float32)
        return _cut_to_bf16(tl.fma(steps, scales * -65536.0, tl.fma(steps, scales * 65537.0, 0.0)))


@triton.jit
def _decode_int4_in_bytes(
    word: tl.tensor, scale: tl.tensor, zero: tl.tensor, DTYPE: tl.constexpr, DECODE: tl.constexpr
) -> tl.tensor:
    """Return the values that `_decode_int4` does. e4m3's first 16 values are evenly spaced."""
    CUTS: tl.constexpr = DECODE == "fp8" and DTYPE == tl.bfloat16
    scale = scale.to(tl.float32)
    slope = scale * (1024.0 if DECODE == "fp8" else 512.0)  # gfx942's FP8 is e4m3fnuz
    offset = scale * (-8.0 if zero is None else -zero.to(tl.float32))
    values = fp8_to_fp32(word & 0x0F0F0F0F, word >> 4 & 0x0F0F0F0F, slope, offset, CUTS)
    return _cut_to_bf16(values) if CUTS else values.to(DTYPE)


@triton.jit
def _decode_int4(
    word: tl.tensor, scale: tl.tensor, zero: tl.tensor, DTYPE: tl.constexpr, DECODE: tl.constexpr
) -> tl.tensor:
    """Return (code - zero) * scale, by an fma of the subnormal code that rounds only once.

    With no `zero` it is 8. Any other times the scale is inexact in bf16, which subtracts it first.
    """
    SLOPE: tl.constexpr = 2.0 ** (133 - HEADROOM) if DECODE == "bf16" else 2.0**24
    OFFSET: tl.constexpr = -(2.0 ** (3 - HEADROOM)) if DECODE == "bf16" else -8.0
    if DECODE == "bf16":
        codes = _unpack(word, "int4", tl.bfloat16)
    else:
        codes, scale = _unpack(word, "int4", tl.float16).to(tl.float32), scale.to(tl.float32)
    slope, offset = _times(scale, SLOPE), _times(scale, OFFSET)
    if zero is not None:
        if DECODE == "bf16":
            even, odd = (
                _as_half(zero | 0x8000, tl.bfloat16),
                _as_half(zero << 4 | 0x8000, tl.bfloat16),
            )
            codes = _fma(codes, tl.full(codes.shape, 1, tl.bfloat16), _for_each_value(even, odd))
            offset = tl.zeros_like(scale)
        else:
            offset = -zero.to(tl.float32) * scale
    slope = _for_each_value(slope, _times(scale, SLOPE / 16))
    values = _fma(codes, slope, _for_each_value(offset, offset))
    if DECODE == "bf16" or DTYPE == tl.float16:
        return values.to(DTYPE)
    else:  # round to bf16 by adding and subtracting 2^16 times the value
        return _cut_to_bf16(tl.fma(values, -65536.0, tl.fma(values, 65536.0, values)))


@triton.jit
def _decode_fp4_in_bf16(
    word: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr, SMALL_SCALES: tl.constexpr
) -> tl.tensor:
    """Return the weights. A scale with room for it takes the power of two that the values lack."""
    values = _unpack(word, FORMAT, tl.bfloat16)
    if FORMAT == "nvfp4":  # e4m3 is lined up with bf16 in the same way, and lacks 2^120
        bits = scale.to(tl.int8, bitcast=True).to(tl.int32) << 4 & 0x87F0
        factor = _times(_times(_as_half(bits, tl.bfloat16), 2.0**120), 2.0 ** (126 - HEADROOM))
    elif SMALL_SCALES:
        factor = _as_half(tl.minimum(scale.to(tl.int32) + (126 - HEADROOM), 255) << 7, tl.bfloat16)
    else:
        values = _times(values, 2.0**126)
        factor = _as_half(tl.maximum(scale.to(tl.int32) << 7, 0x40), tl.bfloat16)  # 2^-127
    return _multiply(values, factor)


@triton.jit
def _factor(scale: tl.tensor, FORMAT: tl.constexpr, POWER: tl.constexpr) -> tl.tensor:
    """Return FP4's scales times 2^POWER, in fp32."""
    if FORMAT == "nvfp4":
        return widen(scale, "float8_e4m3fn").to(tl.float32) * 2.0**POWER
    elif POWER:
        return (tl.minimum(scale.to(tl.int32) + POWER, 255) << 23).to(tl.float32, bitcast=True)
    else:
        return tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def _decode_fp4_in_bytes(
    word: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr, SMALL_SCALES: tl.constexpr
) -> tl.tensor:
    """Return the weights by way of e4m3fnuz, in which they are 2^7 too small, and -0 is NaN."""
    word &= ((word & 0x77777777) + 0x77777777) | 0x77777777  # a sign stays if its magnitude carries
    even = word << 4 & -0x7F7F7F80 | word << 2 & 0x1C1C1C1C  # 0x80808080
    odd = word & -0x7F7F7F80 | word >> 2 & 0x1C1C1C1C
    if FORMAT == "nvfp4" or SMALL_SCALES:
        return _cut_to_bf16(fp8_to_fp32(even, odd, _factor(scale, FORMAT, 7), 0.0, False))
    else:
        values = fp8_to_fp32(even, odd, 128.0, 0.0, False)
        return _cut_to_bf16(_multiply(values, _factor(scale, FORMAT, 0)))


@triton.jit
def _decode_fp4_in_fp16(
    word: tl.tensor,
    scale: tl.tensor,
    FORMAT: tl.constexpr,
    SMALL_SCALES: tl.constexpr,
    IN_PAIRS: tl.constexpr,
) -> tl.tensor:
    """Return the weights by way of fp16, in which they are 2^14 too small."""
    values = _halves(fp4_pairs(word), tl.float16) if IN_PAIRS else _unpack(word, FORMAT, tl.float16)
    if FORMAT == "nvfp4" or SMALL_SCALES:
        factor = _factor(scale, FORMAT, 14)
    else:
        values, factor = _times(values, 2.0**14), _factor(scale, FORMAT, 0)
    return _cut_to_bf16(_multiply(values.to(tl.float32), factor))


@triton.jit
def decode(
    word: tl.tensor,
    scale: tl.tensor,  # for each word
    zero: tl.tensor,  # likewise, or None
    DTYPE: tl.constexpr,  # the activations'. FP4 is decoded to bf16 whatever it is
    FORMAT: tl.constexpr,
    SMALL_SCALES: tl.constexpr,
    DECODE: tl.constexpr,
) -> tl.tensor:
    """Return the weights as [n, words, 2, 2, 2], where [..., a, b, c] is nibble 2a + b + 4c."""
    if FORMAT == "int4":
        if DECODE == "fp8" or DECODE == "fp4":
            return _decode_int4_in_bytes(word, scale, zero, DTYPE, DECODE)
        elif DECODE == "fp16" and scale.dtype == DTYPE:
            return _decode_int4_in_pairs(word, scale, zero)
        else:
            return _decode_int4(word, scale, zero, DTYPE, DECODE)
    elif DECODE == "fp4" and FORMAT == "mxfp4":
        return mxfp4_to_bf16(word, scale)
    elif DECODE == "fp4":
        return _cut_to_bf16(_multiply(fp4_to_fp32(word), _factor(scale, FORMAT, 0)))
    elif DECODE == "fp8":
        return _decode_fp4_in_bytes(word, scale, FORMAT, SMALL_SCALES)
    elif DECODE == "bf16":
        return _decode_fp4_in_bf16(word, scale, FORMAT, SMALL_SCALES)
    else:
        return _decode_fp4_in_fp16(word, scale, FORMAT, SMALL_SCALES, DECODE == "fp16")
