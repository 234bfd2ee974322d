"""Grouping picks into tiles.

A *tile* is up to BLOCK_M picks of one expert, which share a read of its weights. The *tile table*
has a row for each tile: its expert in `tile_experts`, and its picks in `tile_picks`, with -1 for
none. A pick's result does not depend on where it sits, so neither do any sums.

Decode finds its tiles by a search. Longer batches fill the table by a counting sort, in which a
program takes a *chunk* of the picks: `rank_picks` in one launch, and `place_picks` in the next.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...kernels.sync import wait_for_stores
from .operands import Ids, local_experts


class Sort(NamedTuple):
    """The tile table, and what the sort's first launch leaves for its second."""

    tile_experts_ptr: tl.tensor
    tile_picks_ptr: tl.tensor
    counts_ptr: tl.tensor  # [chunks, BLOCK_E]
    ranks_ptr: tl.tensor  # [chunks, CHUNK]


@triton.jit
def search_tile(
    ids: Ids, pick: tl.tensor, num_picks: tl.tensor, SEARCH: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the expert of the tile that a pick starts, or -1, and the mask of that expert's picks.

    With no sort, every BLOCK_M-th of an expert's picks starts a tile.
    """
    experts = local_experts(ids, tl.arange(0, SEARCH), num_picks)
    expert = local_experts(ids, pick, num_picks)
    same_expert = experts == expert
    earlier = tl.sum((same_expert & (tl.arange(0, SEARCH) < pick)).to(tl.int32))
    return tl.where(earlier % BLOCK_M == 0, expert, -1), same_expert


@triton.jit
def picks_from(first: tl.tensor, same_expert: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Return the picks of the tile that pick `first` starts, with -1 for none."""
    pick = tl.arange(0, same_expert.shape[0])
    same_expert &= pick >= first
    row = tl.where(same_expert, tl.cumsum(same_expert.to(tl.int32)) - 1, -1)
    return tl.max(tl.where(row[None, :] == tl.arange(0, BLOCK_M)[:, None], pick[None, :], -1), 1)


@triton.jit
def _clear(ptr: tl.tensor, length: tl.tensor, chunks: tl.tensor, CHUNK: tl.constexpr) -> None:
    """Store -1 in this program's share of a tensor."""
    for start in range(tl.program_id(0) * CHUNK, length, chunks * CHUNK):
        index = start + tl.arange(0, CHUNK)
        tl.store(ptr + index, -1, mask=index < length)


@triton.jit
def rank_picks(
    ids: Ids,
    sort: Sort,
    num_picks: tl.tensor,
    num_tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_E: tl.constexpr,
    CHUNK: tl.constexpr,
    CDNA: tl.constexpr,
) -> None:
    """Count a chunk's picks by expert, number each among its expert's, and clear the table."""
    picks = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    counts_ptr = sort.counts_ptr + tl.program_id(0) * BLOCK_E
    tl.store(counts_ptr + tl.arange(0, BLOCK_E), 0)
    experts = local_experts(ids, picks, num_picks)
    wait_for_stores(CDNA)
    ranks = tl.atomic_add(counts_ptr + experts, 1, experts >= 0, sem="relaxed", scope="cta")
    tl.store(sort.ranks_ptr + picks, ranks)
    _clear(sort.tile_experts_ptr, num_tiles, tl.cdiv(num_picks, CHUNK), CHUNK)
    _clear(sort.tile_picks_ptr, num_tiles * BLOCK_M, tl.cdiv(num_picks, CHUNK), CHUNK)


@triton.jit
def place_picks(
    ids: Ids,
    sort: Sort,
    num_picks: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_E: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Write a chunk's picks into the table, after their experts' picks from earlier chunks."""
    ROWS: tl.constexpr = max(4 * CHUNK // BLOCK_E, 1)
    picks, chunks = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK), tl.cdiv(num_picks, CHUNK)
    experts, ranks = local_experts(ids, picks, num_picks), tl.load(sort.ranks_ptr + picks)
    total, earlier = tl.zeros((ROWS, BLOCK_E), tl.int32), tl.zeros((ROWS, BLOCK_E), tl.int32)
    for start in range(0, chunks, ROWS):
        chunk = start + tl.arange(0, ROWS)[:, None]
        counts_ptrs = sort.counts_ptr + chunk * BLOCK_E + tl.arange(0, BLOCK_E)[None, :]
        counts = tl.load(counts_ptrs, chunk < chunks, 0, cache_modifier=".cg")  # atomics skip L1
        total += counts
        earlier += tl.where(chunk < tl.program_id(0), counts, 0)

    tiles = tl.cdiv(tl.sum(total, 0), BLOCK_M)
    starts = (tl.cumsum(tiles) - tiles) * BLOCK_M + tl.sum(earlier, 0)
    places = tl.gather(starts, tl.maximum(experts, 0), 0) + ranks
    tl.store(sort.tile_picks_ptr + places, picks, experts >= 0)
    opens_tile = (experts >= 0) & (places % BLOCK_M == 0)
    tl.store(sort.tile_experts_ptr + places // BLOCK_M, experts, opens_tile)
