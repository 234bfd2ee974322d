"""The expert MLP over the tiles of `triton_tiling_kernel`. A few tokens need no `prepare`.

    prepare   the tile table, and x quantised to FP8                     [tokens, hidden]
    gate_up   x -> silu(x W_gate.T) * (x W_up.T), quantised to FP8     [tiles * BLOCK_M, width]
    down      that -> its product with W_down, times the pick's weight   [picks, hidden]
    sum       those -> each token's total, slot by slot                  [tokens, hidden]

A gate_up program makes 128 columns, one scale block, so it can quantise them for `down` itself.
"""

import triton
import triton.language as tl

from ..gemm.triton_fp8 import narrow, quantize_rows
from ..gemm.triton_quantize_kernel import quantize_tile
from ..gemm.triton_tile_kernel import (
    arrives_last,
    blockscale_tile,
    release_lds,
    scale_rows,
    sum_parts,
)
from ..triton_jit import jit_kernel
from .triton_tiling_kernel import local_experts, sort_picks, tile_led_by


@jit_kernel(do_not_specialize=["num_picks", "num_tiles", "num_tokens"])
def prepare_kernel(
    x_ptr: tl.tensor,  # None: nothing is quantised here
    q_ptr: tl.tensor,
    q_scale_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    tile_experts_ptr: tl.tensor,
    tile_picks_ptr: tl.tensor,
    num_picks: tl.tensor,
    num_experts: tl.tensor,
    map_length: tl.tensor,
    num_tiles: tl.tensor,
    num_tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    SORT_LANES: tl.constexpr,
    QUANTIZE_ROWS: tl.constexpr,
) -> None:
    """Sorting is bound by arithmetic and quantising by memory, so one hides behind the other."""
    program = tl.program_id(0)
    if program < num_experts:
        sort_picks(
            program, ids_ptr, map_ptr, tile_experts_ptr, tile_picks_ptr,
            num_picks, num_experts, map_length, num_tiles, BLOCK_M, SORT_LANES,
        )  # fmt: skip
    elif x_ptr is not None:
        quantize_tile(
            program - num_experts, x_ptr, q_ptr, q_scale_ptr, num_tokens, HIDDEN,
            HIDDEN, HIDDEN // 128, 1, FP8, NATIVE, False, QUANTIZE_ROWS,
        )  # fmt: skip


@triton.jit
def _activate(
    gate: tl.tensor,
    up: tl.tensor,
    h_ptr: tl.tensor,
    h_scale_ptr: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    h, scale = quantize_rows(gate * tl.sigmoid(gate) * up, FP8, NATIVE)
    row = tl.arange(0, h.shape[0])
    tl.store(h_ptr + (row[:, None] * WIDTH + tl.arange(0, 128)[None, :]), h, mask=live[:, None])
    tl.store(h_scale_ptr + row, scale)  # `down` reads every row's


@jit_kernel(do_not_specialize=["num_picks", "x_scale_stride_m", "x_scale_stride_k"])
def gate_up_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,  # None: x is not yet quantised, and each program does that itself
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    h_ptr: tl.tensor,
    h_scale_ptr: tl.tensor,  # [tiles, width / 128, BLOCK_M]
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    tile_experts_ptr: tl.tensor,
    tile_picks_ptr: tl.tensor,
    partials_ptr: tl.tensor,  # fp32 [programs, 2 * SPLITS, BLOCK_M, 128], if SPLITS
    arrivals_ptr: tl.tensor,  # int32 [programs], zero before and after the launch, if SPLITS
    num_picks: tl.tensor,
    num_experts: tl.tensor,
    map_length: tl.tensor,
    x_stride: tl.tensor,
    x_scale_stride_m: tl.tensor,
    x_scale_stride_k: tl.tensor,
    w_stride_expert: tl.tensor,
    w_stride: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    DTYPE: tl.constexpr,  # what products are rounded to
    SEARCH: tl.constexpr,  # 0, or a bound on num_picks: the tile table is then made here
    SPLITS: tl.constexpr,  # programs along K for each of gate and up; 0: one does both
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
    SHUFFLED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    WEIGHT_LEFT: tl.constexpr,
    CDNA: tl.constexpr,
) -> None:
    tl.static_assert(BLOCK_N == 128)
    BLOCKS_K: tl.constexpr = HIDDEN // 128
    BLOCKS_N: tl.constexpr = WIDTH // 128
    program, part = tl.program_id(0), tl.program_id(1)
    tile, block_n = program // BLOCKS_N, program % BLOCKS_N
    row = tl.arange(0, BLOCK_M)
    tile_picks_ptr += tile * BLOCK_M
    if SEARCH:
        everyone = tl.arange(0, SEARCH)
        experts = local_experts(ids_ptr, map_ptr, everyone, num_picks, num_experts, map_length)
        expert, picks = tile_led_by(tile, experts, BLOCK_M)
        if (block_n == 0) & (part == 0):
            tl.store(tile_experts_ptr + tile, expert)
            tl.store(tile_picks_ptr + row, picks)
        scale_picks = tl.gather(picks, scale_rows(BLOCK_M, WEIGHT_LEFT), 0)
    else:
        expert, picks = tl.load(tile_experts_ptr + tile), tl.load(tile_picks_ptr + row)
        scale_picks = tl.load(tile_picks_ptr + scale_rows(BLOCK_M, WEIGHT_LEFT))
    if expert < 0:
        return

    live, x_offsets = picks >= 0, picks // TOP_K * x_stride
    x_scale_offsets = tl.maximum(scale_picks, 0) // TOP_K * x_scale_stride_m
    w_ptr += expert.to(tl.int64) * w_stride_expert + block_n.to(tl.int64) * 128 * w_stride
    w_scale_ptr += (expert * 2 * BLOCKS_N + block_n) * BLOCKS_K
    h_ptr += tile.to(tl.int64) * BLOCK_M * WIDTH + block_n * 128
    h_scale_ptr += program * BLOCK_M
    to_up, to_up_scale = w_stride.to(tl.int64) * WIDTH, BLOCKS_N * BLOCKS_K

    if SPLITS:
        half, split = part // SPLITS, part % SPLITS
        product = blockscale_tile(
            x_ptr, x_offsets, live, x_scale_ptr, x_scale_offsets, x_scale_stride_k,
            w_ptr + half * to_up, w_scale_ptr + half * to_up_scale, w_stride, 128,
            HIDDEN, split * BLOCKS_K // SPLITS, (split + 1) * BLOCKS_K // SPLITS,
            FP8, NATIVE, SHUFFLED, False, 128, STAGES, WEIGHT_LEFT, CDNA,
        )  # fmt: skip
        TILE: tl.constexpr = BLOCK_M * 128
        parts = partials_ptr + program * 2 * SPLITS * TILE
        parts += row[:, None] * 128 + tl.arange(0, 128)[None, :]
        tl.store(parts + part * TILE, product, mask=live[:, None])
        if arrives_last(arrivals_ptr + program, 2 * SPLITS, CDNA):
            gate = narrow(sum_parts(parts, live[:, None], SPLITS), DTYPE)
            up = narrow(sum_parts(parts + SPLITS * TILE, live[:, None], SPLITS), DTYPE)
            _activate(gate, up, h_ptr, h_scale_ptr, live, WIDTH, FP8, NATIVE)
            tl.store(arrivals_ptr + program, 0)
    else:
        # Two values: of two names for one, Triton would not see `gate` change in the loop.
        gate, up = tl.zeros((BLOCK_M, 128), DTYPE), tl.zeros((BLOCK_M, 128), DTYPE)
        for half in range(2):  # one after the other, which takes half the registers
            product = blockscale_tile(
                x_ptr, x_offsets, live, x_scale_ptr, x_scale_offsets, x_scale_stride_k,
                w_ptr + half * to_up, w_scale_ptr + half * to_up_scale, w_stride, 128,
                HIDDEN, 0, BLOCKS_K,
                FP8, NATIVE, SHUFFLED, False, 128, STAGES, WEIGHT_LEFT, CDNA,
            )  # fmt: skip
            gate, up = up, narrow(product, DTYPE)
            release_lds()
        _activate(gate, up, h_ptr, h_scale_ptr, live, WIDTH, FP8, NATIVE)


@jit_kernel()
def down_kernel(
    h_ptr: tl.tensor,
    h_scale_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    y_ptr: tl.tensor,
    tile_experts_ptr: tl.tensor,
    tile_picks_ptr: tl.tensor,
    w_stride_expert: tl.tensor,
    w_stride: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
    SHUFFLED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    WEIGHT_LEFT: tl.constexpr,
    CDNA: tl.constexpr,
    RUN: tl.constexpr,  # column tiles that share one pipeline: a narrow expert is only a few steps
) -> None:
    BLOCKS_K: tl.constexpr = WIDTH // 128
    RUNS: tl.constexpr = HIDDEN // (RUN * BLOCK_N)
    tile, run = tl.program_id(0) // RUNS, tl.program_id(0) % RUNS
    row = tl.arange(0, BLOCK_M)
    expert, picks = tl.load(tile_experts_ptr + tile), tl.load(tile_picks_ptr + tile * BLOCK_M + row)
    if expert < 0:
        return

    live = picks >= 0
    weights = tl.load(weights_ptr + picks, mask=live).to(tl.float32)
    h_ptr += tile.to(tl.int64) * BLOCK_M * WIDTH
    w_ptr += expert.to(tl.int64) * w_stride_expert
    y_offsets = picks[:, None] * HIDDEN + tl.arange(0, BLOCK_N)[None, :]
    for step in tl.range(RUN, flatten=True):
        n0 = (run * RUN + step) * BLOCK_N
        y = blockscale_tile(
            h_ptr, row * WIDTH, live,
            h_scale_ptr + tile * BLOCKS_K * BLOCK_M, scale_rows(BLOCK_M, WEIGHT_LEFT), BLOCK_M,
            w_ptr + n0.to(tl.int64) * w_stride,
            w_scale_ptr + (expert * (HIDDEN // 128) + n0 // 128) * BLOCKS_K, w_stride, BLOCK_N,
            WIDTH, 0, BLOCKS_K,
            FP8, NATIVE, SHUFFLED, False, BLOCK_N, STAGES, WEIGHT_LEFT, CDNA,
        )  # fmt: skip
        y = narrow(y * weights[:, None], y_ptr.dtype.element_ty)
        tl.store(y_ptr + n0 + y_offsets, y, mask=live[:, None])
        release_lds()


@jit_kernel(do_not_specialize=["num_picks"])
def sum_picks_kernel(
    y_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    num_picks: tl.tensor,
    num_experts: tl.tensor,
    map_length: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pick = token * TOP_K + slot
        served = local_experts(ids_ptr, map_ptr, pick, num_picks, num_experts, map_length) >= 0
        y = tl.load(y_ptr + pick * HIDDEN + column, mask=served & (column < HIDDEN), other=0.0)
        total += y.to(tl.float32)
    out_ptr += token * HIDDEN
    tl.store(out_ptr + column, narrow(total, out_ptr.dtype.element_ty), mask=column < HIDDEN)
