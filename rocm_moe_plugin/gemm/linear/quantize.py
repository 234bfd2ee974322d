"""The public activation quantiser."""

from __future__ import annotations

import math

import torch

from ...formats.fp8 import FP8_LIMITS
from ...formats.spec import blocks
from ...planning.selection import Host, backend_module
from ...runtime import device
from ...runtime.gradients import without_gradient
from ...runtime.tensors import FLOATS, check_dtype, check_tensor, launching_on


def quantize(
    x: torch.Tensor, *, dtype: torch.dtype | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise `x` [..., K]: FP8 values [..., K] and fp32 scales [..., ceil(K / 128)].

    Each run of 128 values is scaled so that its largest becomes 448 in e4m3fn or 224 in e4m3fnuz.
    `dtype` defaults to the FP8 type of x's device.
    """
    check_tensor("x", x, FLOATS)
    if x.dim() == 0:
        raise ValueError(f"x must have shape (..., K); got the scalar {x!r}")
    if dtype is not None:
        check_dtype("dtype", dtype, FP8_LIMITS)
    *lead, k = x.shape
    run = _quantize_op if torch.compiler.is_compiling() else _quantize
    q, scale = run(x.detach().reshape(math.prod(lead), k), dtype or _default_fp8(x.device))
    return q.view(x.shape), without_gradient(scale.view(*lead, blocks(k)), "quantize", x)


@torch.compiler.assume_constant_result
def _default_fp8(where: torch.device) -> torch.dtype:
    return getattr(torch, device.describe(where).fp8)


def _quantize(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    gpu = device.describe(x.device)
    backend = "triton" if gpu.is_gpu and not Host(gpu).triton_refusal() else "torch"
    with launching_on(x.device):
        return backend_module(__package__, backend).quantize(x, dtype)


_quantize_op = torch.library.custom_op("rocm_moe::quantize", _quantize, mutates_args=())


@_quantize_op.register_fake
def _(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    m, k = x.shape
    return x.new_empty((m, k), dtype=dtype), x.new_empty((m, blocks(k)), dtype=torch.float32)
