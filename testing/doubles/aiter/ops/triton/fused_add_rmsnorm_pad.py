import torch

from ...double import kernel


@kernel
def fused_add_rmsnorm_pad(x, weight, epsilon, res, x_pad_to_multiple):
    total = x.float() + res.float()
    normed = torch.nn.functional.rms_norm(total, weight.shape, weight.float(), epsilon)
    padding = -x.shape[1] % x_pad_to_multiple
    return torch.nn.functional.pad(normed, (0, padding)).to(x.dtype), total.to(res.dtype)
