"""The expert MLP for a few tokens, in two launches with no sort, no split K and no atomics.

These are GEMV kernels, as `kernels.gemv` describes them.

    gate_up_gemv   a program for each pick and few columns; the terms are chunks of K
    down_gemv      a program for each token and few columns; the terms are the token's picks

Picks of one expert each read its weights. They run side by side, so the caches serve all but one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...kernels.fp8 import narrow
from ...kernels.gemv import fp8_segments, segment_indices, segment_pointers, sum_terms
from ...kernels.jit import jit_kernel
from ...kernels.loops.dense import dense_indices, dense_product
from ...kernels.loops.four_bit import four_bit_product, four_bit_rows
from ...kernels.mx_layout import scale_row_offsets, stored_rows
from ...kernels.operands import Matrix, Rows
from ...topk.kernels import Router, load_bias, pick_experts, route_token
from .activation import activate
from .operands import (
    Ids,
    Stack,
    either,
    expert_start,
    global_scale,
    local_experts,
    local_index,
    zero_points,
)


class Segments(NamedTuple):
    """For rows of a weight tile, the part of a weight's row that each one reads."""

    expert: tl.tensor
    is_shared: tl.tensor
    n: tl.tensor
    k: tl.tensor  # where it starts


@triton.jit
def _tile_rows(
    T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the tile's rows in the order and shape of its loads: of values, and of scales."""
    if T.BITS == 8:
        return segment_indices(T)[0], tl.arange(0, T.BLOCK_N)
    elif T.BITS == 16:
        return dense_indices(T)[0], tl.arange(0, T.BLOCK_N)
    else:
        row = four_bit_rows(T)
        return row, row


@triton.jit
def _addressing(
    w: Stack, rows: Segments, SHARED_SHUFFLED: tl.constexpr, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the start, row stride and panel of each segment's matrix, in 8 or 16 bits."""
    stride = w.stride
    if w.shared_stride is not None:
        stride = either(rows.is_shared, w.shared_stride, stride)
    SHARED_PANEL: tl.constexpr = 16 if SHARED_SHUFFLED else 1
    panel = 16 if T.SHUFFLED else 1
    if SHARED_SHUFFLED != T.SHUFFLED:
        panel = tl.where(rows.is_shared, SHARED_PANEL, panel)
    start = expert_start(rows.expert, rows.is_shared, w.ptr, w.stride_expert, w.shared_ptr)
    return start, stride, panel


@triton.jit
def _dense_segments(
    x: Rows,
    w: Stack,
    rows: Segments,
    LENGTH: tl.constexpr,
    SHARED_SHUFFLED: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Return the product of x's rows and 16-bit segments, as fp32 [BLOCK_M, BLOCK_N]."""
    STEPS: tl.constexpr = (LENGTH + T.BLOCK_K - 1) // T.BLOCK_K
    start, stride, panel = _addressing(w, rows, SHARED_SHUFFLED, T)
    inner = rows.n & (panel - 1)
    ptrs = start + ((rows.n - inner).to(tl.int64) * stride + (inner * 8 + rows.k * panel))
    panels = panel if T.SHUFFLED or SHARED_SHUFFLED else None
    return dense_product(x, ptrs, 0, panels, 0, STEPS, LENGTH, T)


@triton.jit
def _fp8_segments(
    x: Rows,  # with the offset of a scale for each row of the weight tile
    w: Stack,
    values: Segments,
    scales: Segments,
    K: tl.constexpr,
    LENGTH: tl.constexpr,
    SHARED_SHUFFLED: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Return the product of x's rows and FP8 segments, as fp32 [BLOCK_M, BLOCK_N]."""
    SIDE: tl.constexpr = 128 if T.GROUP is None else T.GROUP
    start, stride, panel = _addressing(w, values, SHARED_SHUFFLED, T)
    w_ptrs = segment_pointers(start, stored_rows(values.n, T), values.k, stride, panel, T)

    scale_ptrs = expert_start(
        scales.expert, scales.is_shared, w.scale_ptr, w.scale_stride_expert, w.shared_scale_ptr
    )
    if T.SHUFFLED and T.FORMAT == "mxfp8":
        scale_ptrs += scale_row_offsets(stored_rows(scales.n, T), K)
        return fp8_segments(x, w_ptrs, panel, scale_ptrs, 0, LENGTH, SIDE, T, scales.k // SIDE)
    else:
        scale_step = 0 if T.GROUP is None else w.scale_stride_k
        scale_ptrs += scales.n // T.SCALE_ROWS * w.scale_stride_n
        scale_ptrs += scales.k // SIDE * scale_step
        return fp8_segments(x, w_ptrs, panel, scale_ptrs, scale_step, LENGTH, SIDE, T)


@triton.jit
def _four_bit_segments(
    x: Rows,
    w: Stack,
    rows: Segments,
    N: tl.constexpr,
    K: tl.constexpr,
    LENGTH: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Return the product of x's rows and four-bit segments, without their global scales."""
    ptrs = expert_start(rows.expert, rows.is_shared, w.ptr, w.stride_expert, w.shared_ptr)
    scale_ptrs = expert_start(
        rows.expert, rows.is_shared, w.scale_ptr, w.scale_stride_expert, w.shared_scale_ptr
    )
    STEPS: tl.constexpr = (LENGTH + T.BLOCK_K - 1) // T.BLOCK_K
    zeros = None
    if w.zero_ptr is not None:
        zeros = zero_points(w, rows.expert, rows.is_shared, N, K // T.GROUP)
    matrices = Matrix(ptrs, w.stride, scale_ptrs, w.scale_stride_n, w.scale_stride_k, None, zeros)
    return four_bit_product(x, matrices, rows.n, 0, True, rows.k, 0, STEPS, LENGTH, K, T)


@triton.jit
def _w13_row(
    column: tl.tensor, half: tl.tensor, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    """Return the gate's row (half 0) or the up projection's. Past the edge, columns wrap round."""
    return 2 * (column % WIDTH) + half if INTERLEAVED else half * WIDTH + column % WIDTH


@triton.jit
def _chunk_segments(
    row: tl.tensor,
    expert: tl.tensor,
    is_shared: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACT: tl.constexpr,
) -> Segments:
    """Return gate_up's rows, ordered by chunk, half and column. Spare rows repeat the first."""
    column, half = tl.program_id(1) * COLUMNS + row % COLUMNS, row // COLUMNS % ACT.PROJECTIONS
    k = row // (ACT.PROJECTIONS * COLUMNS) % CHUNKS * (HIDDEN // CHUNKS)
    return Segments(expert, is_shared, _w13_row(column, half, WIDTH, ACT.INTERLEAVED), k)


@triton.jit
def _routed_id(router: Router, padding_ptr: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Return the id of this program's pick, from its token's logits.

    The grid then has one more column, which has no pick and stores what `down_gemv` reads.
    """
    token, slot = tl.program_id(0) // (R.TOP_K + R.SHARED), tl.program_id(0) % (R.TOP_K + R.SHARED)
    bias = None if router.bias_ptr is None else load_bias(router, R)
    given = R.GROUPS * R.GROUP_SIZE - R.TOP_K + slot  # a shared expert's
    if tl.program_id(1) == tl.num_programs(1) - 1:
        given = -1
        if slot == 0:
            route_token(router, padding_ptr, token, bias, R)
    elif slot < R.TOP_K:
        ids = pick_experts(router, token, bias, R)[0]
        given = tl.sum(tl.where(tl.arange(0, R.BLOCK_K) == slot, ids, 0))
    return given


@jit_kernel(
    do_not_specialize=["x_scale_stride_m", "x_scale_stride_k"],
    do_not_specialize_on_alignment=["padding_ptr"],
)
def gate_up_gemv_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,  # None: x is not quantised; for FP8 weights each program does that
    w: Stack,
    ids: Ids,
    h_ptr: tl.tensor,  # [picks, width]: fp32 if `down_gemv` is to quantise it
    x_scale_stride_m: tl.tensor,
    x_scale_stride_k: tl.tensor,
    router: Router,
    padding_ptr: tl.tensor,  # the router's, or None
    R: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    DTYPE: tl.constexpr,  # what products are rounded to
    CHUNKS: tl.constexpr,
    COLUMNS: tl.constexpr,  # of h, for each program
    BLOCK_COLUMNS: tl.constexpr,
    SHARED: tl.constexpr,  # `T` for the shared expert
    ACT: tl.constexpr,
    T: tl.constexpr,
) -> None:
    LENGTH: tl.constexpr = HIDDEN // CHUNKS
    HALVES: tl.constexpr = ACT.PROJECTIONS
    tl.static_assert(T.LAYOUT != "flydsl" or not ACT.INTERLEAVED, "neighbours must share a load")
    pick = tl.program_id(0)
    if R is None:
        expert = local_experts(ids, pick, tl.num_programs(0))
    else:
        is_padding = False if padding_ptr is None else tl.load(padding_ptr + pick // TOP_K)
        expert = local_index(ids, tl.where(is_padding, -1, _routed_id(router, padding_ptr, R)))
    if expert < 0:
        return

    is_shared, token, chunk = expert == ids.num_experts, pick // TOP_K, tl.arange(0, T.BLOCK_M)
    value_row, scale_row = _tile_rows(T)
    values = _chunk_segments(value_row, expert, is_shared, HIDDEN, WIDTH, CHUNKS, COLUMNS, ACT)
    scales = _chunk_segments(scale_row, expert, is_shared, HIDDEN, WIDTH, CHUNKS, COLUMNS, ACT)
    x = Rows(
        x_ptr + token * HIDDEN, chunk * LENGTH, chunk < CHUNKS,
        x_scale_ptr, token * x_scale_stride_m + scales.k // 128 * x_scale_stride_k,
        x_scale_stride_k,
    )  # fmt: skip
    if T.BITS == 8:
        product = _fp8_segments(x, w, values, scales, HIDDEN, LENGTH, SHARED.SHUFFLED, T)
    elif T.BITS == 16:
        product = _dense_segments(x, w, values, LENGTH, SHARED.SHUFFLED, T)
    else:
        product = _four_bit_segments(x, w, values, HALVES * WIDTH, HIDDEN, LENGTH, T)

    OUTPUTS: tl.constexpr = HALVES * BLOCK_COLUMNS  # gate and up alternate
    row, output = tl.arange(0, T.BLOCK_N), tl.arange(0, OUTPUTS)
    term = tl.where(row < HALVES * COLUMNS * CHUNKS, row // (HALVES * COLUMNS), -1)
    both = sum_terms(product, term, row % COLUMNS * HALVES + row // COLUMNS % HALVES, OUTPUTS)
    first = tl.program_id(1) * COLUMNS
    n = _w13_row(first + output // HALVES, output % HALVES, WIDTH, ACT.INTERLEAVED)
    if w.global_scale_ptr is not None:
        both *= global_scale(w, expert, is_shared, (n >= HALVES * WIDTH // 2).to(tl.int32))
    if w.bias_ptr is not None:
        bias_ptr = w.bias_ptr + expert.to(tl.int64) * HALVES * WIDTH
        both += tl.load(bias_ptr + n, n < tl.where(is_shared, 0, HALVES * WIDTH), 0.0).to(
            tl.float32
        )
    up = narrow(both, DTYPE)
    gate = up
    if HALVES == 2:
        gate, up = up.reshape(BLOCK_COLUMNS, 2).split()
    h = narrow(activate(gate, up, ACT), h_ptr.dtype.element_ty)
    column = first + tl.arange(0, BLOCK_COLUMNS)
    tl.store(h_ptr + pick * WIDTH + column, h, column < tl.minimum(first + COLUMNS, WIDTH))


@triton.jit
def _pick_segments(
    row: tl.tensor, ids: Ids, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, COLUMNS: tl.constexpr
) -> Segments:
    """Return down's rows, ordered by pick and column. Those of no expert read one row, cached."""
    pick = tl.program_id(0) * TOP_K + row // COLUMNS % TOP_K
    expert = local_experts(ids, pick, tl.num_programs(0) * TOP_K)
    n = tl.where(expert < 0, 0, tl.program_id(1) * COLUMNS) + row % COLUMNS
    return Segments(tl.maximum(expert, 0), expert == ids.num_experts, n % HIDDEN, 0)


@jit_kernel()
def down_gemv_kernel(
    h_ptr: tl.tensor,
    w: Stack,
    ids: Ids,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,  # of the output, for each program
    BLOCK_COLUMNS: tl.constexpr,
    SHARED: tl.constexpr,  # `T` for the shared expert
    T: tl.constexpr,
) -> None:
    token, slot = tl.program_id(0), tl.arange(0, T.BLOCK_M)
    picks = token * TOP_K + slot
    expert = local_experts(ids, picks, (token + 1) * TOP_K)
    live, is_shared = expert >= 0, expert == ids.num_experts
    weights = tl.load(weights_ptr + picks, slot < TOP_K, 0.0).to(tl.float32)

    value_row, scale_row = _tile_rows(T)
    values = _pick_segments(value_row, ids, HIDDEN, TOP_K, COLUMNS)
    h = Rows(h_ptr, picks * WIDTH, slot < TOP_K, None, 0, 0)
    if T.BITS == 8:
        scales = _pick_segments(scale_row, ids, HIDDEN, TOP_K, COLUMNS)
        product = _fp8_segments(h, w, values, scales, WIDTH, WIDTH, SHARED.SHUFFLED, T)
    elif T.BITS == 16:
        product = _dense_segments(h, w, values, WIDTH, SHARED.SHUFFLED, T)
    else:
        product = _four_bit_segments(h, w, values, HIDDEN, WIDTH, WIDTH, T)

    if w.global_scale_ptr is not None:
        product *= global_scale(w, tl.maximum(expert, 0), is_shared, 0)[:, None]
    product = tl.where(live[:, None], product * weights[:, None], 0.0)  # h of no expert is not set
    row, first = tl.arange(0, T.BLOCK_N), tl.program_id(1) * COLUMNS
    total = sum_terms(product, row // COLUMNS, row % COLUMNS, BLOCK_COLUMNS)
    column = first + tl.arange(0, BLOCK_COLUMNS)
    inside = column < tl.minimum(first + COLUMNS, HIDDEN)
    if w.bias_ptr is not None:
        biased = (live & ~is_shared)[:, None] & inside[None, :]
        bias = tl.load(w.bias_ptr + expert[:, None].to(tl.int64) * HIDDEN + column[None, :], biased)
        total += tl.sum(tl.where(biased, bias.to(tl.float32) * weights[:, None], 0.0), 0)
    tl.store(out_ptr + token * HIDDEN + column, narrow(total, out_ptr.dtype.element_ty), inside)
