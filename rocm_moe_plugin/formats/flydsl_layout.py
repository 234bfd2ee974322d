"""The layout of INT4 experts for aiter's FlyDSL kernels, which ours read too.

Codes are signed, and lie in tiles of 16 rows by 16 codes, stored one after another. Byte i of a
word has its code i in the low bits, and code i + 4 in the high ones. Scales are stored as
[groups / 2, N, 2]. Both tensors keep the shapes of the plain layout.
"""

import torch

_SIGNS = 0x88  # flipping them turns codes with a zero of 8 into signed ones, and back


def shuffle_values(packed: torch.Tensor) -> torch.Tensor:
    """Return compressed-tensors' codes [..., N, K / 8], or their bytes, in the layout."""
    byte = packed.view(torch.uint8) ^ _SIGNS
    codes = torch.stack([byte & 0xF, byte >> 4], -1).view(-1, 2, 4)
    words = codes[:, 0] | codes[:, 1] << 4
    tiles = words.view(-1, 16, byte.shape[-1] // 8, 8).transpose(1, 2)
    return tiles.reshape(byte.shape).view(packed.dtype)


def plain_codes(packed: torch.Tensor) -> torch.Tensor:
    """Return the codes [..., N, K] of weights in the layout, as uint8 with a zero of 8."""
    byte = packed.view(torch.uint8) ^ _SIGNS
    words = byte.reshape(-1, byte.shape[-1] // 8, 16, 8).transpose(1, 2).reshape(-1, 4)
    return torch.stack([words & 0xF, words >> 4], 1).view(*byte.shape[:-1], -1)


def shuffle_scales(scale: torch.Tensor) -> torch.Tensor:
    """Return plain scales [..., N, groups] in the layout."""
    return scale.unflatten(-1, (-1, 2)).transpose(-3, -2).contiguous().view(scale.shape)


def plain_scales(scale: torch.Tensor) -> torch.Tensor:
    """Undo `shuffle_scales`."""
    *stack, n, _ = scale.shape
    return scale.reshape(*stack, -1, n, 2).transpose(-3, -2).flatten(-2)
