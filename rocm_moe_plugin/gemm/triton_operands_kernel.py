"""The two operands of a tile's product, as kernels hand them to a format's K loop."""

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


class Matrix(NamedTuple):
    """One expert's weight [N, K]. Four-bit values come eight to an int32."""

    ptr: tl.tensor
    stride: tl.tensor  # None: four-bit rows are dense, so their offsets and alignment are constants
    scale_ptr: tl.tensor
    scale_stride_n: tl.tensor
    scale_stride_k: tl.tensor
    global_scale: tl.tensor  # a number that multiplies the whole weight, or None
