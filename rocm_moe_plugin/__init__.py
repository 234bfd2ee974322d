"""Faster quantised mixture-of-experts serving on AMD GPUs.

Importing this package imports nothing else: torch loads with the first name that is used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .block.api import fused_moe
    from .experts.api import fused_experts
    from .formats.block_fp8 import BlockScaleWeight
    from .formats.channel_fp8 import ChannelScaleWeight, prepare_channel_weight
    from .formats.fp4 import Fp4Weight, prepare_fp4_weight
    from .formats.int4 import Int4Weight, prepare_int4_weight
    from .formats.mxfp8 import Mxfp8Weight, prepare_mxfp8_weight
    from .formats.spec import Activation
    from .gemm.grouped.api import grouped_gemm
    from .gemm.linear.api import blockscale_linear, prepare_weight
    from .gemm.linear.quantize import quantize
    from .planning.selection import BackendUnavailableError
    from .topk.api import select_experts

__version__ = "0.1.0"
__all__ = [
    "Activation",
    "BackendUnavailableError",
    "BlockScaleWeight",
    "ChannelScaleWeight",
    "Fp4Weight",
    "Int4Weight",
    "Mxfp8Weight",
    "blockscale_linear",
    "fused_experts",
    "fused_moe",
    "grouped_gemm",
    "prepare_channel_weight",
    "prepare_fp4_weight",
    "prepare_int4_weight",
    "prepare_mxfp8_weight",
    "prepare_weight",
    "quantize",
    "select_experts",
]

_HOMES = {
    "Activation": ".formats.spec",
    "BackendUnavailableError": ".planning.selection",
    "BlockScaleWeight": ".formats.block_fp8",
    "ChannelScaleWeight": ".formats.channel_fp8",
    "Fp4Weight": ".formats.fp4",
    "Int4Weight": ".formats.int4",
    "Mxfp8Weight": ".formats.mxfp8",
    "blockscale_linear": ".gemm.linear.api",
    "fused_experts": ".experts.api",
    "fused_moe": ".block.api",
    "grouped_gemm": ".gemm.grouped.api",
    "prepare_channel_weight": ".formats.channel_fp8",
    "prepare_fp4_weight": ".formats.fp4",
    "prepare_int4_weight": ".formats.int4",
    "prepare_mxfp8_weight": ".formats.mxfp8",
    "prepare_weight": ".gemm.linear.api",
    "quantize": ".gemm.linear.quantize",
    "select_experts": ".topk.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
