"""sgl_kernel's CUTLASS block-scale GEMM, which its CUDA builds have up to 0.4.2 at least."""

from __future__ import annotations

import sgl_kernel
import torch

from ...formats.block_fp8 import BlockScaleWeight
from ...runtime.tensors import dense
from . import torch_backend


def blockscale_linear(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    weight: BlockScaleWeight,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    if x_scale is None:  # not with Triton: this backend is where its failures fall back to
        x, x_scale = torch_backend.quantize(x, weight.data.dtype)
    y = sgl_kernel.fp8_blockwise_scaled_mm(
        dense(x), weight.data.T, dense(x_scale.T).T, weight.scale.T, out_dtype
    )
    return y if bias is None else y.add_(bias)
