"""Expert weights of any format for self-checks, timing and compiling, at a layer's full size."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from ..formats.block_fp8 import BlockScaleWeight
from ..formats.channel_fp8 import ChannelScaleWeight
from ..formats.fp4 import Fp4Weight
from ..formats.int4 import Int4Weight
from ..formats.layout import shuffle
from ..formats.spec import CHANNEL_FP8, MXFP4, PLAIN
from ..formats.weight import Weight
from .overlapping import overlapping_stack
from .problem import ExpertsProblem


def sample_weights(
    p: ExpertsProblem, layout: str, filled: Sequence[int] | None, rng: torch.Generator
) -> tuple[Weight, Weight]:
    """Return w13 and w2 on the generator's device, with random values in the `filled` experts.

    With None, all are filled, and their values overlap in memory. Only our kernels can read that.

    With FP8, gate and up come out exact in any order of summation: their weights have few bits,
    and scales are powers of two. Otherwise the FP8 rounding after them would magnify noise.
    Gate and up are about half of the activation's limit, so that some of them are clamped.
    """
    spread = (p.activation.limit or p.activation.beta or 2.0) / 2
    w13 = _weight(p, layout, filled, rng, 2 * p.width, p.hidden, spread, few_bits=True)
    return w13, _weight(p, layout, filled, rng, p.hidden, p.width, 1 / spread, few_bits=False)


def _weight(
    p: ExpertsProblem,
    layout: str,
    filled: Sequence[int] | None,
    rng: torch.Generator,
    n: int,
    k: int,
    gain: float,
    *,
    few_bits: bool,
) -> Weight:
    def random_bytes(*shape: int, keep: int, force: int) -> torch.Tensor:
        drawn = torch.empty(shape, dtype=torch.uint8, device=rng.device).random_(256, generator=rng)
        return drawn.bitwise_and_(keep).bitwise_or_(force)

    spec, exponent = p.format, round(math.log2(gain * k**-0.5))
    keep, force = (0xFF, 0) if spec.is_four_bit else (0x8C, 0x30) if few_bits else (0xF7, 0x01)
    row_bytes = k // 2 if spec.is_four_bit else k
    values = functools.partial(random_bytes, keep=keep, force=force)  # never an FP8 NaN
    if filled is None:
        data = overlapping_stack(values, p.experts, n, row_bytes)
    else:
        data = torch.zeros(p.experts, n, row_bytes, dtype=torch.uint8, device=rng.device)
        for expert in filled:  # one at a time, so that shuffling needs no second stack
            matrix = values(n, row_bytes)
            data[expert] = matrix if layout == PLAIN else shuffle(matrix)

    rows, groups = spec.scale_shape(n, k)
    if spec.is_fp8:
        data, size = data.view(getattr(torch, p.fp8)), 2.0 ** (exponent - (0 if few_bits else 6))
        scale = (random_bytes(p.experts, rows, groups, keep=1, force=0).float() + 1) * size
        if spec == CHANNEL_FP8:
            return ChannelScaleWeight(data, scale[..., 0], layout)
        return BlockScaleWeight(data, scale, layout, spec.scale_rows)

    if spec == MXFP4:
        scale = random_bytes(p.experts, groups, rows, keep=1, force=0).add_(125 + exponent).mT
        return Fp4Weight(data, scale, None, spec.name, small_scales=True)
    sign = 0x80 if spec.element == "int4" else 0
    scale = random_bytes(p.experts, groups, rows, keep=sign | 0x0F, force=0x30).mT  # e4m3, near 1
    if spec.element == "int4":
        scale = scale.view(torch.float8_e4m3fn).to(getattr(torch, p.dtype))
        return Int4Weight(data.view(torch.int32), scale.mul_(2.0 ** (exponent - 2)))
    each = data.new_full((p.experts,), 2.0 ** (exponent - 2), dtype=torch.float32)
    return Fp4Weight(data, scale, each, spec.name)
