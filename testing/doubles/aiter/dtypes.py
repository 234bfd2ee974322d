import torch

from .double import setting


def __getattr__(name):
    if name != "fp8":
        raise AttributeError(name)
    return torch.float8_e4m3fnuz if setting("gfx") == "gfx942" else torch.float8_e4m3fn
