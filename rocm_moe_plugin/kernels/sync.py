"""Waiting for LDS and for stores, and reducing split-K partial sums."""

from typing import Any

import triton
import triton.language as tl

from .fp8 import INTERPRETED


@tl.core.builtin
def _builds_for_amd(_semantic: Any = None) -> tl.constexpr:
    """Return whether this build is for AMD. Triton's `is_hip` asks torch's driver, not JAX's."""
    return tl.constexpr(_semantic.builder.options.backend_name == "hip")


@triton.jit
def release_lds() -> None:
    """Wait for every wave to finish reading LDS. It ends each pass of a loop around a K loop.

    On gfx950 Triton loads tiles straight into LDS, and puts no barrier between the last reads of
    one pipelined loop and the first loads of the next, which can be of the same buffer.
    """
    if not INTERPRETED and _builds_for_amd():
        tl.debug_barrier()


@triton.jit
def wait_for_stores(CDNA: tl.constexpr) -> None:
    """Return once every thread's stores have left the compute unit."""
    if CDNA and not INTERPRETED:  # CDNA's barrier does not wait for stores
        tl.inline_asm_elementwise("s_waitcnt vmcnt(0)", "=v", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()


@triton.jit
def is_last_split(
    arrivals_ptr: tl.tensor, PARTS: tl.constexpr, SUMS: tl.constexpr, CDNA: tl.constexpr
) -> tl.tensor:
    """Return whether this split-K program, which has stored its part, reduces the tile.

    With counters, the last program to finish does, and none waits. Without, a second launch `SUMS`.
    """
    if arrivals_ptr is None:
        return SUMS
    else:
        wait_for_stores(CDNA)  # one thread releases for all
        counter_ptr = arrivals_ptr + tl.program_id(0)
        last = tl.atomic_add(counter_ptr, 1, sem="acq_rel", scope="gpu") == PARTS - 1
        tl.store(counter_ptr, 0, mask=last)
        return last


@triton.jit
def sum_parts(parts: tl.tensor, inside: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Add up consecutive split-K partial sums, in a fixed order so that results repeat."""
    total = tl.load(parts, mask=inside, cache_modifier=".cg")
    for i in tl.static_range(1, PARTS):
        total += tl.load(parts + i * parts.numel, mask=inside, cache_modifier=".cg")
    return total
