"""Bound calls: launches whose constants and compiled kernels have been worked out beforehand.

Triton's own launch inspects every argument to find its build, which costs the host several times
what the launch does. A `Bound` takes that path once, and from then on calls the builds' launchers.
So it may only be given calls that Triton would send to the same builds: its key in `Bindings` has
the `traits` of each tensor, and the integers that vary are not specialised.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, TypeVar

import triton

B = TypeVar("B", bound="Bound")
MAX_BYTES = (1 << 31) - 1  # on AMD, Triton compiles otherwise for a larger tensor
MAX_BINDINGS = 8192
# Their launchers take the arguments that `BoundKernel.seal` lays out.
_KNOWN_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")
_KNOWN_LAUNCHERS = ("CudaLauncher", "HIPLauncher")


def traits(tensor: Any) -> Hashable:
    """Return all that Triton specialises a kernel on, of a tensor or None."""
    if tensor is None:
        return None
    return tensor.dtype, tensor.data_ptr() % 16, tensor.untyped_storage().nbytes() <= MAX_BYTES


class BoundKernel:
    """A kernel with some arguments fixed by name. A call gives the others, in their order."""

    def __init__(self, kernel: Any, fixed: dict[str, Any]) -> None:
        self._kernel, self._fixed = kernel, fixed
        self._varying = [name for name in kernel.arg_names if name not in fixed]
        self._build: Any = None
        self._launcher: Any = None

    def __call__(self, x: int, y: int, *arguments: Any) -> None:
        """Launch a grid of x by y programs."""
        if self._launcher:
            ordered = self._order(arguments + self._rest)
            self._launcher(x, y, 1, self._stream(self._device), *self._head, *ordered)
            return
        named = dict(zip(self._varying, arguments, strict=True))
        self._build = self._kernel[x, y](**named, **self._fixed)
        for parameter in self._kernel.params if self._build else ():
            is_integer = type(named.get(parameter.name)) is int
            assert parameter.do_not_specialize or not is_integer, f"{parameter.name} is specialised"

    def can_seal(self) -> bool:
        """Return whether a launch has loaded a build, whose launcher is one that we know."""
        is_known = type(getattr(self._build, "_run", None)).__name__ in _KNOWN_LAUNCHERS
        return is_known and triton.__version__.startswith(_KNOWN_RELEASES)

    def seal(self) -> None:
        """Go straight to the launcher from now on. No tensor is kept alive, only its address."""
        build, driver, names = self._build, triton.runtime.driver.active, self._kernel.arg_names
        fixed = [name for name in names if name in self._fixed]
        self._order = itemgetter(*map([*self._varying, *fixed].index, names))
        self._rest = tuple(_addresses(self._fixed[name]) for name in fixed)
        self._head = build.function, build.packed_metadata, None, None, None  # and no hooks
        self._stream, self._device = driver.get_current_stream, driver.get_current_device()
        self._launcher, self._fixed = build.run, {}


def _addresses(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_addresses, value))
    return value.data_ptr() if hasattr(value, "data_ptr") else value


class Bound:
    """An operation's launches for one kind of call. Each call launches every one of its kernels."""

    __call__: Callable[..., Any]

    def __init__(self) -> None:
        self._kernels: list[BoundKernel] = []
        self._parts: list[Bound] = []
        self._is_sealed = False
        self.holds_copies = False  # of weights, which would go stale
        self.held: list[Any] = []  # tensors that every call passes on: once sealed, their addresses
        self.largest = 0  # bytes of any buffer, if the caller cannot say

    def kernel(self, kernel: Any, **fixed: Any) -> BoundKernel:
        self._kernels.append(BoundKernel(kernel, fixed))
        return self._kernels[-1]

    def part(self, part: B) -> B:
        """Return another operation, whose launches are now among this one's."""
        self._parts.append(part)
        return part

    def scratch(self, like: Any, *buffers: tuple[int, Any]) -> list[Any]:
        """Return an owner, then a buffer for each (length, dtype), or None for a length of 0.

        Once sealed, buffers are addresses in one allocation, which lasts as long as the owner.
        """
        if not self._is_sealed:
            return [None, *(like.new_empty(n, dtype=dtype) if n else None for n, dtype in buffers)]
        offsets, end = [], 0
        for length, dtype in buffers:
            offsets.append(end if length else None)
            end += length and (length * dtype.itemsize + 255) & -256
        if not end:
            return [None, *offsets]
        owner = like.new_empty(end // like.itemsize)
        start = owner.data_ptr()
        return [owner, *[offset if offset is None else start + offset for offset in offsets]]

    def seal(self) -> bool:
        """Seal every kernel or none, and return whether that was done."""
        hooks = triton.knobs.runtime.launch_enter_hook  # a profiler's
        is_watched = bool(getattr(hooks, "calls", hooks))
        every = [self, *self._parts]
        kernels = [kernel for each in every for kernel in each._kernels]
        varies = any(each.holds_copies or each.largest > MAX_BYTES for each in every)
        if is_watched or varies or not all(kernel.can_seal() for kernel in kernels):
            return False
        for kernel in kernels:
            kernel.seal()
        for each in every:
            each._is_sealed, each.held = True, list(map(_addresses, each.held))
        return True


class Bindings:
    """Sealed calls, by a key that holds everything on which their builds and constants depend."""

    def __init__(self) -> None:
        self._sealed: dict[Hashable, Bound] = {}

    def call(self, key: Hashable, largest: int, bind: Callable[[], Bound], *arguments: Any) -> Any:
        """Make a call. `largest` bounds the bytes of any tensor that it allocates."""
        if (bound := self._sealed.get(key)) and largest <= MAX_BYTES:
            return bound(*arguments)
        result = (bound := bind())(*arguments)
        if largest <= MAX_BYTES and bound.seal():
            if len(self._sealed) >= MAX_BINDINGS:
                self._sealed.clear()
            self._sealed[key] = bound
        return result

    def cache_clear(self) -> None:
        self._sealed.clear()
