"""What makes it a double: settings, a record of calls, and aborts that a test can see."""

import functools
import json
import os

import torch
from torch.utils._python_dispatch import _disable_current_modes

calls = []  # the name of each kernel launched
DEFAULTS = {
    "gfx": "gfx950",
    "cus": 256,
    "wrong_from_m": float("inf"),
    "wrong_up_to_m": float("inf"),
    "wrong_layout": "bpreshuffle",
    "wrong_rows": None,
    "wrong_instance": None,
    "flicker": False,
    "built": [],
    "mx_bf16_below": 256,
    "mx_misreads": None,
}


class Abort(BaseException):
    """aiter would have ended the process. No `except Exception` can hide this."""


def setting(name):
    return (DEFAULTS | json.loads(os.environ.get("AITER_DOUBLE", "{}")))[name]


def require(condition, message):
    if not condition:
        raise Abort(message)


def kernel(function):
    """One launch, however many torch operations stand in for it."""

    @functools.wraps(function)
    def launch(*args, **kwargs):
        first = args[0] if args else kwargs["hidden_states"]
        require(setting("gfx") in ("gfx942", "gfx950"), "no code object for this GPU: a segfault")
        require(first.shape[0] > 0, "an empty grid")
        calls.append(function.__name__)
        with _disable_current_modes():
            return function(*args, **kwargs)

    return launch


def raw(tensor, dtype=None, shape=None):
    """The tensor as a kernel that ignores strides and dtypes sees it: whatever bytes are there."""
    dtype, shape = dtype or tensor.dtype, shape or tensor.shape
    size = torch.Size(shape).numel() * dtype.itemsize
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    memory = memory[tensor.storage_offset() * tensor.element_size() :][:size]
    if len(memory) < size:  # it reads past the end
        memory = torch.cat([memory, torch.full((size - len(memory),), 0x3F, dtype=torch.uint8)])
    return memory.view(dtype).view(shape)
