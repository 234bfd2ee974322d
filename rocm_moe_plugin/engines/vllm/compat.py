"""What differs in older releases of vLLM. Importing this imports neither vLLM nor torch.

Each workaround says which release retires it: it goes once that is the oldest that we support.
A name that is missing from any later release is an error, never a feature that is switched off.
"""

from __future__ import annotations

import inspect
import os
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from ...forecast.policy import ServerFacts
from ..patches import MissingSeamError
from .release import RELEASES

_ABSENT = object()
# By the release that brought them, names and what each amounts to in the releases before it.
_ADDED: dict[str, dict[str, Any]] = {
    "0.30": {"bias_vl": None},
    "0.31": {"aux_output_config": None, "skip_padding": False},
    "0.32": {"activation_key": None},
    "0.33": {"monokernel": False, "post_gemm2_hook": None, "use_bpreshuffle": False},
    "0.34": {
        "_flat_sigmoid_bias_topk_is_profitable": lambda *call: False,
        "begin_direct_reload": None,
        "lifecycle": SimpleNamespace(),
    },
    "0.35": {"masks_padding": None},
    "0.36": {"model_share_config": None},
}
# Retired by 0.36.
DAEMON_MODULES = "vllm.preload.daemon", "vllm.model_executor.model_loader.weight_cache.daemon"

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
        "FlashInferFp8DeepGEMMDynamicBlockScaledKernel"
    ),
    # Once, one class ran aiter's experts in every format.
    **dict.fromkeys(
        (
            "AiterFp8BlockExperts",
            "AiterFp8ChannelExperts",
            "AiterFp8TensorExperts",
            "AiterMxfp4Experts",
            "AiterUnquantizedExperts",
        ),
        "AiterExperts",
    ),
}


def version() -> Any:
    """Return the known release that this vLLM is taken for, or None: a guest has no workaround."""
    return RELEASES.known(import_module("vllm").__version__, os.environ)


def read(owner: Any, name: str) -> Any:
    """Return an attribute of one of vLLM's objects.

    If it is missing, raise `MissingSeamError`, unless this build may predate it.
    """
    if (found := getattr(owner, name, _ABSENT)) is not _ABSENT:
        return found
    own = version()
    for first, names in _ADDED.items():
        if name in names and own and own < type(own)(first):  # as a nightly of `first` is
            return names[name]
    raise MissingSeamError(f"vLLM {own or import_module('vllm').__version__} has no {name}")


def name_in(release: tuple[int, ...] | None, kernel: str) -> str:
    """Return what a release calls a class of kernel. Retired by 0.36."""
    renamed = (0, 36) if "Linear" in kernel else (0, 33)
    return _FORMER_NAMES.get(kernel, kernel) if release and release < renamed else kernel


def has_unread_layouts(release: tuple[int, ...] | None) -> bool:
    """Return whether a release's MX and INT4 layouts for aiter are unread. Retired by 0.36."""
    return release is not None and release < (0, 36)


def takes_marlin(server: ServerFacts) -> bool:
    """Return whether MXFP4 experts get Marlin on any GPU, ROCm's too. Retired by 0.36."""
    is_k3 = server.experts is not None and server.experts.activation.kind == "situ"
    is_older = server.release is not None and server.release < (0, 36)
    return is_older and server.quant_method == "compressed-tensors" and not is_k3


def aiter_triton_routes(server: ServerFacts) -> bool:
    """Return whether aiter's Triton MXFP4 experts know the model's routing. Retired by 0.36."""
    is_older = server.release is not None and server.release < (0, 36)
    return not (is_older and server.architecture.startswith("MiniMax"))


def longest_captured_prefill(compilation: Any) -> int:
    """Return the size of the largest graph for a prefill, once that of decode. Retired by 0.36."""
    own = getattr(compilation, "max_prefill_cudagraph_capture_tokens", None)
    return (compilation.max_cudagraph_capture_size or 0) if own is None else own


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


def choose_linear_kernel(config: Any, listed: dict[Any, list[type]]) -> type:
    """Return vLLM's choice among block-FP8 linear kernels. Retired by 0.30."""
    choose = import_module("vllm.model_executor.kernels.linear").choose_scaled_mm_linear_kernel
    named = "quantization" in inspect.signature(choose).parameters
    return choose(config, listed, **{"quantization": "fp8_block_w8a8"} if named else {})


def linear_backend() -> str:
    """Return the backend that the user names for block-FP8 linears, or "auto". Retired by 0.30."""
    get = import_module("vllm.model_executor.kernels.linear")._get_linear_backend
    return get(**dict.fromkeys(inspect.signature(get).parameters, "fp8_block_w8a8"))


def forbids_relayout(layer: Any) -> bool:
    """Return whether a linear has the mark that only 0.30 sets. Retired by 0.31."""
    return getattr(layer, "skip_weight_relayout", False)


def records_routing(vllm_config: Any) -> bool:
    """Return whether --enable-return-routed-experts is set. Retired by 0.31."""
    holder = read(vllm_config, "aux_output_config") or vllm_config.model_config
    return read(holder, "enable_return_routed_experts")


def masks_padding(router: Any, module: Any, *, aiter: bool) -> bool:
    """Return whether a router, defined in `module`, gives padding rows id -1. Retired by 0.35."""
    if (masks := read(router, "masks_padding")) is not None:
        return masks
    if type(router).__name__ == "GroupedTopKRouter":
        return read(router, "skip_padding")
    masks = hasattr(module, "_get_padding_mask") or hasattr(module, "get_moe_padding_mask")
    return masks and not aiter


def gate_logits(gate: Any, forward: Any, x: Any) -> Any:
    """Return the result of a gate's `forward`. GLM-4's was a plain `Linear`. Retired by 0.31."""
    if type(gate).__module__.startswith("torch."):
        return forward(x.to(gate.weight.dtype))
    return forward(x)[0] if gate.return_bias else forward(x)


def experts_class(method: Any) -> type:
    """Return the experts that a four-bit method has chosen. Retired by 0.27."""
    if hasattr(method, "experts_cls") or version().release >= (0, 27):
        return read(method, "experts_cls")
    return import_module("vllm.model_executor.layers.fused_moe").TritonWNA16Experts


def is_transposed(values: Any) -> bool:
    """Return whether INT4 values were loaded as [E, K / 8, N]. Retired by 0.31."""
    return getattr(values, "is_transposed", False)  # a wrong guess fails the check of the shapes


def moe_factory() -> Any:
    """Return the function that builds an MoE layer. Retired by 0.27."""
    module = import_module("vllm.model_executor.layers.fused_moe.layer")
    return getattr(module, "FusedMoEFactory", None) or module.FusedMoE


def shards_norms(passes: Any) -> bool:
    """Return whether the compiler's sequence parallelism takes the norms. Retired by 0.32."""
    return bool(getattr(passes, "enable_sp", False))
