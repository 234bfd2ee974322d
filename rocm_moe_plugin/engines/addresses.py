"""Noticing, at next to no cost, that a module's tensors have been replaced, moved or offloaded."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from .mxfp4_scales import SCALES


class Addresses:
    """Where the parameters and buffers of a module and its children lie, as a key."""

    def __init__(self, module: torch.nn.Module, other: Callable[[], Any]) -> None:
        """`other` returns one more tensor, or None, that the module may hold in some other way."""
        self._owner, self._other = object(), other
        tables = (table for m in module.modules() for table in (m._parameters, m._buffers))
        self._tables = [table for table in tables if table]

    def __call__(self) -> Hashable:
        with torch._C.DisableTorchFunctionSubclass():  # engines' parameters have slow hooks
            tensors = [self._other(), *[t for table in self._tables for t in table.values()]]
            found = [tensor.data_ptr() for tensor in tensors if tensor is not None]
        return self._owner, SCALES.small, *found
