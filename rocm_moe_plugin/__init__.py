"""Faster quantised mixture-of-experts serving on AMD GPUs.

Importing this package imports nothing else: torch loads with the first name that is used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .experts.fused_experts import fused_experts
    from .formats.block_fp8 import BlockScaleWeight
    from .formats.channel_fp8 import ChannelScaleWeight, prepare_channel_weight
    from .formats.fp4 import Fp4Weight, prepare_fp4_weight
    from .formats.int4 import Int4Weight, prepare_int4_weight
    from .formats.spec import Activation
    from .gemm.grouped.grouped_gemm import grouped_gemm
    from .gemm.linear import blockscale_linear
    from .gemm.quantize import quantize
    from .gemm.weight import prepare_weight
    from .moe.fused_moe import fused_moe
    from .selection import BackendUnavailableError
    from .topk.select_experts import select_experts

__version__ = "0.1.0"
__all__ = [
    "Activation",
    "BackendUnavailableError",
    "BlockScaleWeight",
    "ChannelScaleWeight",
    "Fp4Weight",
    "Int4Weight",
    "blockscale_linear",
    "fused_experts",
    "fused_moe",
    "grouped_gemm",
    "prepare_channel_weight",
    "prepare_fp4_weight",
    "prepare_int4_weight",
    "prepare_weight",
    "quantize",
    "select_experts",
]

_HOMES = {
    "Activation": ".formats.spec",
    "BackendUnavailableError": ".selection",
    "BlockScaleWeight": ".formats.block_fp8",
    "ChannelScaleWeight": ".formats.channel_fp8",
    "Fp4Weight": ".formats.fp4",
    "Int4Weight": ".formats.int4",
    "blockscale_linear": ".gemm.linear",
    "fused_experts": ".experts.fused_experts",
    "fused_moe": ".moe.fused_moe",
    "grouped_gemm": ".gemm.grouped.grouped_gemm",
    "prepare_channel_weight": ".formats.channel_fp8",
    "prepare_fp4_weight": ".formats.fp4",
    "prepare_int4_weight": ".formats.int4",
    "prepare_weight": ".gemm.weight",
    "quantize": ".gemm.quantize",
    "select_experts": ".topk.select_experts",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
