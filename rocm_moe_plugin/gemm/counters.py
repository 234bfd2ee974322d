"""Split-K counters, from which a tile's programs learn which of them finished last.

A launch finds its counters at zero and leaves them so, which saves a launch to clear them. But
two launches that may run at once must not share any:

- eager launches use their stream's counters;
- a captured launch can be replayed on any stream, so it uses the counters that go with the address
  of its partial sums. The allocator gives one address only to launches that cannot overlap.

All come from one fixed reserve on each GPU. A launch that gets none from it clears its own.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable
from contextlib import suppress

import torch
from triton.runtime import driver

from ..kernels.launch import MAX_COUNTERS

RESERVE = 1 << 20  # counters, which take 4 MiB


class Reserve:
    """Zeroed counters, handed out by owner. None is taken back: a graph may hold its address."""

    def __init__(self, zeros: torch.Tensor) -> None:
        self._free = zeros
        self._owned: dict[Hashable, torch.Tensor] = {}

    def take(self, owner: Hashable, count: int) -> torch.Tensor | None:
        """Return the owner's `count` counters, or None if too few are left."""
        key, size = (owner, count), -(-count // 4) * 4  # keeps every slice 16-byte aligned
        if key not in self._owned and size <= self._free.shape[0]:
            self._owned[key], self._free = self._free[:size], self._free[size:]
        return self._owned.get(key)


_reserves: dict[torch.device, Reserve] = {}
_lock = threading.Lock()


def split_k_counters(tiles: int, partials: torch.Tensor | int, like: torch.Tensor) -> torch.Tensor:
    """Return at least `tiles` int32 zeros, for a launch on the device of `like`.

    `partials` is the tensor that it writes its partial sums to, or that tensor's address.
    """
    where, zeros = like.device, None
    if where.type == "cuda" and tiles <= MAX_COUNTERS:
        address = partials if isinstance(partials, int) else partials.data_ptr()
        with _lock:
            zeros = _reserved(where, tiles, address)
    return like.new_zeros(tiles, dtype=torch.int32) if zeros is None else zeros


def _reserved(where: torch.device, tiles: int, address: int) -> torch.Tensor | None:
    capturing = torch.cuda.is_current_stream_capturing()
    if where not in _reserves and not capturing:
        # Memory pools belong to a thread, and the caller's may not keep the zeros: vLLM loads
        # models in one that its sleep mode discards.
        with suppress(RuntimeError):  # no thread starts once the interpreter is shutting down
            thread = threading.Thread(target=_allocate_reserve, args=(where,))
            thread.start()
            thread.join()
    if where not in _reserves:
        return None
    if capturing:
        return _reserves[where].take(("buffer", address), tiles)
    stream = driver.active.get_current_stream(where.index)
    return _reserves[where].take(("stream", stream), MAX_COUNTERS)


def _allocate_reserve(where: torch.device) -> None:
    """Copy zeros to the GPU on a side stream, so as to wait for no work that is queued there."""
    with torch.cuda.device(where), torch.cuda.stream(torch.cuda.Stream(where)):
        _reserves[where] = Reserve(torch.zeros(RESERVE, dtype=torch.int32, device="cpu").to(where))
