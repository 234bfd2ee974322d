"""aiter's block-scale GEMMs.

The shuffled GEMM reads activation scales in column-major order, from a tensor whose strides say
row-major. aiter does not check this, and at M = 1 a mistake does not show. Only this module
converts to and from that layout.

aiter's asm kernels cache a zero bias for each stream and N. If it is first made during a graph
capture, only that graph zeroes it. So call once on the capture stream before capturing, as the
engines do.
"""

from __future__ import annotations

import aiter
import torch

from ...aiter_tables.installed import AiterKernel
from ...formats.block_fp8 import BlockScaleWeight
from ...formats.spec import BPRESHUFFLE
from ...runtime.tensors import dense


def as_column_major_view(scale: torch.Tensor) -> torch.Tensor:
    """View a scale that aiter wrote with `transpose_scale=True` with its real strides."""
    m, blocks = scale.shape
    return scale.as_strided((m, blocks), (1, m))


def _to_aiter_scale_layout(scale: torch.Tensor) -> torch.Tensor:
    return dense(scale.T).view(scale.shape)  # no copy if the scale is column-major already


def blockscale_linear(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    weight: BlockScaleWeight,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    kernel: AiterKernel | None = None,  # in place of the one that aiter's tables give
) -> torch.Tensor:
    shuffled = weight.layout == BPRESHUFFLE
    if x_scale is None:
        x, x_scale = aiter.get_hip_quant(aiter.QuantType.per_1x128)(
            dense(x), quant_dtype=weight.data.dtype, transpose_scale=shuffled
        )
    else:
        x, x_scale = dense(x), _to_aiter_scale_layout(x_scale) if shuffled else dense(x_scale)
    if kernel is None:
        gemm = aiter.gemm_a8w8_blockscale_bpreshuffle if shuffled else aiter.gemm_a8w8_blockscale
        y = gemm(x, weight.data, x_scale, weight.scale, dtype=out_dtype)
    else:
        y = x.new_empty((len(x), len(weight.data)), dtype=out_dtype)
        if kernel.library == "ck":
            aiter.gemm_a8w8_blockscale_bpreshuffle_ck(
                x, weight.data, x_scale, weight.scale, y, kernelName=kernel.name
            )
        else:
            aiter.gemm_a8w8_blockscale_bpreshuffle_asm(
                x,
                weight.data,
                y,
                x_scale,
                weight.scale,
                splitK=kernel.split_k,
                kernelName=kernel.name,
            )
    return y if bias is None else y.add_(bias)
