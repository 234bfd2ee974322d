"""The hook on experts that are known by their quantisation method: all but those in `experts`.

vLLM builds the method, so that the choice knows what it would replace. Where ours read the bytes
that it prepares, we then change only the class that it runs. Other four-bit experts get
`four_bit.ServedMethod` too.
"""

from __future__ import annotations

import functools
import os
from importlib import import_module
from typing import Any

from vllm._aiter_ops import rocm_aiter_ops
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ...formats.spec import PLAIN
from ..mx_sharing import Sharing
from ..patches import Patch, applied, wrap
from ..planner import Planner
from . import compat, flydsl, formats, four_bit, policy
from .experts_choice import choose, construction_refusal, decline, guarded
from .layer_facts import experts_problem, remember_layer

_LAYERS = "vllm.model_executor.layers"
# The selectors that raise where vLLM has no kernel, by their oracle and the module that uses each.
_SELECTORS = (
    ("mxfp4", "mxfp4", "select_mxfp4_moe_backend"),
    ("mxfp4", "mxfp4", "select_deepseek_v4_mxfp4_moe_backend"),
    ("mxfp4", "quark.quark_moe", "select_mxfp4_moe_backend"),
    ("nvfp4", "modelopt", "select_nvfp4_moe_backend"),
    (
        "nvfp4",
        "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w4a4_nvfp4",
        "select_nvfp4_moe_backend",
    ),
)
_EXPAND = "_dequant_mxfp8_weights_to_bf16"  # of the ModelOpt method, which `mxfp8` gets too
_BACKENDS = {"mxfp4": "Mxfp4MoeBackend", "nvfp4": "NvFp4MoeBackend"}


def patch(planner: Planner) -> Patch:
    hook = functools.partial(_get_quant_method, planner)
    parameters = "self", "prefix", "quant_config", "moe_config"
    return wrap(RoutedExperts, "_get_quant_method", hook, *parameters)


def _get_quant_method(
    planner: Planner, stock: Any, layer: Any, prefix: str, quant_config: Any, moe_config: Any
) -> Any:
    remember_layer(moe_config, layer)
    build = functools.partial(stock, layer, prefix, quant_config, moe_config)
    try:
        method, refused = build(), None
    except NotImplementedError as error:  # if it has no FP4 kernel for this GPU, we may have
        method, refused = _build_with_no_kernel(build), error

    def decide() -> type | None:
        stored = formats.from_method(method, quant_config)
        if isinstance(stored, str):
            decline(moe_config, stored)
        elif stored and (reason := _refusal(layer, stored)):
            decline(moe_config, reason, stored.format)
        elif stored and type(method).__name__ == flydsl.METHOD:
            reason = construction_refusal(moe_config, stored.format, None)
            if reason := reason or flydsl.refusal(layer, stored.format):
                decline(moe_config, reason, stored.format)
            else:
                flydsl.plan(planner, method, stored.format)
        elif stored:
            own = None if refused else compat.experts_class(method)
            expands = hasattr(method, _EXPAND) and own and "Emulation" in own.__name__
            named = planner.settings.preferred("experts")
            if expands and (reason := policy.expansion_refusal(os.environ, named)):
                decline(moe_config, reason, stored.format)
                return None
            shared = _sharing(layer, method, own, stored, named)
            keeps_method = shared or formats.ROWS[stored.format].keeps_method
            padded = _padded_sizes(method, moe_config) if keeps_method else None
            chosen = choose(
                planner, moe_config, stored.format, own, stored.input_bits, padded, shared, method
            )
            if chosen and not keeps_method:
                four_bit.take_over(method)
            elif chosen and shared and shared.layout == PLAIN:
                four_bit.watch_scales(method)
            return chosen
        return None

    ours: Any = guarded(planner, moe_config, decide)
    if ours:
        method.experts_cls = ours
        if hasattr(method, _EXPAND):  # its emulation takes them packed too
            setattr(method, _EXPAND, lambda layer: None)
    elif refused:
        entry = getattr(moe_config, "rocm_moe_entry", None)
        reasons = "; ".join(entry.remarks()) if entry else formats.OTHER_FORMAT
        raise NotImplementedError(f"{refused} Nor does rocm-moe-plugin serve it: {reasons}")
    return method


def _sharing(
    layer: Any, method: Any, own: type | None, stored: formats.Stored, named: str | None
) -> Sharing | None:
    """Return how `own`, the method's class of experts, holds MX weights that ours can read."""
    if own is None or layer.apply_router_weight_on_input:
        return None
    separated, situ_mode = False, ""
    if own.__name__.startswith("AiterMx"):
        if compat.has_unread_layouts(compat.version().release):
            return None
        backend = compat.read(method, "mxfp4_backend").name if stored.format.is_packed else None
        separated = backend == "AITER_MXFP4_MXFP4" or compat.read(method.moe, "use_mxfp4_w4a4_dsv4")
        situ_mode = rocm_aiter_ops.get_fused_moe_situv2_activation()
    return formats.sharing(
        own.__name__,
        experts_problem(method.moe, stored.format),
        named,
        input_bits=stored.input_bits,
        separated=separated,
        situ_mode=situ_mode,
    )


def _padded_sizes(method: Any, config: Any) -> tuple[int, int]:
    sizes = config.hidden_dim, config.intermediate_size_per_partition
    return method.maybe_roundup_sizes(*sizes, config.in_dtype, config.moe_parallel_config)


def _build_with_no_kernel(build: Any) -> Any:
    lenient = (
        wrap(
            import_module(f"{_LAYERS}.quantization.{module}"),
            name,
            functools.partial(_select_no_kernel, oracle),
        )
        for oracle, module, name in _SELECTORS
    )
    with applied(lenient):
        return build()


def _select_no_kernel(oracle: str, *_: Any, **__: Any) -> tuple[Any, None]:
    backends = getattr(import_module(f"{_LAYERS}.fused_moe.oracle.{oracle}"), _BACKENDS[oracle])
    return backends.EMULATION, None


def _refusal(layer: Any, stored: formats.Stored) -> str | None:
    seams = "_get_quant_method", "forward_modular"
    if any(getattr(type(layer), name) is not getattr(RoutedExperts, name) for name in seams):
        return f"the model runs them through its own {type(layer).__name__}"
    return policy.POLICY.inputs_refusal(os.environ) if stored.input_bits < 16 else None
