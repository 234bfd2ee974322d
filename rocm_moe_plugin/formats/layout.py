"""aiter's (16, 16) weight layout, which our Triton GEMM reads too.

The matrix is cut into tiles of 16 rows by 16 bytes, stored one after another. So in rows of K
bytes, byte k of row n lies at `(n // 16) * 16 * K + (k // 16) * 256 + (n % 16) * 16 + k % 16`.
The tensor keeps its shape: nothing about it shows which layout it is in.
"""

import torch


def shuffle(weight: torch.Tensor) -> torch.Tensor:
    """Return a new, dense tensor in the shuffled layout."""
    *lead, n, k = weight.shape
    return _swap(weight, (*lead, n // 16, 16, k * weight.itemsize // 16, 16))


def unshuffle(weight: torch.Tensor) -> torch.Tensor:
    """Return a new, dense tensor in the plain layout."""
    *lead, n, k = weight.shape
    return _swap(weight, (*lead, n // 16, k * weight.itemsize // 16, 16, 16))


def _swap(weight: torch.Tensor, tiles: tuple[int, ...]) -> torch.Tensor:
    swapped = weight.view(torch.uint8).reshape(tiles).transpose(-3, -2)
    swapped = swapped.clone(memory_format=torch.contiguous_format)
    return swapped.view(weight.dtype).view(weight.shape)
