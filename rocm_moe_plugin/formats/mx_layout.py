"""aiter's layouts of MXFP4 and MXFP8 experts on gfx950, which our kernels read too.

The values are in `layout`'s panels of 16 rows. With "gate_up_panels", the panels of a matrix's two
halves alternate: 16 gate rows, 16 up rows, and so on.

The scales follow the rows as they are stored, in blocks of 32 rows by 8 groups. In a block, that
of row r and group g is byte `g % 4 * 64 + r % 16 * 4 + g // 4 * 2 + r // 16`. So a row's groups are
padded to a multiple of 8, with bytes that may be anything.
"""

from __future__ import annotations

import torch

from .layout import shuffle, unshuffle
from .spec import GATE_UP_PANELS, PLAIN

_NAN = 0xFF


def shuffle_values(values: torch.Tensor, layout: str) -> torch.Tensor:
    """Return plain values [..., N, K] in a layout."""
    return values if layout == PLAIN else shuffle(_reorder(values, layout, (2, -1, 16)))


def plain_values(values: torch.Tensor, layout: str) -> torch.Tensor:
    """Undo `shuffle_values`."""
    return values if layout == PLAIN else _reorder(unshuffle(values), layout, (-1, 2, 16))


def shuffle_scales(scale: torch.Tensor, layout: str) -> torch.Tensor:
    """Return plain scale bytes [..., N, groups] in a layout. Padding is NaN, so misreads show."""
    if layout == PLAIN:
        return scale
    scale = _reorder(scale, layout, (2, -1, 16))
    if missing := -scale.shape[-1] % 8:
        scale = torch.nn.functional.pad(scale, (0, missing), value=_NAN)
    blocks = scale.reshape(-1, 2, 16, scale.shape[-1] // 8, 2, 4)
    return blocks.permute(0, 3, 5, 2, 4, 1).reshape(scale.shape)


def plain_scales(scale: torch.Tensor, layout: str, groups: int) -> torch.Tensor:
    """Undo `shuffle_scales`."""
    if layout == PLAIN:
        return scale
    blocks = scale.reshape(-1, scale.shape[-1] // 8, 4, 16, 2, 2)
    rows = blocks.permute(0, 5, 3, 1, 4, 2).reshape(scale.shape)
    return _reorder(rows, layout, (-1, 2, 16))[..., :groups]


def scales_by_matrix(scale: torch.Tensor, values: torch.Tensor, layout: str) -> torch.Tensor:
    """Return scales as [E, N, groups]. aiter shuffles a stack's as one matrix, and may add rows."""
    if layout == PLAIN or scale.dim() == values.dim():
        return scale
    experts, n, _ = values.shape
    return scale[: experts * n].view(experts, n, -1)


def _reorder(matrix: torch.Tensor, layout: str, rows: tuple[int, int, int]) -> torch.Tensor:
    """Return a matrix with its rows cut as `rows`, and the outer cuts swapped for gate and up."""
    if layout != GATE_UP_PANELS:
        return matrix
    return matrix.unflatten(-2, rows).transpose(-4, -3).flatten(-4, -2)
