"""The K loop for four-bit weights as checkpoints pack them, with 16-bit activations.

Its speed is set by the instructions that it takes to turn a weight into a 16-bit float. So values
are decoded two at a time, in the halves of a 32-bit word, in the registers that feed the matrix
unit. `DECODE` says what the GPU offers for that:

    "bf16"    multiplication of bf16 pairs (NVIDIA)
    "fp16"    `fp16_pairs`; what is to be bf16 is then scaled as with "fp32" (RDNA)
    "fp32"    no bf16 arithmetic: values are scaled in fp32 and cut to bf16 (CDNA, the interpreter)
    "scaled"  an instruction that converts and scales MXFP4, by `tl.dot_scaled` (gfx950)
    "convert" that instruction by itself, which only `shuffled_mxfp4` uses

bf16 holds any e2m1 value times any scale exactly. An INT4 value times its scale is rounded to the
activations' type, to nearest even, as compressed-tensors rounds it.
"""

import triton
import triton.language as tl

from ..fp8 import dot_16_bit, narrow, widen
from ..operands import Matrix, Rows
from ..tiles import deal_to_lanes, lanes_to_rows, load_indices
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
    """Return the values that `decode_int4` does, for a scale of the activations' type."""
    if scale.dtype == tl.float16:
        return _halves(int4_pairs(word, zero, scale), tl.float16)
    else:  # 2^16 + 1 times a bf16 scale is exact, so scaling and rounding take two fmas in all
        steps = _halves(int4_pairs(word, zero, None), tl.float16).to(tl.float32)
        scales = _for_each_value(scale, scale).to(tl.float32)
        return _cut_to_bf16(tl.fma(steps, scales * -65536.0, tl.fma(steps, scales * 65537.0, 0.0)))


@triton.jit
def decode_int4(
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
def decode_fp4(
    word: tl.tensor,
    scale: tl.tensor,
    FORMAT: tl.constexpr,
    SMALL_SCALES: tl.constexpr,
    DECODE: tl.constexpr,
) -> tl.tensor:
    """Return the weights in bf16.

    Where a scale has room for the power of two that the values lack, one product applies both.
    """
    if DECODE == "bf16":
        values = _unpack(word, FORMAT, tl.bfloat16)
        if FORMAT == "nvfp4":  # e4m3 is lined up with bf16 in the same way, and lacks 2^120
            bits = scale.to(tl.int8, bitcast=True).to(tl.int32) << 4 & 0x87F0
            factor = _times(_times(_as_half(bits, tl.bfloat16), 2.0**120), 2.0 ** (126 - HEADROOM))
        elif SMALL_SCALES:
            factor = _as_half(
                tl.minimum(scale.to(tl.int32) + (126 - HEADROOM), 255) << 7, tl.bfloat16
            )
        else:
            values = _times(values, 2.0**126)
            factor = _as_half(tl.maximum(scale.to(tl.int32) << 7, 0x40), tl.bfloat16)  # 2^-127
        return _multiply(values, factor)
    else:
        if DECODE == "fp16":
            values = _halves(fp4_pairs(word), tl.float16)
        else:
            values = _unpack(word, FORMAT, tl.float16)
        if FORMAT == "nvfp4":
            factor = widen(scale, "float8_e4m3fn").to(tl.float32) * 2.0**14
        elif SMALL_SCALES:
            factor = (tl.minimum(scale.to(tl.int32) + 14, 255) << 23).to(tl.float32, bitcast=True)
        else:
            values = _times(values, 2.0**14)
            factor = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        return _cut_to_bf16(_multiply(values.to(tl.float32), factor))


@triton.jit
def as_words(
    tile: tl.tensor, WORDS: tl.constexpr, BY_LANE: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """Return a tile from `load_indices` as [BLOCK_N, WORDS], with each element repeated to fit."""
    REPEATS: tl.constexpr = T.BLOCK_N * WORDS // tile.numel
    if REPEATS > 1:
        tile = tl.broadcast_to(tile[:, :, None], tile.shape[0], tile.shape[1], REPEATS)
    if BY_LANE:
        tile = lanes_to_rows(tile, T.BLOCK_N, 4, T.MMA_WARPS)
    return tile.reshape(T.BLOCK_N, WORDS)


@triton.jit
def _dot(
    x: tl.tensor, w: tl.tensor, scale: tl.tensor, acc: tl.tensor, WEIGHT_LEFT: tl.constexpr
) -> tl.tensor:
    """Add the product of x and w, which is decoded already if `scale` is None."""
    if scale is None:
        return dot_16_bit(w, x.T, acc) if WEIGHT_LEFT else dot_16_bit(x, w.T, acc)
    elif WEIGHT_LEFT:
        return tl.dot_scaled(w, scale, "e2m1", x.T, None, "bf16", acc, fast_math=True)
    else:
        return tl.dot_scaled(x, None, "bf16", w.T, scale, "e2m1", acc, fast_math=True)


@triton.jit
def add_product(
    x: tl.tensor, w: tl.tensor, scale: tl.tensor, acc: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    """Add the product of x and w as `_dot` does. FP4 is decoded to bf16 even for fp16 x."""
    if T.FORMAT != "int4" and x.dtype == tl.float16:  # it is the sum of two bf16 values, exactly
        high = narrow(x.to(tl.float32), tl.bfloat16)
        acc = _dot(high, w, scale, acc, T.WEIGHT_LEFT)
        x = narrow(x.to(tl.float32) - high.to(tl.float32), tl.bfloat16)
    return _dot(x, w, scale, acc, T.WEIGHT_LEFT)


@triton.jit
def four_bit_rows(T: tl.constexpr) -> tl.tensor:
    """Return the tile's rows, in the order and shape in which they are loaded."""
    UNIT: tl.constexpr = T.BLOCK_K & -T.BLOCK_K
    BY_LANE: tl.constexpr = T.SHUFFLED or T.MMA_WARPS > 0 or (T.CDNA and T.DECODE != "scaled")
    return load_indices(T.BLOCK_N, UNIT, UNIT, BY_LANE, T.MMA_WARPS)[0]


@triton.jit
def _load_groups(
    ptr: tl.tensor, offsets: tl.tensor, live: tl.tensor, BY_LANE: tl.constexpr
) -> tl.tensor:
    """Load scales or zero points. `BY_LANE`, each lane loads its own, and none is dealt out."""
    return tl.load(tl.max_contiguous(ptr + offsets, (1, 1)) if BY_LANE else ptr + offsets, live, 0)


@triton.jit
def _add_decoded(
    x: tl.tensor,
    words: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,  # or None
    acc: tl.tensor,
    DECODING: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Add the product of x and the weights in `words`, each of which has its scale and zero."""
    if T.FORMAT != "int4":
        w = decode_fp4(words, scale, T.FORMAT, T.SMALL_SCALES, T.DECODE)
    elif T.DECODE == "fp16" and scale.dtype == x.dtype:
        w = _decode_int4_in_pairs(words, scale, zero)
    else:
        w = decode_int4(words, scale, zero, x.dtype, DECODING)
    if DECODING == "bf16":  # the pairs stay packed, and x follows
        x = x.reshape(x.shape[0], words.shape[1], 2, 4).permute(0, 1, 3, 2)
    else:
        w = w.permute(0, 1, 4, 2, 3)
    return add_product(deal_to_lanes(x, T.LANE), deal_to_lanes(w, T.LANE), None, acc, T)


@triton.jit
def four_bit_tile(
    x: Rows,
    w: Matrix,
    n0: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    K: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Return x @ W[n0 : n0 + columns].T over steps `first` to `last` of BLOCK_K, in fp32.

    A step is any multiple of 128. It issues all of its loads, each a power of two wide, at once.
    """
    BLOCK_M: tl.constexpr = x.offsets.shape[0]
    DTYPE: tl.constexpr = x.ptr.dtype.element_ty
    BOTH_BF16: tl.constexpr = DTYPE == tl.bfloat16 and w.scale_ptr.dtype.element_ty == tl.bfloat16
    DECODING: tl.constexpr = "fp32" if T.FORMAT == "int4" and not BOTH_BF16 else T.DECODE
    PACKED: tl.constexpr = 2 if T.DECODE == "scaled" else 8  # values to an element of w
    UNIT: tl.constexpr = T.BLOCK_K & -T.BLOCK_K
    DEPTH: tl.constexpr = T.BLOCK_K // UNIT
    WORDS: tl.constexpr = UNIT // PACKED
    GROUPS: tl.constexpr = UNIT // T.GROUP
    BY_LANE: tl.constexpr = T.MMA_WARPS > 0 or (T.CDNA and T.DECODE != "scaled")
    OWN: tl.constexpr = T.MMA_WARPS > 0 or T.DECODE == "fp16"
    # NVIDIA prefetches no load of under 4 bytes a thread. So by lane, scales are loaded a step
    # ahead here, and otherwise byte scales are read twice.
    AHEAD: tl.constexpr = T.MMA_WARPS > 0 and T.STAGES > 1 and DEPTH == 1
    TWICE: tl.constexpr = T.FORMAT != "int4" and T.DECODE == "bf16" and not BY_LANE
    PER_SCALE: tl.constexpr = 16 if TWICE else min(T.GROUP, 32)
    CACHING: tl.constexpr = ".cg" if T.CDNA and BLOCK_M <= 16 else ""  # non-temporal, for decode
    # AMD waits for loads in order, and x has to pass through LDS. NVIDIA gains if x comes last.
    X_FIRST: tl.constexpr = T.DECODE != "bf16"
    k = tl.arange(0, UNIT)[None, :]
    row, word = load_indices(T.BLOCK_N, UNIT, WORDS, BY_LANE, T.MMA_WARPS)
    stride, live = K // PACKED if w.stride is None else w.stride, row < columns
    w_ptr, w_offsets = w.ptr + n0.to(tl.int64) * stride, row * stride + word
    group = load_indices(T.BLOCK_N, UNIT, UNIT // PER_SCALE, BY_LANE, T.MMA_WARPS)[1]
    group = group * PER_SCALE // T.GROUP
    scale_ptr, scale_step = w.scale_ptr + n0 * w.scale_stride_n, GROUPS * w.scale_stride_k
    scale_offsets = row * w.scale_stride_n + group * w.scale_stride_k
    if w.zeros is not None:  # each row loads the word that it shares with seven others
        zero_row, zero_step = (
            w.zeros.first_row + (n0 + row) * w.zeros.row_step,
            GROUPS * w.zeros.stride,
        )
        zero_offsets, zero_shift = (zero_row >> 3) + group * w.zeros.stride, (zero_row & 7) * 4
    if AHEAD:
        inside = live & (group < K // T.GROUP - first * GROUPS)
        next_scale = _load_groups(scale_ptr + first * scale_step, scale_offsets, inside, OWN)
        if w.zeros is not None:
            next_zero = _load_groups(w.zeros.ptr + first * zero_step, zero_offsets, inside, OWN)

    acc = tl.zeros((T.BLOCK_N, BLOCK_M) if T.WEIGHT_LEFT else (BLOCK_M, T.BLOCK_N), tl.float32)
    for step in tl.range(first, last, num_stages=T.STAGES):
        loaded = ()  # type: tuple
        for i in tl.static_range(DEPTH):
            unit = step * DEPTH + i
            left = K - unit * UNIT if K % T.BLOCK_K else UNIT
            words = K // PACKED - unit * WORDS if K % T.BLOCK_K else WORDS
            a_ptrs = x.ptr + unit * UNIT + (x.offsets[:, None] + k)
            a_live = x.live[:, None] & (k < left)
            if X_FIRST:
                a = tl.load(a_ptrs, a_live, 0.0)
            b_ptrs = w_ptr + unit * WORDS + w_offsets
            b = tl.load(b_ptrs, live & (word < words), 0, cache_modifier=CACHING)

            if AHEAD:
                unit, left = unit + 1, K - (unit + 1) * UNIT
            inside = live & (group < left // T.GROUP)
            scale = _load_groups(scale_ptr + unit * scale_step, scale_offsets, inside, OWN)
            zero = 0  # type: tl.tensor  # unread, if there are none: a tuple cannot hold None
            if w.zeros is not None:
                zero = _load_groups(w.zeros.ptr + unit * zero_step, zero_offsets, inside, OWN)
            if AHEAD:
                scale, next_scale = next_scale, scale
                if w.zeros is not None:
                    zero, next_zero = next_zero, zero
            loaded += ((a if X_FIRST else tl.load(a_ptrs, a_live, 0.0), b, scale, zero),)

        for i in tl.static_range(DEPTH):
            a, b, scale, zero = loaded[i]
            if T.DECODE == "scaled":
                acc = add_product(a, b, scale, acc, T)
            else:
                b, scale = as_words(b, WORDS, BY_LANE, T), as_words(scale, WORDS, BY_LANE, T)
                zero = (
                    None
                    if w.zeros is None
                    else as_words(zero >> zero_shift & 15, WORDS, BY_LANE, T)
                )
                acc = _add_decoded(a, b, scale, zero, acc, DECODING, T)

    if DECODING == "bf16" and (T.FORMAT != "mxfp4" or T.SMALL_SCALES):
        acc *= 2.0**HEADROOM
    if w.global_scale is not None:
        acc *= w.global_scale
    return acc.T if T.WEIGHT_LEFT else acc
