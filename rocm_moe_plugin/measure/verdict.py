"""When samples show one kernel to be faster than another. `tune` judges by the same rules."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median, quantiles
from typing import NamedTuple

MARGIN = 0.03  # a smaller gain is not worth a change
DECISIVE = 0.2  # a winner by this much also takes the batches that are too large to race
RESOLUTION = 0.01  # two captures of one kernel differ by about this much
HOST_MARGIN, HOST_RESOLUTION = 0.1, 0.03  # the same two, for the host's noisier times
EXCHANGE = 0.1  # an eager call may lose on one side a tenth of what it saves on the other,
MAX_TRADE = 0.05  # up to this share of the rival's slower side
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
    """A call's microseconds. A captured call goes by the GPU's alone.

    An eager step takes about the larger of its host and GPU totals, and one call cannot tell which
    that is. So it must gain on one side, and lose on neither by enough to matter.
    """

    gpu: Sequence[float]
    host: float

    def beats(self, other: Timing, *, eager: bool) -> bool:
        gains = beats(self.gpu, other.gpu) or (eager and self.host < other.host * (1 - HOST_MARGIN))
        return gains and not self.loses_to(other, eager=eager)

    def loses_to(self, other: Timing, *, eager: bool) -> bool:
        if not eager:
            return loses(self.gpu, other.gpu)
        rival = median(other.gpu)
        gpu_saved, host_saved = rival - median(self.gpu), other.host - self.host

        def allowance(saved: float) -> float:
            return min(EXCHANGE * max(saved, 0), MAX_TRADE * max(rival, other.host))

        return (
            -gpu_saved > allowance(host_saved) + RESOLUTION * rival
            or -host_saved > allowance(gpu_saved) + HOST_RESOLUTION * other.host
        )


def is_disturbed(samples: Sequence[float], calls: int) -> bool:
    """Return whether replays of `calls` calls vary as they do when something else uses the GPU."""
    return spread(samples) > max(BUSY_SPREAD, EVENT_JITTER_US / (median(samples) * calls))


def rounded(us: float) -> float:
    return float(f"{us:.4g}")
