"""One tile of an FP8 block-scale product: what the linear, grouped and expert kernels share.

One step of the loop is one 128-wide scale block: an FP8 product, scaled and added in fp32.
A tile of W never spans two scale rows, so its scale is a scalar.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from .triton_fp8 import INTERPRETED, quantize_rows, widen
from .triton_operands_kernel import Rows


@triton.jit
def _widen_operands(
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
def _head(vector: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    """Return vector[:LENGTH]. Triton has no slices."""
    if vector.shape[0] == LENGTH:
        return vector
    else:
        return _head(vector.reshape(2, vector.shape[0] // 2).T.split()[0], LENGTH)


@triton.jit
def scale_rows(BLOCK_M: tl.constexpr, WEIGHT_LEFT: tl.constexpr) -> tl.tensor:
    """Row indices for `blockscale_tile`'s load of the activation scales.

    With WEIGHT_LEFT each thread needs many rows' scales, and would load them all itself. Repeating
    the indices to the workgroup's width makes Triton load them once and share them.
    """
    return tl.arange(0, 128) % BLOCK_M if WEIGHT_LEFT else tl.arange(0, BLOCK_M)


@triton.jit
def load_indices(
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PER_ROW: tl.constexpr, BY_LANE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the row and the index within it at which to load a [BLOCK_N, PER_ROW] tile.

    `BY_LANE` has each lane of a 64-lane wave load just what it feeds the MFMA, so that nothing
    passes through LDS: 32 weights of one row, with 16 rows by 128 weights to the wave.
    """
    if BY_LANE:
        EACH: tl.constexpr = PER_ROW * 32 // BLOCK_K
        lane = tl.arange(0, BLOCK_N * BLOCK_K // 32)[:, None]
        row = lane // 64 % (BLOCK_N // 16) * 16 + lane % 16
        run = lane // (4 * BLOCK_N) * 4 + lane // 16 % 4
        return row, run * EACH + tl.arange(0, EACH)[None, :]
    else:
        return tl.arange(0, BLOCK_N)[:, None], tl.arange(0, PER_ROW)[None, :]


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
    """Return a shuffled block as [rows, 128]. On CDNA that only renames: its pieces are MFMA's."""
    ROWS: tl.constexpr = tile.numel // 128
    return tile.reshape(2, ROWS // 16, 4, 16, 16).permute(1, 3, 0, 2, 4).reshape(ROWS, 128)


@triton.jit
def blockscale_tile(
    x: Rows,  # if it is not yet quantised, that is done here
    w_ptr: tl.tensor,  # the tile's first row, and that row's first scale
    w_scale_ptr: tl.tensor,
    w_stride: tl.tensor,
    columns_left: tl.tensor,
    K: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
    SHUFFLED: tl.constexpr,
    RAGGED_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    WEIGHT_LEFT: tl.constexpr,  # compute y.T, so that few tokens make the product's narrow side
    CDNA: tl.constexpr,
) -> tl.tensor:
    """x @ W.T over scale blocks `first` to `last`, as fp32 [BLOCK_M, BLOCK_N]."""
    BLOCK_M: tl.constexpr = x.offsets.shape[0]
    k = tl.arange(0, 128)[None, :]
    x_offsets = x.offsets[:, None] + k
    w_offsets = weight_offsets(w_stride, columns_left, SHUFFLED, BLOCK_N)

    acc = tl.zeros((BLOCK_N, BLOCK_M) if WEIGHT_LEFT else (BLOCK_M, BLOCK_N), tl.float32)
    for block in tl.range(first, last, num_stages=STAGES):  # this prefetches the scales as well
        x_mask = x.live[:, None]
        if SHUFFLED:
            w = unshuffled(tl.load(w_ptr + block * 2048 + w_offsets))
        elif RAGGED_K:
            x_mask &= k < K - block * 128
            w = tl.load(w_ptr + block * 128 + w_offsets, mask=k < K - block * 128, other=0.0)
        else:
            w = tl.load(w_ptr + block * 128 + w_offsets)
        q = tl.load(x.ptr + block * 128 + x_offsets, mask=x_mask, other=0.0)

        if x.scale_ptr is None:
            q, scale = quantize_rows(q, FP8, NATIVE)
        else:
            scale = tl.load(x.scale_ptr + block * x.scale_stride + x.scale_offsets)
            scale = _head(scale, BLOCK_M)
        scale *= tl.load(w_scale_ptr + block)
        if not NATIVE:
            q, w = _widen_operands(q, w, FP8, W_SKIPS_LDS=CDNA and SHUFFLED and BLOCK_M <= 32)
        if WEIGHT_LEFT:
            acc += tl.dot(w, q.T) * scale[None, :]
        else:
            acc += tl.dot(q, w.T) * scale[:, None]
    return acc.T if WEIGHT_LEFT else acc


@triton.jit
def release_lds() -> None:
    """Wait for every wave to finish reading LDS. It ends each pass of a loop around a K loop.

    On gfx950 Triton loads tiles straight into LDS, and puts no barrier between the last reads of
    one pipelined loop and the first loads of the next, which can be of the same buffer.
    """
    if not INTERPRETED and is_hip():
        tl.debug_barrier()


@triton.jit
def wait_for_stores(CDNA: tl.constexpr) -> None:
    """Return once every thread's stores have left the compute unit."""
    if CDNA and not INTERPRETED:  # CDNA's barrier does not wait for stores
        tl.inline_asm_elementwise("s_waitcnt vmcnt(0)", "=v", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()


@triton.jit
def adds_up(
    arrivals_ptr: tl.tensor, PARTS: tl.constexpr, SUMS: tl.constexpr, CDNA: tl.constexpr
) -> tl.tensor:
    """Return whether this split-K program, which has stored its part, is to add up its tile's.

    With counters, the last to arrive is, and no program waits. Without, a second launch `SUMS`.
    """
    if arrivals_ptr is None:
        return SUMS
    else:
        wait_for_stores(CDNA)  # one thread releases for all
        counter_ptr = arrivals_ptr + tl.program_id(0)
        last = tl.atomic_add(counter_ptr, 1, sem="acq_rel", scope="gpu") == PARTS - 1
        tl.store(counter_ptr, 0, mask=last)
        return last


@triton.jit
def sum_parts(parts: tl.tensor, inside: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Add up consecutive split-K partial sums, in a fixed order so that results repeat."""
    total = tl.load(parts, mask=inside, cache_modifier=".cg")
    for i in tl.static_range(1, PARTS):
        total += tl.load(parts + i * parts.numel, mask=inside, cache_modifier=".cg")
    return total
