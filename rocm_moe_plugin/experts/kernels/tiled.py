"""The expert MLP over the tiles of `sort`. Decode needs no `prepare`.

    prepare   the tile table, and x quantised if the weights are FP8     [tokens, hidden]
    gate_up   x -> activation(x W_gate.T, x W_up.T)                      [tiles * BLOCK_M, width]
    down      that -> its product with W_down, times the pick's weight   [picks, hidden]
    sum       those -> each token's total, slot by slot                  [tokens, hidden]

With FP8 weights a gate_up program makes 128 columns, one scale block, and quantises them itself.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...kernels.fp8 import narrow, quantize_rows
from ...kernels.jit import jit_kernel
from ...kernels.operands import Matrix, Rows
from ...kernels.product import product_tile
from ...kernels.quantize import quantize_tile
from ...kernels.sync import is_last_split, release_lds, sum_parts, wait_for_stores
from ...kernels.tiles import scale_rows
from .activation import activate
from .operands import Ids, Stack, expert_start, global_scale, local_experts, zero_points
from .sort import Sort, picks_from, place_picks, rank_picks, search_tile


@jit_kernel(do_not_specialize=["num_picks", "num_tiles", "num_tokens"])
def prepare_kernel(
    x_ptr: tl.tensor,  # None: nothing is quantised here
    q_ptr: tl.tensor,
    q_scale_ptr: tl.tensor,
    ids: Ids,
    sort: Sort,
    num_picks: tl.tensor,
    num_tiles: tl.tensor,
    num_tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
    QUANTIZE_ROWS: tl.constexpr,
    RANKS: tl.constexpr,  # the sort's two passes, which share a launch if there is only one chunk
    PLACES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_E: tl.constexpr,
    CHUNK: tl.constexpr,
    CDNA: tl.constexpr,
) -> None:
    """Sort picks and quantise x in one launch: one is bound by latency, the other by memory."""
    program, chunks = tl.program_id(0), tl.cdiv(num_picks, CHUNK)
    if program < chunks:
        if RANKS:
            rank_picks(ids, sort, num_picks, num_tiles, BLOCK_M, BLOCK_E, CHUNK, CDNA)
        if RANKS and PLACES:
            wait_for_stores(CDNA)
        if PLACES:
            place_picks(ids, sort, num_picks, BLOCK_M, BLOCK_E, CHUNK)
    elif x_ptr is not None:
        quantize_tile(
            program - chunks, x_ptr, q_ptr, q_scale_ptr, num_tokens, HIDDEN,
            HIDDEN, (HIDDEN + 127) // 128, 1, FP8, NATIVE, False, QUANTIZE_ROWS,
        )  # fmt: skip


@triton.jit
def _half_rows(
    half: tl.tensor,
    block: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first row of w13 for one of a block's two products, and the rows from there on.

    The two are the block's gate rows and its up rows. If those are interleaved, they are the first
    and the second BLOCK_N of them, so that a product always reads consecutive rows.
    """
    if INTERLEAVED:
        n0 = (2 * block + half) * BLOCK_N
        rows = 2 * WIDTH - n0
    else:
        n0 = half * WIDTH + block * BLOCK_N
        rows = WIDTH - block * BLOCK_N
    return n0, rows if WIDTH % BLOCK_N else BLOCK_N


@triton.jit
def _expert_tile(
    x: Rows,
    w: Stack,
    expert: tl.tensor,
    is_shared: tl.tensor,
    n0: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SHARED: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Return `product_tile` with an expert's weight, plus its bias if `first` is 0."""
    scale_ptr = None
    if w.scale_ptr is not None:
        scale_ptr = expert_start(
            expert, is_shared, w.scale_ptr, w.scale_stride_expert, w.shared_scale_ptr
        )
    matrix = Matrix(
        expert_start(expert, is_shared, w.ptr, w.stride_expert, w.shared_ptr),
        w.stride if w.shared_stride is None else tl.where(is_shared, w.shared_stride, w.stride),
        scale_ptr,
        w.scale_stride_n,
        w.scale_stride_k,
        None,
        None if w.zero_ptr is None else zero_points(w, expert, is_shared, N, K // T.GROUP),
    )
    if SHARED.SHUFFLED != T.SHUFFLED and is_shared:
        tile = product_tile(x, matrix, n0, columns, first, last, K, SHARED)
    else:
        tile = product_tile(x, matrix, n0, columns, first, last, K, T)
    if w.global_scale_ptr is not None:
        half = (n0 + tl.arange(0, T.BLOCK_N)[None, :] >= N // 2).to(tl.int32)
        tile *= global_scale(w, expert, is_shared, half)
    if w.bias_ptr is not None:
        column, biased = tl.arange(0, T.BLOCK_N), tl.where(is_shared | (first > 0), 0, columns)
        bias_ptr = w.bias_ptr + expert.to(tl.int64) * N + n0
        tile += tl.load(bias_ptr + column, column < biased, 0.0).to(tl.float32)[None, :]
    return tile


class Block(NamedTuple):
    """What a `gate_up` program computes: a block of columns, for a tile of one expert's picks."""

    x: Rows
    w: Stack
    expert: tl.tensor
    is_shared: tl.tensor
    index: tl.tensor  # among the expert's blocks of columns


@triton.jit
def _half_product(
    block: Block,
    half: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ACT: tl.constexpr,
    SHARED: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Return one of a block's two products, over steps `first` to `last` of K."""
    n0, columns = _half_rows(half, block.index, WIDTH, T.BLOCK_N, ACT.INTERLEAVED)
    return _expert_tile(
        block.x, block.w, block.expert, block.is_shared, n0, columns, first, last,
        ACT.PROJECTIONS * WIDTH, HIDDEN, SHARED, T,
    )  # fmt: skip


@triton.jit
def _both_products(
    block: Block,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    ACT: tl.constexpr,
    SHARED: tl.constexpr,
    T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a block's two products. One follows the other, which takes half the registers.

    With no gate there is only the second.
    """
    STEPS: tl.constexpr = (HIDDEN + T.BLOCK_K - 1) // T.BLOCK_K
    # Allocate these separately: if they alias, Triton does not treat `first` as loop-carried.
    first = tl.zeros((T.BLOCK_M, T.BLOCK_N), DTYPE)
    second = tl.zeros((T.BLOCK_M, T.BLOCK_N), DTYPE)
    for half in range(ACT.PROJECTIONS):
        product = _half_product(block, half, 0, STEPS, HIDDEN, WIDTH, ACT, SHARED, T)
        first, second = second, narrow(product, DTYPE)
        release_lds()
    return first, second


@triton.jit
def _store_activation(
    first: tl.tensor,
    second: tl.tensor,
    h_ptr: tl.tensor,
    h_scale_ptr: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    ACT: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Store the activation of a block's two products, as the input of `down`."""
    if ACT.INTERLEAVED:
        both = tl.join(first, second).permute(0, 2, 1)
        first, second = both.reshape(T.BLOCK_M, T.BLOCK_N, 2).split()
    h = activate(first, second, ACT)
    row, column = tl.arange(0, T.BLOCK_M), tl.arange(0, T.BLOCK_N)[None, :]
    inside = live[:, None] & (column < columns)
    if h_scale_ptr is None:
        tl.store(h_ptr + (row[:, None] * WIDTH + column), narrow(h, first.dtype), mask=inside)
    else:
        tl.static_assert(T.BLOCK_N == 128)
        if WIDTH % 128:  # what lies past the edge must not set the scale
            h = tl.where(column < columns, h, 0.0)
        h, scale = quantize_rows(h, T.FP8, T.NATIVE)
        tl.store(h_ptr + (row[:, None] * WIDTH + column), h, mask=inside)
        tl.store(h_scale_ptr + row, scale)  # `down` reads every row's


@jit_kernel(do_not_specialize=["num_picks", "x_scale_stride_m", "x_scale_stride_k"])
def gate_up_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,  # None: x is not quantised; for FP8 weights each program does that
    w: Stack,
    h_ptr: tl.tensor,
    h_scale_ptr: tl.tensor,  # [tiles, width / 128, BLOCK_M], or None if h is not quantised
    ids: Ids,
    tile_experts_ptr: tl.tensor,
    tile_picks_ptr: tl.tensor,
    partials_ptr: tl.tensor,  # fp32 [programs, parts, BLOCK_M, BLOCK_N], if SPLITS
    arrivals_ptr: tl.tensor,  # int32 [programs], zero before and after the launch; or None
    num_picks: tl.tensor,
    x_stride: tl.tensor,
    x_scale_stride_m: tl.tensor,
    x_scale_stride_k: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    DTYPE: tl.constexpr,  # what products are rounded to
    SEARCH: tl.constexpr,  # 0, or a bound on num_picks: the tile table is then made here
    SPLITS: tl.constexpr,  # split-K programs for each product; 0: one does them all
    SUMS: tl.constexpr,  # with no `arrivals_ptr`, a second launch only adds up the parts
    ACT: tl.constexpr,
    SHARED: tl.constexpr,  # `T` for the shared expert
    T: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (HIDDEN + T.BLOCK_K - 1) // T.BLOCK_K
    BLOCKS: tl.constexpr = (WIDTH + T.BLOCK_N - 1) // T.BLOCK_N
    program, part = tl.program_id(0), tl.program_id(1)
    tile, index = program // BLOCKS, program % BLOCKS
    row = tl.arange(0, T.BLOCK_M)
    tile_picks_ptr += tile * T.BLOCK_M
    if SEARCH:
        writes_table = (index == 0) & (part == 0)
        expert, same_expert = search_tile(ids, tile, num_picks, SEARCH, T.BLOCK_M)
        tl.store(tile_experts_ptr + tile, expert, mask=writes_table)
        if expert < 0:
            return
        picks = picks_from(tile, same_expert, T.BLOCK_M)
        if writes_table:
            tl.store(tile_picks_ptr + row, picks)
        scale_picks = tl.gather(picks, scale_rows(T.BLOCK_M, T.WEIGHT_LEFT), 0)
    else:
        expert, picks = tl.load(tile_experts_ptr + tile), tl.load(tile_picks_ptr + row)
        scale_picks = tl.load(tile_picks_ptr + scale_rows(T.BLOCK_M, T.WEIGHT_LEFT))
        if expert < 0:
            return

    live, is_shared = picks >= 0, expert == ids.num_experts
    x = Rows(
        x_ptr, picks // TOP_K * x_stride, live,
        x_scale_ptr, tl.maximum(scale_picks, 0) // TOP_K * x_scale_stride_m, x_scale_stride_k,
    )  # fmt: skip
    block = Block(x, w, expert, is_shared, index)
    h_ptr += tile.to(tl.int64) * T.BLOCK_M * WIDTH + index * T.BLOCK_N
    columns = WIDTH - index * T.BLOCK_N if WIDTH % T.BLOCK_N else T.BLOCK_N
    if h_scale_ptr is not None:
        h_scale_ptr += program * T.BLOCK_M

    if SPLITS:
        SIZE: tl.constexpr = T.BLOCK_M * T.BLOCK_N
        PARTS: tl.constexpr = ACT.PROJECTIONS * SPLITS
        parts = partials_ptr + program * PARTS * SIZE
        parts += row[:, None] * T.BLOCK_N + tl.arange(0, T.BLOCK_N)[None, :]
        if not SUMS:
            half, split = part // SPLITS, part % SPLITS
            start, stop = split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS
            product = _half_product(block, half, start, stop, HIDDEN, WIDTH, ACT, SHARED, T)
            tl.store(parts + part * SIZE, product, mask=live[:, None])
        if is_last_split(arrivals_ptr, PARTS, SUMS, T.CDNA):
            first = narrow(sum_parts(parts, live[:, None], SPLITS), DTYPE)
            second = first
            if ACT.PROJECTIONS == 2:
                second = narrow(sum_parts(parts + SPLITS * SIZE, live[:, None], SPLITS), DTYPE)
            _store_activation(first, second, h_ptr, h_scale_ptr, live, columns, WIDTH, ACT, T)
    else:
        first, second = _both_products(block, HIDDEN, WIDTH, DTYPE, ACT, SHARED, T)
        _store_activation(first, second, h_ptr, h_scale_ptr, live, columns, WIDTH, ACT, T)


@jit_kernel()
def down_kernel(
    h_ptr: tl.tensor,
    h_scale_ptr: tl.tensor,
    w: Stack,
    ids: Ids,
    weights_ptr: tl.tensor,
    y_ptr: tl.tensor,
    tile_experts_ptr: tl.tensor,
    tile_picks_ptr: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,  # column tiles that share one pipeline: a narrow expert is only a few steps
    SHARED: tl.constexpr,  # `T` for the shared expert
    T: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (WIDTH + T.BLOCK_K - 1) // T.BLOCK_K
    RUNS: tl.constexpr = (HIDDEN + RUN * T.BLOCK_N - 1) // (RUN * T.BLOCK_N)
    RAGGED: tl.constexpr = HIDDEN % (RUN * T.BLOCK_N) != 0
    tile, run = tl.program_id(0) // RUNS, tl.program_id(0) % RUNS
    row, column = tl.arange(0, T.BLOCK_M), tl.arange(0, T.BLOCK_N)[None, :]
    expert = tl.load(tile_experts_ptr + tile)
    picks = tl.load(tile_picks_ptr + tile * T.BLOCK_M + row)
    if expert < 0:
        return

    live, is_shared = picks >= 0, expert == ids.num_experts
    weights = tl.load(weights_ptr + picks, mask=live).to(tl.float32)
    h = Rows(
        h_ptr + tile.to(tl.int64) * T.BLOCK_M * WIDTH, row * WIDTH, live,
        None if h_scale_ptr is None else h_scale_ptr + tile * ((WIDTH + 127) // 128) * T.BLOCK_M,
        scale_rows(T.BLOCK_M, T.WEIGHT_LEFT), T.BLOCK_M,
    )  # fmt: skip
    y_offsets = picks[:, None] * HIDDEN + column
    for step in tl.range(RUN, flatten=True):
        n0 = (run * RUN + step) * T.BLOCK_N
        columns = HIDDEN - n0 if RAGGED else T.BLOCK_N
        y = _expert_tile(h, w, expert, is_shared, n0, columns, 0, STEPS, HIDDEN, WIDTH, SHARED, T)
        y = narrow(y * weights[:, None], y_ptr.dtype.element_ty)
        tl.store(y_ptr + n0 + y_offsets, y, live[:, None] & (column < columns))
        release_lds()


@jit_kernel(do_not_specialize=["num_picks"])
def sum_picks_kernel(
    y_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ids: Ids,
    num_picks: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pick = token * TOP_K + slot
        expert = local_experts(ids, pick, num_picks)
        y = tl.load(y_ptr + pick * HIDDEN + column, column < tl.where(expert >= 0, HIDDEN, 0), 0.0)
        total += y.to(tl.float32)
    out_ptr += token * HIDDEN
    tl.store(out_ptr + column, narrow(total, out_ptr.dtype.element_ty), mask=column < HIDDEN)
