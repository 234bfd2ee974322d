"""What kernels hand to a K loop: the two operands of a tile's product, and its constants."""

from typing import NamedTuple

import triton.language as tl


class Rows(NamedTuple):
    """BLOCK_M rows of activations, which may lie anywhere in their tensor."""

    ptr: tl.tensor
    offsets: tl.tensor  # [BLOCK_M]
    live: tl.tensor  # [BLOCK_M]; other rows are not read
    scale_ptr: tl.tensor  # None: the rows are not quantised
    scale_offsets: tl.tensor  # of `scale_rows`, all of which are read
    scale_stride: tl.tensor  # from one 128-wide block to the next


class Zeros(NamedTuple):
    """One expert's zero points: for each group along K, int32 words of eight rows."""

    ptr: tl.tensor
    stride: tl.tensor  # from one group to the next
    first_row: tl.tensor  # the weight's row n is at first_row + n * row_step
    row_step: tl.tensor


class Matrix(NamedTuple):
    """One expert's weight [N, K]. Four-bit values come eight to an int32."""

    ptr: tl.tensor
    stride: tl.tensor  # None: four-bit rows are dense, so their offsets and alignment are constants
    scale_ptr: tl.tensor  # None: the weight is not quantised
    scale_stride_n: tl.tensor
    scale_stride_k: tl.tensor
    global_scale: tl.tensor  # a number that multiplies the whole weight, or None
    zeros: Zeros | None


class Tile(NamedTuple):
    """The compile-time constants of a tile's product. Kernels take it as the constexpr `T`."""

    FORMAT: str  # the K loop: a `WeightFormat.loop`
    BITS: int
    GROUP: int | None  # values to a scale along K; None: one scale for each row
    SCALE_ROWS: int  # rows that share a scale
    SMALL_SCALES: bool  # `Fp4Weight.small_scales`
    DECODE: str  # what the GPU offers for decoding values; see `loops.four_bit_values`
    LANE: int  # consecutive values along K that each lane feeds the matrix unit
    MMA_WARPS: int  # NVIDIA's warps, if they load the weight by lane (see `load_indices`); or 0
    FP8: str  # the FP8 type's name
    NATIVE: bool  # the matrix unit multiplies that type
    SHUFFLED: bool
    LAYOUT: str
    ROWS: int  # the weight's N, if its layout reorders its scales; or else 0
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    STAGES: int
    WEIGHT_LEFT: bool  # compute y.T, so that few tokens make the product's narrow side
    CDNA: bool
