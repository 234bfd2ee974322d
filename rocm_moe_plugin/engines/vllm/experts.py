"""The hook on FP8 experts, with a scale for each block, channel or tensor.

vLLM asks `select_fp8_moe_backend` for a class as it builds each layer. We let it answer, so that
the choice knows what it would replace, and give a subclass of one of its own instead. vLLM still
converts and lays out the weights, and its kernel can stand in for any call.
"""

from __future__ import annotations

import functools
from importlib import import_module
from typing import Any

from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend

from ..patches import Patch, wrap
from ..planner import Planner
from . import experts_method, formats
from .experts_choice import choose, decline, guarded

_QUANTIZATION = "vllm.model_executor.layers.quantization"
_SELECTOR = "select_fp8_moe_backend"
_IMPORTERS = (  # of the selector, each under its own name for it
    "fp8",
    "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8",
    "quark.quark_moe",
    "online.fp8",
    "modelopt",
)


def patches(planner: Planner) -> list[Patch]:
    hook, parameters = functools.partial(_select, planner), ("weight_key", "activation_key")
    modules = [import_module(f"{_QUANTIZATION}.{name}") for name in _IMPORTERS]
    fp8 = [wrap(module, _SELECTOR, hook, "config", *parameters) for module in modules]
    return [*fp8, experts_method.patch(planner)]


def _select(
    planner: Planner, stock: Any, config: Any, weight_key: Any, activation_key: Any, **options: Any
) -> tuple[Fp8MoeBackend, type | None]:
    backend, cls = stock(config, weight_key, activation_key, **options)

    def decide() -> type | None:
        if backend == Fp8MoeBackend.NONE:
            decline(config, "vLLM runs no FP8 kernel on these weights")
        elif spec := formats.from_keys(weight_key, activation_key):
            return choose(planner, config, spec, cls)
        else:
            decline(config, formats.OTHER_FORMAT)
        return None

    if ours := guarded(planner, config, decide):
        return backend if issubclass(ours, cls) else Fp8MoeBackend.TRITON, ours
    return backend, cls
