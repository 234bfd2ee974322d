"""A strict test double of Primus-Turbo. It proves nothing about an AMD GPU.

It computes in torch or NumPy, with the quirks of commit a6a16cdc, and raises `Fault` where the real
kernels would read or write out of bounds.
"""

from itertools import pairwise

calls = []  # (function, num_cu)


class Fault(BaseException):
    """No `except Exception` can hide this."""


def checked_groups(offsets, groups, rows):
    if not str(offsets.dtype).endswith("int64") or offsets.shape != (groups + 1,):
        raise Fault("offsets are read as int64 [G + 1], whatever they are")
    bounds = offsets.tolist()
    if bounds != sorted(bounds) or bounds[0] != 0 or bounds[-1] > rows or rows == 0:
        raise Fault(f"offsets {bounds} for {rows} rows")
    return [slice(*pair) for pair in pairwise(bounds)]
