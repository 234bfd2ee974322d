"""The K loop for four-bit weights, with 16-bit activations.

It reads them as checkpoints pack them, or in aiter's layouts. A lane's 16-byte load is 32 weights,
which it decodes in the registers that feed the matrix unit, so on CDNA none passes through LDS.
"""

import triton
import triton.language as tl

from ..flydsl_layout import columns_in_order, own_words, paired_rows, scale_offsets, word_offsets
from ..fp8 import dot_16_bit, narrow
from ..mx_layout import row_offsets, scale_group_offsets, scale_row_offsets, stored_rows
from ..operands import Matrix, Rows
from ..tiles import deal_to_lanes, lanes_to_rows, load_indices
from .four_bit_values import HEADROOM, decode


@triton.jit
def _indices(VALUES: tl.constexpr, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return `load_indices` for one of a step's loads, whose elements each stand for VALUES."""
    UNIT: tl.constexpr = T.BLOCK_K & -T.BLOCK_K
    BY_LANE: tl.constexpr = T.SHUFFLED or T.CDNA or T.MMA_WARPS > 0
    return load_indices(T.BLOCK_N, UNIT, UNIT // VALUES, BY_LANE, T.MMA_WARPS)


@triton.jit
def _as_words(tile: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Return a tile from `_indices` as [BLOCK_N, words], with each element repeated to fit."""
    WORDS: tl.constexpr = (T.BLOCK_K & -T.BLOCK_K) // 8
    REPEATS: tl.constexpr = T.BLOCK_N * WORDS // tile.numel
    if REPEATS > 1:
        tile = tl.broadcast_to(tile[:, :, None], tile.shape[0], tile.shape[1], REPEATS)
    if T.SHUFFLED or T.CDNA or T.MMA_WARPS > 0:
        tile = lanes_to_rows(tile, T.BLOCK_N, 4, T.MMA_WARPS)
    return tile.reshape(T.BLOCK_N, WORDS)


@triton.jit
def four_bit_rows(T: tl.constexpr) -> tl.tensor:
    """Return the tile's rows, in the order and shape in which they are loaded."""
    row = _indices(8, T)[0]
    return paired_rows(row, T) if T.LAYOUT == "flydsl" else row


@triton.jit
def _load_groups(ptr: tl.tensor, offsets: tl.tensor, live: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Load scales or zero points. On NVIDIA and RDNA, a lane's own, so that none is dealt out."""
    OWN: tl.constexpr = T.MMA_WARPS > 0 or T.DECODE == "fp16"
    return tl.load(tl.max_contiguous(ptr + offsets, (1, 1)) if OWN else ptr + offsets, live, 0)


@triton.jit
def _load_scales(
    ptr: tl.tensor,
    offsets: tl.tensor,
    group: tl.tensor,  # the first load's, where MX scales do not all move by the same amount
    step: tl.tensor,
    unit: tl.tensor,
    live: tl.tensor,
    T: tl.constexpr,
) -> tl.tensor:
    """Load the scales for a row's load number `unit`."""
    GROUPS: tl.constexpr = (T.BLOCK_K & -T.BLOCK_K) // T.GROUP
    if group is not None:
        return _load_groups(ptr, offsets + scale_group_offsets(group + unit * GROUPS), live, T)
    elif T.SHUFFLED and T.FORMAT == "mxfp4":
        return _load_groups(ptr + scale_group_offsets(unit * GROUPS), offsets, live, T)
    else:
        return _load_groups(ptr + unit * step, offsets, live, T)


@triton.jit
def _after_earlier_loads(x: tl.tensor) -> tl.tensor:
    """Return x, through an empty `asm` that the compiler moves no load across.

    Without it, CDNA waits for x and stores it to LDS before it asks for any weight.
    """
    return tl.inline_asm_elementwise("", "=v,0", [x], x.dtype, is_pure=False, pack=2)


@triton.jit
def _dot(x: tl.tensor, w: tl.tensor, acc: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return dot_16_bit(w, x.T, acc) if T.WEIGHT_LEFT else dot_16_bit(x, w.T, acc)


@triton.jit
def _add_product(
    x: tl.tensor, w: tl.tensor, acc: tl.tensor, KEEPS_PAIRS: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """Add the product of x and w, which is as `decode` returns it.

    A word's value 4i + 2j + k is at [j, k, i] or, in FlyDSL's layout, at [k, i, j].
    """
    if KEEPS_PAIRS and T.LAYOUT == "flydsl":  # the pairs stay packed, and x follows
        x = x.reshape(x.shape[0], w.shape[1], 4, 2).permute(0, 1, 3, 2)
    elif KEEPS_PAIRS:
        x = x.reshape(x.shape[0], w.shape[1], 2, 4).permute(0, 1, 3, 2)
    else:
        w = w.permute(0, 1, 3, 4, 2) if T.LAYOUT == "flydsl" else w.permute(0, 1, 4, 2, 3)
    x, w = deal_to_lanes(x, T.LANE), deal_to_lanes(w, T.LANE)
    if x.dtype != w.dtype:  # fp16 is the sum of two bf16 values, exactly
        high = narrow(x.to(tl.float32), tl.bfloat16)
        acc = _dot(high, w, acc, T)
        x = narrow(x.to(tl.float32) - high.to(tl.float32), tl.bfloat16)
    return _dot(x, w, acc, T)


@triton.jit
def four_bit_product(
    x: Rows,
    w: Matrix,  # with one pointer of each kind, or one for each of `four_bit_rows`
    n0: tl.tensor,  # likewise: the weight's rows are n0 + row
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,  # where in those rows the LENGTH values start: None, or at multiples of 32
    first: tl.tensor,
    last: tl.tensor,
    LENGTH: tl.constexpr,
    K: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Return the product of x's rows and a weight's, over steps `first` to `last`, in fp32.

    A step is any multiple of 128. It issues all of its loads, each a power of two wide, at once.
    """
    BLOCK_M: tl.constexpr = x.offsets.shape[0]
    DTYPE: tl.constexpr = x.ptr.dtype.element_ty
    IN_BF16: tl.constexpr = T.FORMAT != "int4" or (
        DTYPE == tl.bfloat16 and w.scale_ptr.dtype.element_ty == tl.bfloat16
    )
    DECODE: tl.constexpr = "fp32" if T.DECODE == "bf16" and not IN_BF16 else T.DECODE
    UNIT: tl.constexpr = T.BLOCK_K & -T.BLOCK_K
    DEPTH: tl.constexpr = T.BLOCK_K // UNIT
    GROUPS: tl.constexpr = UNIT // T.GROUP
    # NVIDIA prefetches no load of under 4 bytes a thread. So by lane, scales are loaded a step
    # ahead here, and otherwise byte scales are read twice.
    AHEAD: tl.constexpr = T.MMA_WARPS > 0 and T.STAGES > 1 and DEPTH == 1
    TWICE: tl.constexpr = T.FORMAT != "int4" and DECODE == "bf16" and T.MMA_WARPS == 0
    PER_SCALE: tl.constexpr = 16 if TWICE and not T.SHUFFLED else min(T.GROUP, 32)
    CACHING: tl.constexpr = ".cg" if T.CDNA and BLOCK_M <= 16 else ""  # non-temporal, for decode
    # AMD waits for loads in order, and x has to pass through LDS. NVIDIA gains if x comes last.
    X_FIRST: tl.constexpr = T.DECODE != "bf16"

    k, word = tl.arange(0, UNIT)[None, :], _indices(8, T)[1]
    group = _indices(PER_SCALE, T)[1] * PER_SCALE // T.GROUP
    skipped = 0 if start is None else start // T.GROUP  # groups
    WORD_STEP: tl.constexpr = UNIT // 8 * (16 if T.SHUFFLED else 1)
    w_ptr, scale_ptr, own_group = w.ptr, w.scale_ptr, None
    if T.LAYOUT == "flydsl":
        w_offsets = word_offsets(n0 + row, skipped + group, K) + tl.arange(0, 4)[None, :]
        to_scale, scale_step = scale_offsets(n0 + row, skipped + group, T), GROUPS * T.ROWS
    elif T.SHUFFLED:
        stored, scale_step = stored_rows(n0 + row, T), 0
        w_offsets = row_offsets(stored, K // 8, 4) + (skipped + group) * 64
        w_offsets += tl.arange(0, 4)[None, :]
        to_scale = scale_row_offsets(stored, K)
        if start is None or UNIT > 128:
            to_scale += scale_group_offsets(skipped + group)
        else:
            own_group = skipped + group
    else:
        stride = K // 8 if w.stride is None else w.stride
        w_ptr += n0.to(tl.int64) * stride + (0 if start is None else start // 8)
        scale_ptr += n0 * w.scale_stride_n + skipped * w.scale_stride_k
        w_offsets, scale_step = row * stride + word, GROUPS * w.scale_stride_k
        to_scale = row * w.scale_stride_n + group * w.scale_stride_k
    if w.zeros is not None:  # each row loads the word that it shares with seven others
        zero_row = w.zeros.first_row + (n0 + row) * w.zeros.row_step
        zero_ptr, zero_step = w.zeros.ptr + skipped * w.zeros.stride, GROUPS * w.zeros.stride
        to_zero, zero_shift = (zero_row >> 3) + group * w.zeros.stride, (zero_row & 7) * 4
    if AHEAD:
        inside = live & (group < LENGTH // T.GROUP - first * GROUPS)
        next_scale = _load_scales(scale_ptr, to_scale, own_group, scale_step, first, inside, T)
        if w.zeros is not None:
            next_zero = _load_groups(zero_ptr + first * zero_step, to_zero, inside, T)

    acc = tl.zeros((T.BLOCK_N, BLOCK_M) if T.WEIGHT_LEFT else (BLOCK_M, T.BLOCK_N), tl.float32)
    for step in tl.range(first, last, num_stages=T.STAGES):
        loaded = ()  # type: tuple
        for i in tl.static_range(DEPTH):
            unit = step * DEPTH + i
            left = LENGTH - unit * UNIT if LENGTH % T.BLOCK_K else UNIT
            words = LENGTH // 8 - unit * (UNIT // 8) if LENGTH % T.BLOCK_K else UNIT // 8
            a_ptrs = x.ptr + unit * UNIT + (x.offsets[:, None] + k)
            a_live = x.live[:, None] & (k < left)
            if X_FIRST:
                a = tl.load(a_ptrs, a_live, 0.0)
            b_ptrs = w_ptr + unit * WORD_STEP + w_offsets
            b = tl.load(b_ptrs, live & (word < words), 0, cache_modifier=CACHING)

            if AHEAD:
                unit, left = unit + 1, LENGTH - (unit + 1) * UNIT
            inside = live & (group < left // T.GROUP)
            scale = _load_scales(scale_ptr, to_scale, own_group, scale_step, unit, inside, T)
            zero = 0  # type: tl.tensor  # unread, if there are none: a tuple cannot hold None
            if w.zeros is not None:
                zero = _load_groups(zero_ptr + unit * zero_step, to_zero, inside, T)
            if AHEAD:
                scale, next_scale = next_scale, scale
                if w.zeros is not None:
                    zero, next_zero = next_zero, zero
            loaded += ((a if X_FIRST else tl.load(a_ptrs, a_live, 0.0), b, scale, zero),)

        for i in tl.static_range(DEPTH):
            a, b, scale, zero = loaded[i]
            if T.STAGES == 1 and (T.DECODE == "fp8" or T.DECODE == "fp4"):
                a = _after_earlier_loads(a)
            b, scale = _as_words(b, T), _as_words(scale, T)
            if T.LAYOUT == "flydsl":
                b = own_words(b, T)
            zero = None if w.zeros is None else _as_words(zero >> zero_shift & 15, T)
            b = decode(b, scale, zero, DTYPE, T.FORMAT, T.SMALL_SCALES, DECODE)
            acc = _add_product(a, b, acc, DECODE == "bf16", T)

    if DECODE == "bf16" and (T.FORMAT != "mxfp4" or T.SMALL_SCALES):
        acc *= 2.0**HEADROOM
    if w.global_scale is not None:
        acc *= w.global_scale
    acc = acc.T if T.WEIGHT_LEFT else acc
    return columns_in_order(acc, T) if T.LAYOUT == "flydsl" else acc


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
    """Return x @ W[n0 : n0 + columns].T over steps `first` to `last` of BLOCK_K, in fp32."""
    row = four_bit_rows(T)
    if T.SHUFFLED:  # past the edge, the last row again: no mask
        return four_bit_product(
            x, w, n0, tl.minimum(row, columns - 1), True, None, first, last, K, K, T
        )
    else:
        return four_bit_product(x, w, n0, row, row < columns, None, first, last, K, K, T)
