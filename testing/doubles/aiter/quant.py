import enum

import torch

from .double import kernel, raw, require


class QuantType(enum.IntEnum):
    per_1x32 = 3
    per_1x128 = 4


def quantized(x, dtype, transpose_scale):
    """Scales to 240 in fnuz. A transposed scale keeps the shape and strides of a plain one."""
    m, k = x.shape
    require(k % 128 == 0, "K must be a multiple of the group size")
    groups = x.float().view(m, -1, 128)
    scale = groups.abs().amax(2).clamp_min(1e-10) * (1 / torch.finfo(dtype).max)
    q = (groups * (1 / scale[..., None])).view(m, k).to(dtype)
    return q, scale.T.contiguous().view(m, -1) if transpose_scale else scale


@kernel
def per_group_quant_hip(x, scale=None, quant_dtype=torch.int8, transpose_scale=False):
    return quantized(raw(x), quant_dtype, transpose_scale)


def get_hip_quant(quant_type):
    return {QuantType.per_1x128: per_group_quant_hip}[quant_type]
