"""Launching our Triton `norm_quant`."""

from __future__ import annotations

import functools

import torch

from ..gemm.operands import as_operand, conversion
from ..kernels.bound import Bindings, Bound, traits
from ..runtime import device
from ..runtime.tensors import dense_rows
from .dispatch import Outputs
from .kernels import norm_quant_kernel
from .launch import DECODE_TOKENS, tile_rows, warps

_bindings = Bindings()


def norm_quant(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    out: Outputs,
) -> None:
    """Fill `out` in one launch."""
    x, residual = dense_rows(x), None if residual is None else dense_rows(residual)
    (m, k), weight = x.shape, weight.contiguous()
    strides = x.stride(0), 0 if residual is None else residual.stride(0)
    key = (
        x.get_device(), m <= DECODE_TOKENS, k, strides, epsilon, out.q.dtype,
        traits(x), traits(residual), traits(weight), out.normed is None,
    )  # fmt: skip
    bind = functools.partial(_NormQuant, x, strides, float(epsilon), out.q.dtype)
    _bindings.call(key, x.nbytes, bind, x, residual, weight, out, m)


class _NormQuant(Bound):
    def __init__(
        self, x: torch.Tensor, strides: tuple[int, int], epsilon: float, fp8: torch.dtype
    ) -> None:
        super().__init__()
        (m, k), gpu = x.shape, device.describe(x.device)
        constants = conversion(gpu, fp8)
        self._native = constants["NATIVE"]
        self._kernel = self.kernel(
            norm_quant_kernel,
            epsilon=epsilon,
            x_stride=strides[0],
            residual_stride=strides[1],
            K=k,
            ROWS=tile_rows(k),
            num_warps=warps(gpu, m, k),
            **constants,
        )

    def __call__(
        self, x: torch.Tensor, residual: object, weight: torch.Tensor, out: Outputs, m: int
    ) -> None:
        q, scale, total, normed = out
        kept = (x, 0) if normed is None else (normed, 1)  # any pointer, if it is not written
        q = as_operand(q, self._native)
        self._kernel(m, 1, x, residual, weight, q, scale, total, *kept, *scale.stride())
