"""Grouping picks into tiles.

A *tile* is up to BLOCK_M picks of one expert, which share a read of its weights. The *tile table*
has a row for each tile: its expert in `tile_experts`, and its picks in `tile_picks`, with -1 for
none. A pick's result does not depend on where it sits, so neither do any sums.
"""

import triton
import triton.language as tl

from .triton_operands_kernel import Ids, mapped_ids


@triton.jit
def starts_a_tile(pick: tl.tensor, shares: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Return whether a pick starts a tile when there is no sort: each BLOCK_M-th of an expert's.

    `shares` says of every pick whether it has this one's expert.
    """
    return tl.sum((shares & (tl.arange(0, shares.shape[0]) < pick)).to(tl.int32)) % BLOCK_M == 0


@triton.jit
def picks_from(first: tl.tensor, shares: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Return the picks of the tile that pick `first` starts, with -1 for none."""
    pick = tl.arange(0, shares.shape[0])
    shares &= pick >= first
    row = tl.where(shares, tl.cumsum(shares.to(tl.int32)) - 1, -1)
    return tl.max(tl.where(row[None, :] == tl.arange(0, BLOCK_M)[:, None], pick[None, :], -1), 1)


@triton.jit
def sort_picks(
    expert: tl.tensor,
    ids: Ids,
    tile_experts_ptr: tl.tensor,
    tile_picks_ptr: tl.tensor,
    num_picks: tl.tensor,
    num_experts: tl.tensor,  # with the shared one
    num_tiles: tl.tensor,  # num_picks // BLOCK_M + num_experts
    BLOCK_M: tl.constexpr,
    LANES: tl.constexpr,  # one to a thread, so that nothing passes through LDS
    DEPTH: tl.constexpr,  # loads that each lane has in flight
) -> None:
    """Fill the tile table: a counting sort with a program for each expert, and no atomics.

    An expert's first tile is (picks of lower experts) // BLOCK_M + expert. That leaves each room
    for its own tiles and at most one idle one, and needs no other program's result.
    """
    lane = tl.arange(0, LANES)
    lower, own = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.int32)
    for start in range(0, num_picks, DEPTH * LANES):
        for i in tl.static_range(DEPTH):
            experts = mapped_ids(ids, start + lane + i * LANES, num_picks)
            lower += ((experts >= 0) & (experts < expert)).to(tl.int32)
            own += (experts == expert).to(tl.int32)
    before, count = tl.sum(lower), tl.sum(own)
    first, end = before // BLOCK_M + expert, (before + count) // BLOCK_M + expert + 1

    end = tl.where(expert == num_experts - 1, num_tiles, end)
    for start in range(first, end, LANES):
        tile = start + lane
        busy = (tile - first) * BLOCK_M < count
        tl.store(tile_experts_ptr + tile, tl.where(busy, expert, -1), mask=tile < end)
    if count > 0:
        tile_picks_ptr += first * BLOCK_M
        spare = count + tl.arange(0, BLOCK_M)
        tl.store(tile_picks_ptr + spare, -1, mask=spare < tl.cdiv(count, BLOCK_M) * BLOCK_M)
        cursor = tl.cumsum(own) - own  # each lane writes a run of its own
        for start in range(0, num_picks, DEPTH * LANES):
            hits = tl.zeros((LANES,), tl.int32)  # a bit for each load, so that no store delays one
            for i in tl.static_range(DEPTH):
                experts = mapped_ids(ids, start + lane + i * LANES, num_picks)
                hits |= tl.where(experts == expert, 1 << i, 0)
            for i in tl.static_range(DEPTH):
                hit = (hits >> i) & 1
                tl.store(tile_picks_ptr + cursor, start + lane + i * LANES, mask=hit != 0)
                cursor += hit
