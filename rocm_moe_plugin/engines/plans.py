"""The plans that served layers follow, and the step that each call takes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..planning.selection import Plan, Step

# By `Decision.key`. A compiled graph holds only the key, and its custom op looks the plan up
# here, so a cached graph is right whatever this start's self-check finds.
PLANS: dict[str, Plan] = {}
_capture_phases: list[None] = []  # has an item while the engine warms up and captures its graphs


def step_now(key: str, tokens: int, quantized: bool = False) -> Step:
    """Return a plan's step for a call that is made now, eagerly or into a graph.

    Every call of a mixed layer pays for this, so it calls no other Python function.
    """
    memo = PLANS[key].memos[quantized]
    try:
        captured, eager = memo[tokens]
    except KeyError:
        captured, eager = memo[tokens] = PLANS[key].both_at(tokens, quantized)
    if captured is eager or _capture_phases:
        return captured
    is_captured = torch.cuda._initialized and torch._C._cuda_isCurrentStreamCapturing()
    return captured if is_captured else eager


def in_capture_phase() -> bool:
    return bool(_capture_phases)


@contextmanager
def capture_phase() -> Iterator[None]:
    """Give eager calls the captured steps too, so that a warm-up loads what its graph will run."""
    _capture_phases.append(None)
    try:
        yield
    finally:
        _capture_phases.pop()


def follow_captures(group: Any) -> None:
    """Make a `capture_phase` of the `graph_capture` context that both engines' TP groups have."""
    stock: Callable[..., Any] = functools.partial(type(group).graph_capture, group)

    @contextmanager
    def graph_capture(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with stock(*args, **kwargs) as context, capture_phase():
            yield context

    group.graph_capture = graph_capture
