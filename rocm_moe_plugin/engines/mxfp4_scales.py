"""Which MXFP4 decoder a server runs: the quick one, until some layer's scales rule it out.

One choice for the process, so that the layer which is compared with the engine's runs the same
kernels as every other.
"""

from __future__ import annotations

from ..formats.fp4 import are_small_scales
from ..formats.spec import MXFP4
from ..formats.weight import Weight


class Mxfp4Scales:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.small = True  # as `Fp4Weight.small_scales`
        self.in_use = False  # start-up has ended, so graphs may hold the decoder

    def inspect(self, weight: Weight, name: str, *, may_change: bool) -> None:
        """Look at a loaded weight's scales. `may_change` says that others may replace them."""
        if weight.spec != MXFP4 or not self.small:
            return
        if may_change or not are_small_scales(weight.parts()["scale"]):
            self.small = False
            if self.in_use:
                raise ValueError(
                    f"{name} now has a scale outside 2^-64 to 2^32, which the kernels in this "
                    "server's graphs would misread; restart it on these weights"
                )


SCALES = Mxfp4Scales()
