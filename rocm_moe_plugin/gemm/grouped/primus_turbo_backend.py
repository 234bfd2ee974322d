"""Primus-Turbo's grouped GEMMs. It trusts its sizes, and reads them as int64 whatever they are."""

from __future__ import annotations

from importlib import import_module

import torch

from ...formats.weight import Weight
from ...runtime.tensors import dense
from ..operands import quantize
from .problem import PRIMUS_TURBO_BLOCKSCALE
from .torch_backend import group_offsets


def grouped_gemm(
    x: torch.Tensor,
    weight: Weight,
    group_sizes: torch.Tensor,
    num_cu: int | None,
) -> torch.Tensor:
    """Run Primus-Turbo's kernel. On a 16-bit weight the result has its own gradients."""
    offsets = group_offsets(group_sizes, len(x))
    if weight.spec.quantizes_inputs:
        return _blockscale(x, weight, offsets)
    ops = import_module("primus_turbo.pytorch.ops")
    trans_b = not weight.data.mT.is_contiguous()  # its default differs from function to function
    b = weight.data.contiguous() if trans_b else weight.data.mT
    return ops.grouped_gemm(
        x.contiguous(), b, offsets.diff(), offsets, trans_b=trans_b, num_cu=num_cu
    )


def _blockscale(x: torch.Tensor, weight: Weight, offsets: torch.Tensor) -> torch.Tensor:
    kernels = import_module(PRIMUS_TURBO_BLOCKSCALE)
    data, data_scale = weight.parts().values()
    q, scale = quantize(x, data.dtype, column_major=True)
    y = kernels.grouped_gemm_fp8_blockwise_triton_kernel(
        q, data, dense(scale.T), data_scale, offsets, trans_b=True, out_dtype=x.dtype
    )
    unwritten = torch.arange(len(x), device=x.device) >= offsets[-1]
    return y.masked_fill_(unwritten[:, None], 0)
