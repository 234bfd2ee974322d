import torch

from ...double import kernel
from ...quant import quantized


def rms_norm(x, weight, epsilon):
    return torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), epsilon)


@kernel
def fused_rms_fp8_group_quant(
    inp1,
    inp1_weight,
    inp1_epsilon,
    inp2=None,
    inp2_weight=None,
    inp2_epsilon=None,
    group_size=128,
    dtype_quant=None,
    res1=None,
    output_unquantized_inp1=False,
    transpose_scale=False,
):
    total = inp1.float() if res1 is None else inp1.float() + res1
    out = quantized(rms_norm(total, inp1_weight, inp1_epsilon), dtype_quant, transpose_scale)
    return out, None, None, None if res1 is None else total.to(inp1.dtype)
