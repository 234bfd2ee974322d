"""Launch settings for the Triton GEMM: a small rule on (device, M, N, K). Needs no torch.

NVIDIA's rule is fitted to sweeps on an H200. AMD's is reasoned from wave size, CU count and the
compiled kernels' registers and LDS (docs/kernels.md), and has not been timed.
"""

from __future__ import annotations

from dataclasses import replace

from ...formats.spec import BLOCK, blocks
from ...kernels.launch import MAX_SPLITS, Launch, gains_from_long_steps
from ...runtime.device import Device

LARGEST_BUCKET = 4096


def bucket(m: int) -> int:
    """Settings change only from one bucket to the next, so a few launches compile them all."""
    return m if m == 1 else min(max(1 << (m - 1).bit_length(), 8), LARGEST_BUCKET)


def launch_settings(
    device: Device, m: int, n: int, k: int, *, shuffled: bool, quantized: bool
) -> Launch:
    """`m` is a bucket; `quantized` says that the input is FP8 already."""
    # AMD's rule keeps to tiles, whose loads suit the shuffled layout. `tune` tries the GEMV there.
    if m == 1 and not device.is_amd and (gemv := gemv_launch(device, n, k, quantized)):
        return gemv
    m = max(m, 8)
    if device.is_nvidia:
        return _nvidia(device, m, n, k, shuffled, quantized)
    if device.is_amd:
        return _amd(device, m, n, k, quantized)
    # The interpreter's time goes by steps, not by their size. It rehearses each decode path.
    if m <= 16:
        return Launch(16, 128, min(2, blocks(k)), weight_left=True, quantizes=not quantized)
    return Launch(64, 128)


def gemv_launch(device: Device, n: int, k: int, quantized: bool) -> Launch | None:
    """Return the GEMV launch for one token, or None if the shape does not suit it."""
    chunks = max(count for count in range(1, MAX_SPLITS + 1) if blocks(k) % count == 0)
    if k % BLOCK or chunks < min(4, blocks(k)):
        return None
    tile = Launch(16, 128, chunks, weight_left=True, quantizes=not quantized, gemv=True)
    if not device.is_gpu:  # the interpreter's time depends on the number of programs
        return replace(tile, block_n=1024)
    per_cu, one_step = n * chunks / (128 * device.compute_units), chunks == blocks(k)
    if one_step and per_cu > 8:  # unsplit tiles fill the GPU too, and pipeline their loads
        return None
    if device.is_nvidia and blocks(k) % 8 == 0 and n >= 12 * device.compute_units:
        # Eight rows of the weight to a program are whole cache lines of a shuffled one.
        return replace(tile, block_m=8, block_n=64, splits=8, warps=2, stages=3)
    if per_cu < (3 if one_step else 1) or not device.has_fp8_matmul(device.fp8):
        tile = replace(tile, block_n=64)
    return replace(tile, block_m=8 if chunks <= 8 else 16, stages=3) if device.is_nvidia else tile


def _splits(programs: int, tiles: int, k: int, min_blocks: int) -> int:
    """As many as make up `programs`, while each still has `min_blocks` steps to pay for its sum."""
    return max(1, min(programs // tiles, blocks(k) // min_blocks, MAX_SPLITS))


def even_splits(steps: int, wanted: int) -> int:
    """Return the fewest splits whose longest is as short as that of `wanted` splits."""
    longest = -(-steps // max(1, min(wanted, MAX_SPLITS)))
    return -(-steps // longest)


def _nvidia(device: Device, m: int, n: int, k: int, shuffled: bool, quantized: bool) -> Launch:
    cus = device.compute_units
    # Every tile quantises the same input again. That beats a launch of its own for a few rows,
    # or for a weight so small that launches are most of the time.
    if not quantized and (m == 8 or (m == 16 and (k <= 512 or n * k <= 1 << 23))):
        tile = Launch(m, 128 if n > 192 * cus else 64, stages=3, weight_left=True, quantizes=True)
        tiles = tile.tiles(m, n)
        return tile if tiles >= 2 * cus else replace(tile, splits=_splits(5 * cus, tiles, k, 3))

    # wgmma's left operand is 64 rows, and may come from registers, where unshuffling leaves it.
    square = Launch(64, 64, weight_left=shuffled)
    squares = square.tiles(m, n)
    if m <= 32 or (m == 64 and squares < cus // (2 if shuffled else 8)):
        tile = Launch(min(max(m, 16), 32), 64, weight_left=True)
    elif squares < (3 * cus if m == 64 else 3 * cus // 2) or (m == 64 and shuffled and k > 4096):
        tile = square
    elif m > 64 and (shuffled or k > 4096):
        tile = replace(square, block_m=128)
    else:
        tile = replace(square, block_n=128)

    tiles, roomy = tile.tiles(m, n), device.facts.has_large_shared_memory
    if roomy and not shuffled and k >= 8192 and tiles >= 16 * cus:
        return Launch(128, 128, warps=8, stages=5)  # least L2 traffic, once tails do not matter
    min_blocks = 4 if tile.block_m <= 32 else 7
    splits = max(_splits(cus, tiles, k, min_blocks), _splits(2 * cus, tiles, k, 14))

    # The fewer programs share an SM, the deeper the pipeline that each needs, and has room for.
    per_sm = -(-tiles * splits // cus)
    if tile.block_n == 128:
        stages = 4 if per_sm == 1 else 3
    elif m > 64:
        stages = 4
    else:
        sparse = tiles * splits <= {16: 2.0, 32: 1.2, 64: 1.0}[tile.block_m] * cus
        stages = 7 if roomy and sparse and blocks(k) > 4 else 4 if per_sm <= 3 else 3
    return replace(tile, splits=splits, stages=stages)


def _amd(device: Device, m: int, n: int, k: int, quantized: bool) -> Launch:
    cus, native = device.compute_units, device.has_fp8_matmul(device.fp8)
    wide = Launch(64, 128, warps=256 // device.wave_size)
    folds = m == 8 and not quantized  # only folded tokens are cheap enough to quantise in the loop
    if gains_from_long_steps(device, folds) and m <= 32 and k % BLOCK == 0:
        tile = Launch(m if folds else max(m, 16), 64, stages=1, quantizes=folds)
        tile = replace(tile, block_k=512 if k > 256 else 256)
        # While one workgroup multiplies, a second keeps the CU's loads in flight.
        return replace(tile, splits=even_splits(tile.steps(k), -(-2 * cus // tile.tiles(m, n))))
    if device.is_rdna and k % 16:  # unaligned rows are loaded by the byte, each to a register
        tile = Launch(16, 32, stages=1)
    elif m <= 16:  # four waves side by side, each on its own 16 rows of the weight
        tile = Launch(16, 64)
    elif not (device.is_cdna or native):  # RDNA 3 holds each fp16 operand twice: 16 x 16 a wave
        tile = Launch(32, 64, warps=8) if m == 32 else Launch(64, 64, warps=16)
    elif m == 32 or (m == 64 and not native) or wide.tiles(m, n) * 16 <= cus:
        tile = Launch(32, 64)
    elif m == 64 or Launch(128, 128).tiles(m, n) < cus:
        tile = wide
    else:
        return Launch(128, 128, warps=8)
    # A workgroup has one step's loads in flight, so bandwidth takes several to a CU. Narrow
    # tiles leave registers for four, and wide ones for two, and for the parts of a few splits.
    per_cu, most = (4, MAX_SPLITS) if tile.block_m <= 32 else (2, 8 if device.is_cdna else 4)
    return replace(tile, splits=min(_splits(per_cu * cus, tile.tiles(m, n), k, 4), most))
