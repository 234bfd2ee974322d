"""Running the linear on a backend that has already been chosen."""

from __future__ import annotations

import torch

from ...aiter_tables.installed import AiterKernel
from ...formats.block_fp8 import BlockScaleWeight
from ...kernels.launch import Launch
from ...planning.selection import backend_module
from ...runtime.tensors import launching_on


def run_linear(
    backend: str,
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    weight: BlockScaleWeight,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    launch: Launch | AiterKernel | None = None,
) -> torch.Tensor:
    """Return x @ weight.T + bias. x [M, K] is FP8 with `x_scale`, or 16-bit if that is None."""
    if x.shape[0] == 0:  # an idle data-parallel rank: HIP rejects an empty grid
        return x.new_empty((0, weight.data.shape[0]), dtype=out_dtype)
    run = backend_module(__package__, backend).blockscale_linear
    with launching_on(x.device):
        # A launch with fused quantisation was timed on 16-bit input, so FP8 goes by the rule.
        if not launch or (isinstance(launch, Launch) and launch.quantizes and x_scale is not None):
            return run(x, x_scale, weight, bias, out_dtype)
        return run(x, x_scale, weight, bias, out_dtype, launch)
