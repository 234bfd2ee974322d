"""The reference `norm_quant`."""

from __future__ import annotations

import torch

from ..gemm.linear.torch_backend import quantize
from .dispatch import Outputs


@torch.no_grad()
def norm_quant(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    out: Outputs,
) -> None:
    """Fill `out`, rounding where SGLang's norm and vLLM's compiled one do.

    The norm reads the fp32 sum, not the rounded residual. Its result is rounded to 16 bits once,
    after the weight, and that is what is quantised.
    """
    total = x.float() if residual is None else x.float() + residual.float()
    factor = (total.square().mean(1, keepdim=True) + epsilon).rsqrt()
    normed = (total * factor * weight.float()).to(x.dtype)
    for target, values in zip(out, (*quantize(normed, out.q.dtype), total, normed), strict=True):
        if target is not None:
            target.copy_(values)
