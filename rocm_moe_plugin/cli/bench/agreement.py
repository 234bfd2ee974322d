"""Whether two servers' answers differ by more than rounding.

Rounding has a long tail: where it tips a near tie in routing, one step may move by ten times the
usual. A fault moves a step much further, or keeps moving the steps after it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, median
from typing import NamedTuple

from .client import Answer
from .dialects import Step

COMPARED_TOKENS = 5
IMPOSSIBLE = -100.0  # engines write a probability of 0 as -9999, or as minus infinity
# On average, over the answers to one kind of prompt at one concurrency.
LARGEST_GAP, LEAST_OVERLAP = 0.5, 0.5
# In one answer, each step may have STEP_GAP, and successive steps may exceed it by EXCESS_GAP in
# all. The unit is the median gap among its like, or a trained FP8 model's if that is more.
STEP_GAP, EXCESS_GAP, FP8_GAP = 3, 15, 0.2
# Likewise below LEAST_OVERLAP. One step is too far if it has only one token of 20 in common.
EXCESS_OVERLAP = 0.425


class Difference(NamedTuple):
    """How one step of an answer differs between the servers."""

    same_token: bool
    gap: float  # the mean absolute difference of the likeliest tokens' log-probabilities
    overlap: float  # the share of the listed tokens that both list. It is free of the logits' scale


@dataclass(frozen=True)
class Agreement:
    steps: int
    same_token: float  # the share of steps at which both chose the same token
    gap: float | None  # the mean over all steps; None if a log-probability is NaN
    faults: list[str]

    @classmethod
    def of(cls, off: Sequence[Answer], on: Sequence[Answer]) -> Agreement:
        groups = defaultdict(list)
        for a, b in zip(off, on, strict=True):
            groups[a.concurrency, a.prompts].append([*_differences(a, b)])
        steps = [step for answers in groups.values() for answer in answers for step in answer]
        same = fmean(step.same_token for step in steps)
        if broken := [answer.concurrency for answer in (*off, *on) if answer.has_nan]:
            return cls(len(steps), same, None, [f"at concurrency {broken[0]}, an answer has a NaN"])
        faults = [
            f"at concurrency {concurrency}, {fault}"
            for (concurrency, prompts), answers in groups.items()
            if (fault := _fault(answers, f"answers to {prompts} prompts"))
        ]
        return cls(len(steps), same, fmean(step.gap for step in steps), faults)

    @property
    def agrees(self) -> bool:
        return not self.faults

    def __str__(self) -> str:
        gap = "are not all numbers" if self.gap is None else f"differ by {self.gap:.3f} on average"
        return (
            f"log-probabilities {gap}, and {self.same_token:.0%} of {self.steps} greedy tokens "
            "are the same"
        )


def _differences(off: Answer, on: Answer) -> Iterator[Difference]:
    """Compare two answers up to the first token that differs: later steps have other inputs."""
    has_nan = off.has_nan or on.has_nan
    for token, other, a, b in zip(off.tokens, on.tokens, off.steps, on.steps, strict=False):
        overlap = len(a.keys() & b.keys()) / min(len(a), len(b))
        yield Difference(token == other, math.nan if has_nan else _gap(a, b), overlap)
        if token != other:
            return


def _gap(off: Step, on: Step) -> float:
    """Return the mean difference over `off`'s likeliest tokens.

    A token that `on` does not list is no likelier than the last one that it does.
    """
    off, on = ({token: max(p, IMPOSSIBLE) for token, p in step.items()} for step in (off, on))
    likeliest, last = sorted(off, key=off.__getitem__)[-COMPARED_TOKENS:], min(on.values())
    return fmean(abs(off[token] - on.get(token, min(last, off[token]))) for token in likeliest)


def _fault(answers: Sequence[Sequence[Difference]], name: str) -> str | None:
    """Return what is wrong with any one of like answers, or else with them all."""
    steps = [step for answer in answers for step in answer]
    unit = max(FP8_GAP, median(step.gap for step in steps))
    wrong = sum(
        _worst_run(step.gap / unit - STEP_GAP for step in answer) > EXCESS_GAP
        or _worst_run(LEAST_OVERLAP - step.overlap for step in answer) > EXCESS_OVERLAP
        for answer in answers
    )
    if wrong:
        return f"{wrong} of {len(answers)} {name} {'is' if wrong == 1 else 'are'} far off"
    if (gap := fmean(step.gap for step in steps)) > LARGEST_GAP:
        return f"the log-probabilities in {name} differ by {gap:.2f} on average"
    if (overlap := fmean(step.overlap for step in steps)) < LEAST_OVERLAP:
        return f"{name} have only {overlap:.0%} of their likeliest tokens in common"
    return None


def _worst_run(excesses: Iterable[float]) -> float:
    """Return the largest sum of successive values."""
    return max(accumulate(excesses, lambda total, excess: max(total, 0) + excess))
