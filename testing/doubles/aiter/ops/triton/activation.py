import torch

from ...double import kernel
from ...quant import quantized


@kernel
def act_mul_and_fp8_group_quant(x, activation, group_size, dtype_quant):
    gate, up = x.float().chunk(2, 1)
    return quantized(torch.nn.functional.silu(gate) * up, dtype_quant, transpose_scale=False)
