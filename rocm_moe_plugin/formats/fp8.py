"""The two FP8 types, the types that scales come in, and converting between them."""

from __future__ import annotations

import torch

from ..runtime import device
from .draw import Draw
from .spec import WeightFormat

# fnuz reaches 240, but both engines stop at 224, which is e4m3fn's 448 in the same bits.
FP8_LIMITS = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 224.0}
E8M0 = (torch.float8_e8m0fnu, torch.uint8)  # checkpoints store these exponents as either
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, *E8M0)


def scale_to_fp32(scale: torch.Tensor) -> torch.Tensor:
    if scale.dtype in E8M0:
        scale = scale.view(torch.float8_e8m0fnu)
    return scale.float()


def propagates_nan(gpu: device.Device, fp8: str) -> bool:
    """Return whether our kernels read this type's NaN as NaN.

    Widened or interpreted, it is a number.
    """
    return gpu.is_gpu and gpu.has_fp8_matmul(fp8)


def check_no_nan(name: str, weight: torch.Tensor) -> None:
    """Raise if an FP8 weight holds a NaN, which a GPU with no FP8 unit would read as a number."""
    if weight.is_meta:
        return
    byte = weight.detach().view(torch.uint8)
    signed = byte.view(torch.int8)
    # NaN's bytes are the extremes of uint8 and int8, so finding one takes no temporary tensor.
    if weight.dtype == torch.float8_e4m3fnuz:
        nan = 0x80 if signed.min() == -0x80 else None
    else:
        nan = 0x7F if signed.max() == 0x7F else 0xFF if byte.max() == 0xFF else None
    if nan:
        where = (byte == nan).nonzero()[0].tolist()
        raise ValueError(f"{name} must be finite; got NaN (byte {nan:#x}) at {where}")


def convert_fp8(
    weight: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the same values as FP8 of `dtype`, and their fp32 scale.

    A byte is worth half as much in fnuz as in fn, so only the scale changes, and the bytes on
    which the types disagree: 0x80 is fn's -0 and fnuz's NaN; 0x7F is fn's NaN and fnuz's 240.
    """
    if weight.dtype == dtype:
        return weight, scale
    byte = weight.view(torch.uint8)
    is_7f, is_80 = (byte & 0x7F) == 0x7F, byte == 0x80
    if dtype == torch.float8_e4m3fnuz:
        return byte.masked_fill(is_80, 0).masked_fill_(is_7f, 0x80).view(dtype), scale * 2
    if is_7f.any():  # fn has no 480, so convert by value; only the odd multiples of 2^-10 round
        return weight.half().to(dtype), scale
    return byte.masked_fill(is_80, 0x7F).view(dtype), scale / 2


def to_native_fp8(weight: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weight in the FP8 type of the GPU that holds it, and its fp32 scale."""
    gpu = device.describe(weight.device)
    if not propagates_nan(gpu, gpu.fp8):
        check_no_nan("weight", weight)
    fp8 = getattr(torch, gpu.fp8) if gpu.is_gpu else weight.dtype
    return convert_fp8(weight.detach(), scale_to_fp32(scale.detach()), fp8)


def sample_fp8(spec: WeightFormat, draw: Draw) -> tuple[torch.Tensor, torch.Tensor]:
    """Return random FP8 values with no NaN, and fp32 scales that are powers of two."""
    keep, force, offset = (0x8C, 0x30, 0) if draw.few_bits else (0xF7, 0x01, -6)
    data = draw.values(draw.k, keep, force).view(getattr(torch, draw.fp8))
    scale = draw.bytes((draw.experts, *spec.scale_shape(draw.n, draw.k)), keep=1).float()
    return data, scale.add_(1).mul_(2.0 ** (draw.exponent + offset))
