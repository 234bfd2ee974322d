"""The linear kernel that vLLM would have picked without us."""

from __future__ import annotations

from typing import Any

import vllm.model_executor.kernels.linear as kernels
from vllm.model_executor.layers.quantization.utils.fp8_utils import get_w8a8_block_fp8_configs
from vllm.platforms import current_platform

from ...planning.selection import EITHER, PRIVATE, EngineKernel
from ...runtime.libraries import missing
from . import compat
from .protocols import LinearConfig

# These multiply the checkpoint's own bytes by fp32 scales, so they can stand in at run time.
_TAKE_PLAIN_WEIGHTS = _AITER, _CUTLASS, _TRITON = tuple(
    compat.linear_class(f"{maker}Fp8BlockLinearKernel") for maker in ("Aiter", "Cutlass", "Triton")
)


def stock_kernel(config: LinearConfig, ours: type | None = None) -> Any:
    """Return an instance of the kernel that vLLM chooses when `ours` is not among them."""
    listed = kernels._POSSIBLE_FP8_BLOCK_KERNELS.get(current_platform._enum, [])
    # vLLM's aiter kernel only looks for the package, and fails the start if it does not import.
    usable = [
        cls
        for cls in listed
        if cls is not ours and not (_is_aiter(cls) and cls.is_supported()[0] and missing("aiter"))
    ]
    cls = compat.choose_linear_kernel(config, {current_platform._enum: usable})
    if issubclass(cls, compat.linear_class("Fp8LinearKernel")):  # Marlin, on GPUs without FP8
        return cls(config, ["weight", "weight_scale", "input_scale", "input_scale_ub"])
    return cls(config)


def last_resort(stock: Any) -> Any:
    """Return the kernel for a layer that we prepared and then could not serve."""
    shuffles = type(stock) is _AITER and compat.read(stock, "use_bpreshuffle")
    if type(stock) in _TAKE_PLAIN_WEIGHTS and not shuffles:
        return stock
    return _TRITON(stock.config)


def describe(stock: Any) -> EngineKernel:
    tuned = (
        current_platform.is_rocm()
        and type(stock) is _TRITON
        and get_w8a8_block_fp8_configs(*stock.config.weight_shape, 128, 128) is not None
    )
    is_aiter = _is_aiter(type(stock))
    return EngineKernel(
        type(stock).__name__,
        other_names=compat.other_names(type(stock).__name__),
        is_aiter=is_aiter,
        is_tuned=tuned,
        weights=EITHER if last_resort(stock) is stock else PRIVATE,
        is_aiter_triton=is_aiter and bool(stock.use_triton),
    )


def _is_aiter(cls: type) -> bool:
    return cls in kernels._LINEAR_BACKEND_KERNEL_MAP["aiter"]
