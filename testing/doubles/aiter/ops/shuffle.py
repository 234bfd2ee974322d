"""aiter's layouts, written as the place to which each element goes."""

import torch


def _stored_rows(n, alternate):
    """With `alternate`, 16 rows of the first half and 16 of the second are stored in turn."""
    row = torch.arange(n, device="cpu")[:, None]
    half, within = row // (n // 2), row % (n // 2)
    return within // 16 * 32 + half * 16 + within % 16 if alternate else row


def value_places(n, row_bytes, alternate):
    """The offset in its matrix of each byte of the values, [n, row_bytes]."""
    row, k = _stored_rows(n, alternate), torch.arange(row_bytes, device="cpu")
    return row // 16 * 16 * row_bytes + k // 16 * 256 + row % 16 * 16 + k % 16


def scale_places(n, groups, alternate):
    """The offset in its matrix of each scale, [n, groups]."""
    row, group = _stored_rows(n, alternate), torch.arange(groups, device="cpu")
    block = row // 32 * -(-groups // 8) + group // 8
    return block * 256 + group % 4 * 64 + row % 16 * 4 + group // 4 % 2 * 2 + row // 16 % 2


def int4_places(n, k):
    """The index of each INT4 code among its matrix's nibbles, low ones first, [n, k]."""
    byte = value_places(n, k, False)  # they are shuffled as bytes, and then packed
    return byte // 8 * 8 + byte % 4 * 2 + byte // 4 % 2


def int4_scale_places(n, groups):
    """The offset in its matrix of each INT4 scale, [n, groups]."""
    row, group = _stored_rows(n, False), torch.arange(groups, device="cpu")
    return group // 2 * 2 * n + row * 2 + group % 2


def shuffle_weight(x, layout=(16, 16), is_guinterleave=False, gate_up=False):
    assert layout == (16, 16)
    plain = x.detach().contiguous().view(torch.uint8)
    n, row_bytes = plain.shape[-2:]
    assert n % 16 == 0 and row_bytes % (64 if is_guinterleave else 16) == 0
    places = value_places(n, row_bytes, is_guinterleave and gate_up).flatten()
    shuffled = torch.empty_like(plain)
    shuffled.flatten(-2)[..., places] = plain.flatten(-2)
    shuffled = shuffled.view(x.dtype)
    shuffled.is_shuffled = True
    return shuffled


def shuffle_scale(src, experts_cnt=None, is_guinterleave=False, gate_up=False):
    """Where aiter leaves the padding uninitialised, it is NaN here."""
    (rows, groups), plain = src.shape, src.detach().view(torch.uint8)
    count, filler = (experts_cnt, 0x7F) if is_guinterleave else (1, 0xFF)
    shape = rows if is_guinterleave else rows + -rows % 256, groups + -groups % 8
    shuffled = plain.new_full(shape, filler)
    places = scale_places(rows // count, groups, is_guinterleave and gate_up).flatten()
    shuffled.view(count, -1)[:, places] = plain.reshape(count, -1)
    return shuffled.view(src.dtype)


def shuffle_weight_a16w4(src, NLane, gate_up):
    return shuffle_weight(src, (NLane, 16), True, gate_up)


def shuffle_scale_a16w4(src, experts_cnt, gate_up):
    return shuffle_scale(src, experts_cnt, True, gate_up)
