"""FP8 arithmetic inside kernels, with or without the hardware for it.

`FP8` names the type. Without `NATIVE` support its values travel as uint8 and are converted here:
a few integer operations, where Triton's own emulation takes thousands of instructions a tile.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from ..runtime.libraries import triton_interprets

# Triton's interpreter rounds to FP8 and bf16 wrongly, and its fma rounds twice.
INTERPRETED = tl.constexpr(triton_interprets())


@triton.jit
def widen(byte: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Convert e4m3 bytes to fp16, exactly: align the fields, then correct the exponent bias."""
    bits = (byte.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
    return bits.to(tl.float16, bitcast=True) * (256.0 if FP8 == "float8_e4m3fn" else 128.0)


@triton.jit
def scale_value(scale: tl.tensor) -> tl.tensor:
    """Return fp32 scales as they are, and e8m0 bytes as fp32."""
    if scale.dtype == tl.uint8:
        byte = scale.to(tl.int32)
        is_extreme = (byte + 1) & 0xFE == 0  # 2^-127 and NaN both have the mantissa's top bit
        return (byte << 23 | tl.where(is_extreme, 1 << 22, 0)).to(tl.float32, bitcast=True)
    else:
        return scale


@triton.jit
def _encode(value: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Convert fp32 within the type's range to e4m3 bytes, rounding to nearest even."""
    BIAS: tl.constexpr = 7 if FP8 == "float8_e4m3fn" else 8
    size = tl.abs(value)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 128 - BIAS)
    # Beside 2^(exponent + 20), one fp32 ulp is one FP8 step: the adder rounds, the low bits count.
    anchor = (exponent + 20) << 23
    steps = (size + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
    byte = ((exponent - (128 - BIAS)) << 3) + steps
    sign = (value.to(tl.int32, bitcast=True) >> 24) & 0x80
    if FP8 == "float8_e4m3fnuz":  # it has no -0: that byte is its NaN
        sign = tl.where(byte == 0, 0, sign)
    return (byte | sign).to(tl.uint8)


@triton.jit
def quantize_rows(
    x: tl.tensor, FP8: tl.constexpr, NATIVE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Quantise each row of a [rows, 128] tile: its FP8 values and its scale."""
    LIMIT: tl.constexpr = 448.0 if FP8 == "float8_e4m3fn" else 224.0
    x = x.to(tl.float32)
    # As integers, NaN is the largest magnitude, so it reaches the scale and is not dropped.
    peak = tl.max(tl.abs(x).to(tl.int32, bitcast=True), 1)
    peak = tl.maximum(peak, 0x2EDBE6FF).to(tl.float32, bitcast=True)  # at least 1e-10
    scale = _divide(peak, LIMIT)
    inverse = 1.0 / scale if not INTERPRETED and is_hip() else _divide(1.0, scale)  # AMD's is exact
    value = x * inverse[:, None]  # as aiter and vLLM do: x / scale breaks ties apart

    if NATIVE and not INTERPRETED:
        q = value.to(tl.float8e4nv if FP8 == "float8_e4m3fn" else tl.float8e4b8)
    else:
        q = _encode(value, FP8)
        if NATIVE:
            q = q.to(tl.float8e4nv if FP8 == "float8_e4m3fn" else tl.float8e4b8, bitcast=True)
    return q, scale


@triton.jit
def _divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Return x / y, correctly rounded: the fast quotient, corrected by its exact remainder."""
    if INTERPRETED:
        return x / y
    else:
        reciprocal = 1.0 / y
        guess = x * reciprocal
        return tl.fma(tl.fma(-guess, y, x), reciprocal, guess)


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert fp32 to an output type, rounding to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return value.to(dtype)


@triton.jit
def dot_16_bit(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Return acc + a @ b, for bf16 or fp16 operands."""
    if INTERPRETED:  # the interpreter would multiply bf16's bits as integers
        return tl.dot(a.to(tl.float32), b.to(tl.float32), acc)
    else:
        return tl.dot(a, b, acc)
