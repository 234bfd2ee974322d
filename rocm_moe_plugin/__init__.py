"""Faster FP8 mixture-of-experts serving on AMD GPUs.

Importing this package imports nothing else: torch loads with the first name that is used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .experts.fused_experts import fused_experts
    from .formats.block_fp8 import BlockScaleWeight
    from .formats.fp4 import Fp4Weight, prepare_fp4_weight
    from .gemm.grouped.grouped_gemm import grouped_gemm
    from .gemm.linear import blockscale_linear
    from .gemm.quantize import quantize
    from .gemm.weight import prepare_weight
    from .selection import BackendUnavailableError
    from .topk.select_experts import select_experts

__version__ = "0.1.0"
__all__ = [
    "BackendUnavailableError",
    "BlockScaleWeight",
    "Fp4Weight",
    "blockscale_linear",
    "fused_experts",
    "grouped_gemm",
    "prepare_fp4_weight",
    "prepare_weight",
    "quantize",
    "select_experts",
]

_HOMES = {
    "BackendUnavailableError": ".selection",
    "BlockScaleWeight": ".formats.block_fp8",
    "Fp4Weight": ".formats.fp4",
    "blockscale_linear": ".gemm.linear",
    "fused_experts": ".experts.fused_experts",
    "grouped_gemm": ".gemm.grouped.grouped_gemm",
    "prepare_fp4_weight": ".formats.fp4",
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
