"""One tile of a product with a weight of any format, for experts and the grouped GEMM.

The format's K loop is picked at compile time. `tile_constants` gives the kernel its `T`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..formats.spec import PLAIN, WeightFormat
from ..runtime.device import Device
from ..runtime.libraries import triton_interprets
from .launch import Launch
from .loops.blockscale import blockscale_tile
from .loops.decode import decode_tile
from .loops.dense import dense_tile
from .loops.four_bit import four_bit_tile
from .loops.mxfp8 import mxfp8_tile
from .loops.rowscale import rowscale_tile
from .operands import Matrix, Rows, Tile, Zeros


class WeightKind(NamedTuple):
    """What a compiled kernel depends on, of a weight."""

    spec: WeightFormat
    dtype: str
    layout: str
    small_scales: bool = False
    rows: int = 0  # as `Tile.ROWS`


def tile_constants(gpu: Device, launch: Launch, kind: WeightKind, *, aligned: bool = True) -> Tile:
    """Return a product's constants. `aligned` says that no tile starts inside a scale block.

    A kernel that may get four-bit weights is launched with `cdna_convert.link_options`.
    """
    loop = "row" if kind.spec.loop == "block" and not aligned else kind.spec.loop
    by_lane = _loads_by_lane(gpu, launch, kind)
    return Tile(
        FORMAT=loop,
        BITS=kind.spec.bits,
        GROUP=kind.spec.group,
        SCALE_ROWS=kind.spec.scale_rows,
        SMALL_SCALES=kind.small_scales,
        DECODE=_decoding(gpu, kind),
        LANE=_lane(gpu, launch, loop, by_lane),
        MMA_WARPS=launch.warps if by_lane else 0,
        FP8=kind.dtype,
        NATIVE=gpu.has_fp8_matmul(kind.dtype),
        SHUFFLED=kind.layout != PLAIN,
        LAYOUT=kind.layout,
        ROWS=kind.rows,
        BLOCK_M=launch.block_m,
        BLOCK_N=launch.block_n,
        BLOCK_K=launch.block_k,
        STAGES=launch.stages,
        WEIGHT_LEFT=launch.weight_left,
        CDNA=gpu.is_cdna,
    )


def _decoding(gpu: Device, kind: WeightKind) -> str:
    """Return `Tile.DECODE`."""
    if gpu.is_nvidia:
        return "bf16"
    if triton_interprets():
        return "fp32"
    if not kind.spec.is_packed:
        is_native = gpu.arch == "gfx950" and gpu.has_fp8_matmul(kind.dtype)
        return "scaled" if kind.spec.loop == "mxfp8" and is_native else "fp32"
    return "fp16" if gpu.is_rdna else {"gfx942": "fp8", "gfx950": "fp4"}.get(gpu.arch, "fp32")


def _loads_by_lane(gpu: Device, launch: Launch, kind: WeightKind) -> bool:
    """Return whether NVIDIA loads a weight as CDNA does: each lane, what it feeds the matrix unit.

    With one stage, nothing then passes through LDS. With more, INT4's reads of it avoid the bank
    conflicts of 128-byte rows, and its zero points stay out of it.
    """
    fits = launch.weight_left and launch.block_n >= 16 * launch.warps
    if kind.layout != PLAIN:
        return gpu.is_nvidia and fits and kind.spec.is_packed
    conflicts = kind.spec.loop == "int4" and (launch.block_k > 128 or "zero" in kind.spec.parts)
    return gpu.is_nvidia and fits and (launch.stages == 1 or (conflicts and launch.block_m == 8))


def _lane(gpu: Device, launch: Launch, loop: str, by_lane: bool) -> int:
    """Return how many consecutive values along K Triton gives each lane of the matrix unit.

    Results are right with any number; with a wrong one, decoded weights pass through LDS.
    """
    if not gpu.is_nvidia:
        return 8
    if loop not in ("int4", "mxfp4", "nvfp4"):
        return 4
    rows = launch.block_n if launch.weight_left else launch.block_m
    if gpu.arch == "sm_90" and rows >= 64 and launch.block_m >= 16 and launch.warps >= 4:
        return 2  # wgmma
    # It goes by the step's narrowest load, which is of FP4's scales unless they came a step ahead.
    return 4 if loop == "int4" or (by_lane and launch.stages > 1) else 8


@triton.jit
def zeros_of(
    stack_ptr: tl.tensor, index: tl.tensor, N: tl.tensor, K: tl.constexpr, T: tl.constexpr
) -> Zeros:
    """Return the zero points of one matrix [N, K] of a stack."""
    words = (N + 7) // 8
    return Zeros(stack_ptr + index.to(tl.int64) * words * (K // T.GROUP), words, 0, 1)


@triton.jit
def product_tile(
    x: Rows,
    w: Matrix,
    n0: tl.tensor,  # the tile's first row of the weight
    columns: tl.tensor,  # rows of the weight from there on; the tile's others are not defined
    first: tl.tensor,
    last: tl.tensor,
    K: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Return x @ W.T over steps `first` to `last` of BLOCK_K, as fp32 [BLOCK_M, BLOCK_N]."""
    if (T.FORMAT == "block" or T.FORMAT == "row") and T.BLOCK_K > 128:
        tl.static_assert(K % 128 == 0 and (T.FORMAT == "block" or T.GROUP is None))
        w_ptr = w.ptr + n0.to(tl.int64) * w.stride
        w_scale_ptr = None if T.GROUP is None else w.scale_ptr + n0 // 128 * w.scale_stride_n
        tile = decode_tile(
            x, w_ptr, w_scale_ptr, w.stride, columns, K, first, last, K % T.BLOCK_K != 0, T
        )
        if T.GROUP is None:
            row = tl.arange(0, T.BLOCK_N)
            scale = tl.load(w.scale_ptr + (n0 + row) * w.scale_stride_n, row < columns, 0.0)
            tile *= scale[None, :]
        return tile
    elif T.FORMAT == "block":
        w_ptr = w.ptr + n0.to(tl.int64) * w.stride
        w_scale_ptr = w.scale_ptr + n0 // 128 * w.scale_stride_n
        return blockscale_tile(
            x, w_ptr, w_scale_ptr, w.stride, columns, K, first, last, K % 128 != 0, T
        )
    elif T.FORMAT == "row":
        return rowscale_tile(x, w, n0, columns, first, last, K, T)
    elif T.FORMAT == "mxfp8":
        return mxfp8_tile(x, w, n0, columns, first, last, K, T)
    elif T.FORMAT == "dense":
        return dense_tile(x, w, n0, columns, first, last, K, T)
    else:
        return four_bit_tile(x, w, n0, columns, first, last, K, T)
