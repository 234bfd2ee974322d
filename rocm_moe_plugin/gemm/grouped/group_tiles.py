"""Finding a tile's group from the sizes, on the GPU.

A negative size counts as 0 and groups are cut off at the last row, so no sizes can lead outside
a tensor. The rows past their sum make one more group, numbered G, whose tiles are stored as zeros.

A program is persistent: it takes `tiles_per_program` tiles in turn, so a small grid caps the
compute units used. Triton specialises an argument that is 1, so the usual launch has no such loop.
"""

import triton
import triton.language as tl

from ...kernels.fp8 import narrow


@triton.jit
def work_at(turn: tl.tensor) -> tl.tensor:
    return tl.program_id(0) + turn * tl.num_programs(0)


@triton.jit
def _sizes(sizes_ptr: tl.tensor, G: tl.tensor, M: tl.tensor, BLOCK_G: tl.constexpr) -> tl.tensor:
    group = tl.arange(0, BLOCK_G)
    sizes = tl.load(sizes_ptr + group, mask=group < G, other=M).to(tl.int64)
    return tl.minimum(tl.maximum(sizes, 0), M)


@triton.jit
def group_rows(
    sizes_ptr: tl.tensor, G: tl.tensor, M: tl.tensor, group: tl.tensor, BLOCK_G: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a group's first row and its number of rows."""
    sizes = _sizes(sizes_ptr, G, M, BLOCK_G)
    start = tl.minimum(tl.sum(tl.where(tl.arange(0, BLOCK_G) < group, sizes, 0)), M)
    return start, tl.minimum(tl.maximum(tl.load(sizes_ptr + group), 0), M - start).to(tl.int32)


@triton.jit
def find_tile(
    sizes_ptr: tl.tensor,
    G: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    turn: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_G: tl.constexpr,  # more than G
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the group, first row, first column and height of this turn's tile; 0 past the end.

    Within a group, up to 8 row tiles run side by side, sharing weights in the L2.
    """
    work, sizes = work_at(turn), _sizes(sizes_ptr, G, M, BLOCK_G)
    sums = tl.cumsum(sizes)
    sizes = (tl.minimum(sums, M) - tl.minimum(sums - sizes, M)).to(tl.int32)
    heights, tiles_n = tl.cdiv(sizes, BLOCK_M), tl.cdiv(N, BLOCK_N)
    tile_ends = tl.cumsum(heights)
    earlier = tile_ends <= work // tiles_n
    own = ~earlier & (tile_ends - heights <= work // tiles_n)
    group, start = tl.sum(earlier.to(tl.int32)), tl.sum(tl.where(earlier, sizes, 0))
    size = tl.sum(tl.where(own, sizes, 0))

    work -= tl.sum(tl.where(earlier, heights, 0)) * tiles_n
    band = work // (8 * tiles_n) * 8
    height = tl.maximum(tl.minimum(tl.cdiv(size, BLOCK_M) - band, 8), 1)
    work %= 8 * tiles_n
    row = (band + work % height) * BLOCK_M
    rows = tl.minimum(tl.maximum(size - row, 0), BLOCK_M)
    return (
        group.to(tl.int64),
        (start + row).to(tl.int64),
        (work // height * BLOCK_N).to(tl.int64),
        rows,
    )


@triton.jit
def store_tile(
    tile: tl.tensor, y_ptr: tl.tensor, stride: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> None:
    row, column = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    inside = (row < rows) & (column < columns)
    tl.store(y_ptr + (row * stride + column), narrow(tile, y_ptr.dtype.element_ty), mask=inside)
