"""What aiter would run for one linear, at each number of tokens."""

from __future__ import annotations

import statistics
from itertools import groupby

from ...aiter_tables.installed import AiterKernel, AiterTables, lookup
from ...formats.spec import PLAIN
from ...planning.selection import Step
from ...runtime.device import Device
from ...runtime.libraries import aiter_compute_units
from .problem import LinearProblem

UNTUNED = AiterKernel("ck", "default")


class AiterCoverage:
    def __init__(
        self,
        problem: LinearProblem,
        layout: str,
        device: Device,
        tables: AiterTables,
        *,
        untuned_ok: bool = False,
    ) -> None:
        self._problem, self._layout = problem, layout
        self.rows = tables.rows(
            layout, (device.arch, aiter_compute_units(device), problem.n, problem.k)
        )
        # Without a row aiter runs one fixed kernel. The plain one pads; the shuffled one does not.
        fits = layout == PLAIN or problem.n % 64 == 0
        self._untuned = UNTUNED if untuned_ok and fits else None

    def kernel(self, m: int) -> AiterKernel | None:
        """Return the kernel that serves M tokens, or None if aiter should not be called."""
        row = lookup(self.rows, m, self._problem.n)
        if row is None:
            return self._untuned
        # The tables' key has no output type, yet these kernels write bf16 alone.
        if row.kernel.library in ("asm", "opus") and self._problem.out_dtype != "bfloat16":
            return None
        return row.kernel

    def steps(self, first: int, last: int) -> list[Step]:
        """Return the steps for M from `first` to `last`. Triton takes an M that has no kernel."""
        # aiter rounds M up to a row's by 16 to 128, or to a power of two, depending on its size.
        ends = {m - below for m in self.rows for below in (0, 1, 16, 32, 64, 128, m // 2)}
        ends = {m for m in (*ends, 256, 1024, 4096, 8192) if first <= m < last} | {last}
        return [
            Step(max(sizes), "aiter" if kernel else "triton", kernel=kernel)
            for kernel, sizes in groupby(sorted(ends), self.kernel)
        ]

    def repeatable(self, kernel: AiterKernel) -> bool:
        """Return whether the kernel gives the same bits each time.

        Split-K with atomics does not.
        """
        if self._layout == PLAIN:
            return kernel.split_k < 1  # here it is a log2
        return kernel.library != "asm" or kernel.split_k < 2

    def times(self, other: AiterCoverage) -> dict[int, tuple[float, float]]:
        """Return our time and the other's in us, at each M = 1, 2, 4, ... where both have one."""
        times = {}
        for m in (1 << power for power in range(self._problem.max_tokens.bit_length())):
            ours, theirs = (lookup(side.rows, m, self._problem.n) for side in (self, other))
            if ours and theirs and ours.us > 0 and theirs.us > 0:
                times[m] = ours.us, theirs.us
        return times

    def speedup_over(self, other: AiterCoverage, extra_us: float) -> float | None:
        """Return the tables' mean speedup over M = 1, 2, 4, ..., or None with no M in common."""
        ratios = [theirs / (ours + extra_us) for ours, theirs in self.times(other).values()]
        return statistics.geometric_mean(ratios) if ratios else None
