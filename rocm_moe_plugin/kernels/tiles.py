"""Addressing and converting the tiles that the K loops load."""

import triton
import triton.language as tl

from .fp8 import widen


@triton.jit
def widen_operands(
    x: tl.tensor, w: tl.tensor, FP8: tl.constexpr, W_SKIPS_LDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Convert FP8 bytes to fp16, for GPUs whose matrix unit has no FP8."""
    if W_SKIPS_LDS:
        return _widen_once(_regroup_k(x), FP8), widen(_regroup_k(w), FP8)
    else:
        return _widen_once(x, FP8), _widen_once(w, FP8)


@triton.jit
def _widen_once(tile: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Convert to fp16 before the tile goes through LDS, so that each value is converted once.

    Triton would sink the conversion into every wave that reads the tile, but not past a join.
    """
    tile = widen(tile, FP8)
    return tl.join(tile, tile).split()[0]


@triton.jit
def _regroup_k(tile: tl.tensor) -> tl.tensor:
    """Permute K so that a lane's 16 loaded bytes feed two consecutive fp16 MFMAs, 8 to each.

    The product is unchanged as long as both operands are permuted.
    """
    return tile.reshape(tile.shape[0], 2, 4, 2, 8).permute(0, 1, 3, 2, 4).reshape(tile.shape)


@triton.jit
def head(vector: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    """Return vector[:LENGTH]. Triton has no slices."""
    if vector.shape[0] == LENGTH:
        return vector
    else:
        return head(vector.reshape(2, vector.shape[0] // 2).T.split()[0], LENGTH)


@triton.jit
def scale_rows(BLOCK_M: tl.constexpr, WEIGHT_LEFT: tl.constexpr) -> tl.tensor:
    """Return the row indices at which a K loop loads the activations' scales.

    With WEIGHT_LEFT each thread needs many rows' scales, and would load them all itself. Repeating
    the indices to the workgroup's width makes Triton load them once and share them.
    """
    return tl.arange(0, 128) % BLOCK_M if WEIGHT_LEFT else tl.arange(0, BLOCK_M)


@triton.jit
def load_indices(
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PER_ROW: tl.constexpr,
    BY_LANE: tl.constexpr,
    MMA_WARPS: tl.constexpr = 0,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the row and the index within it at which to load a [BLOCK_N, PER_ROW] tile.

    `BY_LANE` has each lane of a 64-lane wave load just what it feeds the MFMA, so that nothing
    passes through LDS: 32 weights of one row, with 16 rows by 128 weights to the wave.
    `MMA_WARPS` warps of NVIDIA's do the same with 8 rows each, and then the 8 below them.
    """
    if BY_LANE:
        EACH: tl.constexpr = PER_ROW * 32 // BLOCK_K
        lane = tl.arange(0, BLOCK_N * BLOCK_K // 32)[:, None]
        if MMA_WARPS:
            warp, turn = lane // 32 % MMA_WARPS, lane % (4 * BLOCK_N) // (32 * MMA_WARPS)
            row = (turn // 2 * MMA_WARPS + warp) * 16 + turn % 2 * 8 + lane // 4 % 8
            run = lane // (4 * BLOCK_N) * 4 + lane % 4
        else:
            row = lane // 64 % (BLOCK_N // 16) * 16 + lane % 16
            run = lane // (4 * BLOCK_N) * 4 + lane // 16 % 4
        return row, run * EACH + tl.arange(0, EACH)[None, :]
    else:
        return tl.arange(0, BLOCK_N)[:, None], tl.arange(0, PER_ROW)[None, :]


@triton.jit
def lanes_to_rows(
    tile: tl.tensor, BLOCK_N: tl.constexpr, EACH: tl.constexpr, MMA_WARPS: tl.constexpr
) -> tl.tensor:
    """Return a tile that was loaded by lane, EACH values to one, with its rows in order."""
    RUNS: tl.constexpr = tile.numel // (4 * EACH * BLOCK_N)
    if MMA_WARPS:
        tile = tile.reshape(RUNS, BLOCK_N // (16 * MMA_WARPS), 2, MMA_WARPS, 8, 4 * EACH)
        tile = tile.permute(1, 3, 2, 4, 0, 5)
    else:
        tile = tile.reshape(RUNS, BLOCK_N // 16, 4, 16, EACH).permute(1, 3, 0, 2, 4)
    return tile.reshape(BLOCK_N, 4 * EACH * RUNS)


@triton.jit
def deal_to_lanes(tile: tl.tensor, LANE: tl.constexpr, EACH: tl.constexpr = 32) -> tl.tensor:
    """Reorder K so that each lane of the matrix unit gets EACH consecutive values: one load.

    Four lanes share a row, and take LANE values in turn. A product allows any order of K that
    both of its sides follow.
    """
    ROWS: tl.constexpr = tile.shape[0]
    tile = tile.reshape(ROWS, tile.numel // ROWS // (4 * EACH), 4, EACH // LANE, LANE)
    return tile.permute(0, 1, 3, 2, 4).reshape(ROWS, tile.numel // ROWS)


@triton.jit
def weight_offsets(
    stride: tl.tensor, rows: tl.tensor, SHUFFLED: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Return the offsets of a tile's first block. Past `rows` it reads the last again: no mask."""
    if SHUFFLED:  # 16 rows by half a block are 1024 consecutive bytes: one load of a 64-lane wave
        PANELS: tl.constexpr = BLOCK_N // 16
        piece = tl.arange(0, 2 * PANELS)[:, None]
        panel = tl.minimum(piece % PANELS, rows // 16 - 1)
        return panel * (16 * stride) + piece // PANELS * 1024 + tl.arange(0, 1024)[None, :]
    else:
        row = tl.minimum(tl.arange(0, BLOCK_N), rows - 1)
        return row[:, None] * stride + tl.arange(0, 128)[None, :]


@triton.jit
def unshuffled(tile: tl.tensor) -> tl.tensor:
    """Return a shuffled block as [rows, 128]. Free on CDNA: the layout matches the MFMA operand."""
    return lanes_to_rows(tile, tile.numel // 128, 16, 0)
