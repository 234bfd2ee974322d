"""What vLLM 0.30 asks, to learn whether a shape has bpreshuffle rows."""

import os

from ..double import setting


class _Configs:
    def __getattr__(self, name):
        return os.environ[name.removesuffix("_FILE")]


AITER_CONFIGS = _Configs()


def get_gfx():
    return setting("gfx")


def get_cu_num():
    return setting("cus")
