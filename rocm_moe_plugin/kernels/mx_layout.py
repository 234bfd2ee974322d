"""Addressing weights in the layouts of `formats.mx_layout`."""

import triton
import triton.language as tl


@triton.jit
def stored_rows(n: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Return where rows n of a weight are stored, among its rows."""
    if T.LAYOUT == "gate_up_panels":
        is_up = (n >= T.ROWS // 2).to(tl.int32)
        return ((n - is_up * (T.ROWS // 2)) >> 4 << 5) + is_up * 16 + (n & 15)
    else:
        return n


@triton.jit
def row_offsets(row: tl.tensor, LENGTH: tl.constexpr, PIECE: tl.constexpr) -> tl.tensor:
    """Return the offsets of stored rows of LENGTH elements, of which PIECE make 16 bytes."""
    return (row & -16) * LENGTH + (row & 15) * PIECE


@triton.jit
def scale_row_offsets(row: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Return the offsets of stored rows' first scales."""
    return (row & -32) * ((K + 255) // 256 * 8) + (row & 15) * 4 + (row >> 4 & 1)


@triton.jit
def scale_group_offsets(group: tl.tensor) -> tl.tensor:
    """Return the offsets from a row's first scale to those of these groups."""
    return (group >> 3) * 256 + (group & 3) * 64 + (group >> 1 & 2)
