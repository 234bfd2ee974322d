"""When samples show one kernel to be faster than another. `tune` judges by the same rules."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median, quantiles
from typing import NamedTuple

MARGIN = 0.03  # a smaller gain is not worth a change
DECISIVE = 0.2  # a winner by this much also takes the batches that are too large to race
RESOLUTION = 0.01  # two captures of one kernel differ by about this much
HOST_WORTH = 0.1  # a microsecond of the host's, in the GPU's: it may be hidden behind other kernels
MAX_TRADE = 0.05  # the share of GPU time that the host's may buy
HOPELESS = 1.3  # so far behind, a kernel will not catch up
BUSY_SPREAD = 0.05  # an idle GPU gives under 0.01
BUSY_SLOWDOWN = 1.25  # taking turns with one other process gives 2
EVENT_JITTER_US = 5.0  # of a whole replay


def spread(samples: Sequence[float]) -> float:
    """Return half of the interquartile range, as a share of the median."""
    low, middle, high = quantiles(samples)
    return (high - low) / 2 / middle


def beats(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Return whether `ours` is faster by the margin, beyond the noise of both."""
    return median(ours) <= median(theirs) * (1 - MARGIN - spread(ours) - spread(theirs))


def loses(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return median(ours) > median(theirs) * (1 + RESOLUTION)


class Timing(NamedTuple):
    """A call's microseconds. The host's count only where an engine replays no graph.

    There, either side may set a step's pace. So a winner must save time in all, and may be a little
    slower on the GPU only where it saves the host far more.
    """

    gpu: Sequence[float]
    host: float = 0.0

    @property
    def total(self) -> list[float]:
        return [us + self.host for us in self.gpu]

    def beats(self, other: Timing) -> bool:
        return beats(self.total, other.total) and not self.loses_to(other)

    def loses_to(self, other: Timing) -> bool:
        gpu_allowance_us = min(
            HOST_WORTH * max(other.host - self.host, 0), MAX_TRADE * median(other.gpu)
        )
        return loses([us - gpu_allowance_us for us in self.gpu], other.gpu) or loses(
            self.total, other.total
        )


def is_disturbed(samples: Sequence[float], calls: int) -> bool:
    """Return whether replays of `calls` calls vary as they do when something else uses the GPU."""
    return spread(samples) > max(BUSY_SPREAD, EVENT_JITTER_US / (median(samples) * calls))


def rounded(us: float) -> float:
    return float(f"{us:.4g}")
