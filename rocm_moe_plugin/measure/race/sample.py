"""The race on a sample layer, for experts whose bytes the two sides cannot share. Needs no torch.

Each side has its own copy of a few experts. One layout must serve every batch, so ours take all
of them or none.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...experts.operator import EXPERTS
from ...experts.problem import ExpertsProblem
from ...planning.report import batch_sizes
from ...planning.selection import ENGINE, EngineKernel, Plan
from ...planning.tuning import Measurement, TimedStep
from ..verdict import MARGIN
from .race import MAX_BYTES, Race, Results

OURS = "triton"
WEIGHT_BYTES = MAX_BYTES // 2  # of both copies. The engine needs as much again to repack its own
PADDING = 256  # the engines round each size up to no more than a multiple of this
NAME_IT = f"ROCM_MOE_EXPERTS={OURS} replaces it"
TOO_LARGE = f"no sample of these experts can be raced in 1 GiB; {NAME_IT}"


@dataclass(frozen=True)
class SampleRace(Race):
    """Its results have our times at both ends of each range, whichever side was faster."""

    keeps_every_time = True

    def key(self, form: int) -> dict[str, Any]:
        return super().key(form) | {"sample": True}

    def pending(self, result: Measurement | None) -> list[range]:
        if self.loss(result):
            return []
        done = result.steps[-1].tokens if result else 0
        ends = (part for span in super().pending(None) for part in (span[:1], span[1:]))
        return [range(max(end.start, done + 1), end.stop) for end in ends if end and end[-1] > done]

    def outcome(self, results: Results, barred: Collection[str] = ()) -> Plan:
        has_won = not (barred or self.pending(results[0]) or self.loss(results[0]))
        return replace(self.plan_on(OURS if has_won else ENGINE), contenders=())

    def loss(self, result: Measurement | None) -> str | None:
        """Describe the first batch size at which ours are slower by more than the margin."""
        for step in self._steps_within_limit(result):
            eager = max(step.us, step.host_us or 0), max(step.default_us, step.default_host_us or 0)
            for calls, (us, theirs) in ("", (step.us, step.default_us)), (" in eager calls", eager):
                if us > theirs * (1 + MARGIN):
                    return (
                        f"{self._on_sample}, it was over {MARGIN:.0%} slower than "
                        f"{self.engine.name}{calls} at M={step.tokens} ({us:g} vs {theirs:g} us), "
                        "and one layout must serve every batch"
                    )
        return None

    def beaten(self, result: Measurement | None) -> EngineKernel:
        """Return the engine's kernel once it has lost: the rules may replace it, with a note."""
        gains = [step.default_us / step.us for step in self._steps_within_limit(result)]
        note = (
            f"{self._on_sample}, {OURS} ran at {min(gains):.2f}x to {max(gains):.2f}x the speed of "
            f"{self.engine.name} for M={batch_sizes([range(1, self.problem.max_tokens + 1)])}, "
            "so it takes every batch"
        )
        caveat = "; ".join(filter(None, (note, self.engine.caveat)))
        return replace(self.engine, is_aiter=False, keep=None, caveat=caveat, races_on_sample=False)

    @property
    def _on_sample(self) -> str:
        return f"on a sample of {self.problem.experts} experts"

    def _steps_within_limit(self, result: Measurement | None) -> list[TimedStep]:
        spans = result.spans() if result else ()
        return [step for sizes, step in spans if sizes.start <= self.problem.max_tokens]


def sample_race(problem: ExpertsProblem, engine: EngineKernel) -> SampleRace | None:
    """Return the race on the largest sample that stands for a layer, or None if none fits.

    Its longest batch must give an expert as many tokens as the layer's does. The sample is the
    same on every rank, however the experts are dealt out.
    """
    total, plan = problem.global_experts or problem.experts, Plan(OURS, engine_layout=True)
    longest = EXPERTS.checks.spans(problem)[-1][-1]
    for count in _sample_sizes(total, problem.top_k):
        sample, held = replace(problem, experts=count, global_experts=None), count * _bytes(problem)
        if held > WEIGHT_BYTES or held + EXPERTS.checks.compact_check_bytes(sample, 1) > MAX_BYTES:
            continue
        race = SampleRace(EXPERTS, sample, replace(plan, contenders=(OURS,)), engine, held=held)
        tokens = max((span[-1] for span in race.pending(None)), default=0)
        if tokens * total >= longest * count:
            return replace(race, problem=replace(sample, max_tokens=tokens))
    return None


def _sample_sizes(total: int, top_k: int) -> Iterator[int]:
    """Yield all the experts, and then each smaller power of two from which a token can pick."""
    count = total
    while count >= top_k:
        yield count
        count = (1 << (count - 1).bit_length()) // 2


def _bytes(problem: ExpertsProblem) -> int:
    """Return the most that one expert takes, in our copy and in the engine's padded one."""
    hidden, width = (size + -size % PADDING for size in (problem.hidden, problem.width))
    spec, shapes = problem.format, replace(problem, hidden=hidden, width=width).shapes
    return sum(
        n * k * spec.bits // 8 + math.prod(spec.scale_shape(n, k)) * spec.scale_bytes
        for n, k in (*problem.shapes, *shapes)
    )
