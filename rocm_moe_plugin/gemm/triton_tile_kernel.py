"""One tile of an FP8 block-scale product: what the linear, grouped and expert kernels share.

One step of the loop is one 128-wide scale block: an FP8 product, scaled and added in fp32.
A tile of W never spans two scale rows, so its scale is a scalar.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from .triton_fp8 import INTERPRETED, quantize_rows, widen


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
def blockscale_tile(
    x_ptr: tl.tensor,
    x_offsets: tl.tensor,  # [BLOCK_M], of each row
    x_live: tl.tensor,  # [BLOCK_M]; other rows are not read
    x_scale_ptr: tl.tensor,  # None: x is not yet quantised, and that is done here
    x_scale_offsets: tl.tensor,  # of `scale_rows`, all of which are read
    x_scale_stride_k: tl.tensor,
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
    BLOCK_M: tl.constexpr = x_offsets.shape[0]
    k = tl.arange(0, 128)[None, :]
    x_offsets = x_offsets[:, None] + k
    # Past the weight's edge a tile reads its last rows again, which is cheaper than a mask.
    if SHUFFLED:  # 16 rows by half a block are 1024 consecutive bytes: one load of a 64-lane wave
        PANELS: tl.constexpr = BLOCK_N // 16
        piece = tl.arange(0, 2 * PANELS)[:, None]
        panel = tl.minimum(piece % PANELS, columns_left // 16 - 1)
        w_offsets = panel * (16 * w_stride) + piece // PANELS * 1024 + tl.arange(0, 1024)[None, :]
    else:
        w_offsets = tl.minimum(tl.arange(0, BLOCK_N), columns_left - 1)[:, None] * w_stride + k

    acc = tl.zeros((BLOCK_N, BLOCK_M) if WEIGHT_LEFT else (BLOCK_M, BLOCK_N), tl.float32)
    for block in tl.range(first, last, num_stages=STAGES):  # this prefetches the scales as well
        x_mask = x_live[:, None]
        if SHUFFLED:  # load flat, and unshuffle by renaming: the tiles are the MFMA's own
            w = tl.load(w_ptr + block * 2048 + w_offsets)
            w = w.reshape(2, PANELS, 4, 16, 16).permute(1, 3, 0, 2, 4).reshape(BLOCK_N, 128)
        elif RAGGED_K:
            x_mask &= k < K - block * 128
            w = tl.load(w_ptr + block * 128 + w_offsets, mask=k < K - block * 128, other=0.0)
        else:
            w = tl.load(w_ptr + block * 128 + w_offsets)
        x = tl.load(x_ptr + block * 128 + x_offsets, mask=x_mask, other=0.0)

        if x_scale_ptr is None:
            x, scale = quantize_rows(x, FP8, NATIVE)
        else:
            scale = tl.load(x_scale_ptr + block * x_scale_stride_k + x_scale_offsets)
            scale = _head(scale, BLOCK_M)
        scale *= tl.load(w_scale_ptr + block)
        if not NATIVE:
            x, w = _widen_operands(x, w, FP8, W_SKIPS_LDS=CDNA and SHUFFLED and BLOCK_M <= 32)
        if WEIGHT_LEFT:
            acc += tl.dot(w, x.T) * scale[None, :]
        else:
            acc += tl.dot(x, w.T) * scale[:, None]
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
def arrives_last(counter_ptr: tl.tensor, PARTS: tl.constexpr, CDNA: tl.constexpr) -> tl.tensor:
    """Count this split-K program's partial sum as stored, and return whether it is the last.

    The last program must add up the partial sums and reset the counter. No program waits.
    """
    wait_for_stores(CDNA)  # one thread releases for all
    return tl.atomic_add(counter_ptr, 1, sem="acq_rel", scope="gpu") == PARTS - 1


@triton.jit
def sum_parts(parts: tl.tensor, inside: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Add up consecutive split-K partial sums, in a fixed order so that results repeat."""
    total = tl.load(parts, mask=inside, cache_modifier=".cg")
    for i in tl.static_range(1, PARTS):
        total += tl.load(parts + i * parts.numel, mask=inside, cache_modifier=".cg")
    return total
