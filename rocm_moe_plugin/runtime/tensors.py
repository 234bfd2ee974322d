"""Argument checks and layout conversions that every operator shares."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from contextlib import AbstractContextManager, nullcontext

import torch

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
INTEGERS = (torch.int32, torch.int64)
_NO_CHANGE = nullcontext()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_dtype(name: str, dtype: object, allowed: Collection[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must be one of {', '.join(map(str, allowed))}; got {dtype!r}")


def check_tensor(
    name: str,
    value: object,
    dtypes: Collection[torch.dtype],
    *,
    shape: tuple[int, ...] | None = None,
    device: torch.device | None = None,
) -> None:
    """Raise, quoting the value, unless argument `name` is a tensor of this kind."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(value).__name__} {value!r:.60}")
    if value.dtype not in dtypes:
        check_dtype(f"{name}.dtype", value.dtype, dtypes)
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}; got {tuple(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; move it to {device} with the other tensors")


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor contiguous and 16-byte aligned, as vendor kernels assume it is."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def dense_rows(matrix: torch.Tensor) -> torch.Tensor:
    """Return the matrix with contiguous rows, close enough for 32-bit offsets within a tile."""
    row_stride, column_stride = matrix.stride()
    if column_stride == 1 and row_stride < 1 << 22:
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def place(tensor: torch.Tensor | None) -> Hashable:
    """Return a key that is equal for views of the same bytes in the same shape."""
    if tensor is None:
        return None
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def launching_on(device: torch.device) -> AbstractContextManager[object]:
    """Return a context that makes `device` current, since kernels launch on the current GPU."""
    if device.index is None or device.index == torch._C._cuda_getDevice():
        return _NO_CHANGE
    return torch.cuda.device(device)
