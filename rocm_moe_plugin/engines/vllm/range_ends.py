"""Where to end vLLM's compile ranges, so that each is a layer's or vLLM's. Needs no torch.

A batch of vLLM's that goes through our op pays for that on the host, unless a graph replays it. A
block's also loses what Inductor would fuse across the op. So such a range is all vLLM's, and ends
are added to keep as many of our wins as they can.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import NamedTuple

from ...planning.selection import ENGINE, Plan

MAX_ENDS = 4  # that are added: each costs a compilation
BLOCK_WEIGHT = 4  # a block's win saves about as much as that many linears'


class CompileRange(NamedTuple):
    sizes: range
    captured: range  # the batches that run its graph, by the kind of call
    eager: range


@dataclass(frozen=True)
class Graphs:
    """What vLLM compiles and captures, before we add any end."""

    ends: tuple[int, ...]  # ascending. The last is the token limit
    longest_captured: int
    captures_prefills: bool  # so that no batch up to `longest_captured` is eager

    def ranges(self, added: Sequence[int]) -> Iterator[CompileRange]:
        """Yield each range. Eager calls pass over an added end that is short enough to capture.

        They never pass one of vLLM's own ends, since those switch its passes.
        """
        next_eager = self.longest_captured + 1 if self.captures_prefills else 1
        for below, last in pairwise(sorted({0, *self.ends, *added})):
            captured = range(below + 1, min(last, self.longest_captured) + 1)
            is_passed = last <= self.longest_captured and last not in self.ends
            eager = range(0) if is_passed else range(next_eager, last + 1)
            next_eager += len(eager)
            yield CompileRange(range(below + 1, last + 1), captured, eager)


@dataclass(frozen=True)
class Layers:
    """The traced layers that follow one plan."""

    plan: Plan
    count: int
    is_block: bool

    def runs(self, within: CompileRange) -> Iterator[tuple[range, bool, bool]]:
        """Yield each run of batch sizes, whether its calls are eager, and whether they are ours."""
        for eager, sizes in (False, within.captured), (True, within.eager):
            plan = self.plan.in_mode(eager=eager)
            for quantized in (False, True) if sizes else ():
                for own, step in plan.spans(sizes[-1], quantized):
                    if run := range(max(own.start, sizes.start), own.stop):
                        yield run, eager, step.backend != ENGINE

    def gain(self, within: CompileRange) -> float:
        """Return what the range gains with our op in it, or 0 if vLLM's batches would pay."""
        runs = list(self.runs(within))
        if any(not is_ours and (eager or self.is_block) for _, eager, is_ours in runs):
            return 0
        doublings = sum(math.log2(run[-1] / max(run[0] - 1, 0.5)) for run, _, ours in runs if ours)
        return doublings * self.count * (BLOCK_WEIGHT if self.is_block else 1)


def best_ends(graphs: Graphs, offered: Sequence[Layers]) -> tuple[int, ...]:
    """Return the fewest ends that gain the most, up to `MAX_ENDS`."""

    @functools.cache
    def gain(within: CompileRange) -> float:
        return sum(layers.gain(within) for layers in offered)

    def total(added: Sequence[int]) -> float:
        return round(sum(map(gain, graphs.ranges(added))), 6)

    steps = (
        step
        for layers in offered
        for plan in layers.plan.modes()
        for step in (*plan.steps, *plan.fp8_steps)
    )
    # An end just below one of vLLM's keeps the captured batches apart from the eager ones.
    shared = (end - 1 for end in graphs.ends if end <= graphs.longest_captured)
    changes = {graphs.longest_captured, *shared, *(step.tokens for step in steps)}
    wanted = sorted(end for end in changes - {*graphs.ends} if 0 < end < graphs.ends[-1])
    choices = (added for count in range(MAX_ENDS + 1) for added in combinations(wanted, count))
    return max(choices, key=total)
