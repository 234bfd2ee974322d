import torch

from .double import setting

fp4x2 = torch.float4_e2m1fn_x2


def __getattr__(name):
    if name != "fp8":
        raise AttributeError(name)
    return torch.float8_e4m3fnuz if setting("gfx") == "gfx942" else torch.float8_e4m3fn
