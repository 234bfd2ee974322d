"""The reference quantiser and linear: the definitions that every other backend is held to."""

from __future__ import annotations

from dataclasses import replace

import torch

from ...formats.block_fp8 import BlockScaleWeight
from ...formats.fp8 import FP8_LIMITS
from ...formats.spec import BLOCK, BLOCK_FP8, blocks
from ...formats.weight import Weight


@torch.no_grad()
def quantize(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    k = x.shape[1]
    padded = torch.nn.functional.pad(x.float(), (0, -k % BLOCK)).unflatten(1, (blocks(k), BLOCK))
    peak = padded.abs().amax(2).clamp_min(1e-10)
    scale = peak / torch.full_like(peak, FP8_LIMITS[dtype])  # GPUs multiply by 1/c for a scalar c
    q = (padded * scale.reciprocal()[:, :, None]).flatten(1)[:, :k]
    return q.to(dtype).contiguous(), scale.contiguous()


def dequantize(q: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return q.float() * scale.repeat_interleave(BLOCK, 1)[:, : q.shape[1]]


@torch.no_grad()
def blockscale_linear(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    weight: Weight,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    """Return x @ weight.T + bias, for a weight of any format. FP8 ones get x quantised."""
    if x_scale is None and weight.spec.quantizes_inputs:
        x, x_scale = quantize(x, weight.data.dtype)
    with torch.autocast(x.device.type, enabled=False):
        x = x.float() if x_scale is None else dequantize(x, x_scale)
        y = torch.cat([x @ part.dequantize().T for part in _slices(weight)], 1)
    return (y if bias is None else y + bias.float()).to(out_dtype)


def _slices(weight: Weight) -> list[Weight]:
    """Return a linear's weight as runs of rows, so that it is never held whole in fp32."""
    if not isinstance(weight, BlockScaleWeight) or weight.spec != BLOCK_FP8:
        return [weight]
    parts = zip(weight.data.split(8 * BLOCK), weight.scale.split(8), strict=True)
    return [replace(weight, data=data, scale=scale) for data, scale in parts]
