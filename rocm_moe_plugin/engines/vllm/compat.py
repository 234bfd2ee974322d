"""What differs in older releases of vLLM. Importing this imports neither vLLM nor torch.

Each workaround says which release retires it: it goes once that is the oldest that we support.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

from ..patches import MissingSeamError

# Tuning files hold these names for ever. The classes are looked up by them until 0.36.
_FORMER_NAMES = {
    "Fp8BlockLinearKernel": "Fp8BlockScaledMMLinearKernel",
    "Fp8LinearKernel": "FP8ScaledMMLinearKernel",
    "Fp8LinearLayerConfig": "FP8ScaledMMLinearLayerConfig",
    **{
        f"{maker}Fp8BlockLinearKernel": f"{maker}Fp8BlockScaledMMKernel"
        for maker in ("Aiter", "B12x", "Cutlass", "DeepGemm", "FlashInfer", "Triton")
    },
    "BlockWiseTorchFp8LinearKernel": "BlockWiseTorchFP8ScaledMMLinearKernel",
    "MarlinFp8LinearKernel": "MarlinFP8ScaledMMLinearKernel",
    "FlashInferFp8DeepGemmDynamicBlockLinearKernel": (
        "FlashInferFp8DeepGemmDynamicBlockScaledKernel"
    ),
    # Once, one class ran aiter's experts in every format.
    **dict.fromkeys(
        ("AiterFp8BlockExperts", "AiterFp8ChannelExperts", "AiterMxfp4Experts"), "AiterExperts"
    ),
}


def other_names(kernel: str) -> tuple[str, ...]:
    """Return the names that other releases give to a class of kernel."""
    later = (name for name, former in _FORMER_NAMES.items() if former == kernel)
    return tuple(filter(None, (_FORMER_NAMES.get(kernel), *later)))


def linear_class(name: str) -> Any:
    """Return a class of `vllm.model_executor.kernels.linear`, by its newest name."""
    kernels = import_module("vllm.model_executor.kernels.linear")
    for known in name, *other_names(name):
        if hasattr(kernels, known):
            return getattr(kernels, known)
    raise MissingSeamError(f"{kernels.__name__} has no {name}")
