"""One expert in MXFP4 or MXFP8: its shuffled weights, and how its activations are rounded."""

import os

import torch

from .double import raw, setting
from .ops.shuffle import scale_places, value_places

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
FP4, FP8 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn


def decoded(stack, scales, expert, alternate):
    """The expert's matrix in fp32, from whatever bytes lie at the layout's offsets."""
    n, row_bytes = stack.shape[1:]
    misread = setting("mx_misreads") if alternate is not None else None
    places = value_places(n, row_bytes, bool(alternate) != (misread == "rows"))
    values = stack.view(torch.uint8)[expert].flatten()[places]
    if stack.dtype == FP4:
        codes = torch.stack([values % 16, values // 16], 2).flatten(1).long()
        values = torch.tensor(E2M1 + [-v for v in E2M1], dtype=torch.float32)[codes]
    else:
        values = values.view(FP8).float()
    groups = values.shape[1] // 32
    size = n * (groups + -groups % 8)
    own = raw(scales, torch.uint8, (len(stack), size))[expert]
    exponents = own[scale_places(n, groups, bool(alternate) != (misread is not None))]
    return values * (exponents.float() - 127).exp2().repeat_interleave(32, 1)


def input_dtype(weights, activation, interleaved, tokens):
    """What aiter rounds activations to, unless it is told. None leaves them in 16 bits."""
    if weights == FP8:
        return FP8
    if activation == "Situv2":
        modes = {"AITER_SITUV2_A8W4": FP8, "AITER_SITUV2_A4W4": FP4}
        return next((modes[name] for name in modes if os.environ.get(name) == "1"), None)
    if (interleaved or activation == "Swiglu") and tokens < setting("mx_bf16_below"):
        return None
    return FP8 if interleaved else FP4


def rounded(x, dtype):
    """x with each 32 values rounded to `dtype` times a power of two that their largest fits."""
    if dtype is None:
        return x
    groups = x.unflatten(1, (-1, 32))
    top = groups.abs().amax(2, keepdim=True).clamp_min(1e-30) / (6 if dtype == FP4 else 448)
    scale = top.log2().ceil().exp2()
    if dtype == FP8:
        return ((groups / scale).to(FP8).float() * scale).flatten(1)
    grid = torch.tensor(E2M1, dtype=torch.float32)
    nearest = grid[torch.bucketize(groups.abs() / scale, (grid[1:] + grid[:-1]) / 2)]
    return (nearest * groups.sign() * scale).flatten(1)


def activated(gate, up, activation, limit, beta, linear_beta):
    if activation == "Situv2":
        return (
            beta * (gate / beta).tanh() * gate.sigmoid() * linear_beta * (up / linear_beta).tanh()
        )
    if limit := limit or (7 if activation == "Swiglu" else None):
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "Swiglu":
        return gate * (1.702 * gate).sigmoid() * (up + 1)
    return gate * gate.sigmoid() * up
