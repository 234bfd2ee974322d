"""Launching our Triton `norm_quant`."""

from __future__ import annotations

import torch

from ..gemm.operands import as_operand, conversion
from ..runtime import device
from ..runtime.tensors import dense_rows
from .dispatch import Outputs
from .kernels import norm_quant_kernel
from .launch import tile_rows, warps


def norm_quant(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    out: Outputs,
) -> None:
    """Fill `out` in one launch."""
    (m, k), gpu = x.shape, device.describe(x.device)
    x, residual = dense_rows(x), None if residual is None else dense_rows(residual)
    constants = conversion(gpu, out.q.dtype)
    norm_quant_kernel[(m,)](
        x,
        residual,
        weight.contiguous(),
        as_operand(out.q, constants["NATIVE"]),
        out.scale,
        out.residual,
        x if out.normed is None else out.normed,  # any pointer of its type, if it is not written
        int(out.normed is not None),
        float(epsilon),
        x.stride(0),
        0 if residual is None else residual.stride(0),
        *out.scale.stride(),
        K=k,
        ROWS=tile_rows(k),
        num_warps=warps(gpu, m, k),
        **constants,
    )
