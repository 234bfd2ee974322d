"""The options of `vllm serve` that change a choice, for the hooks and for `explain`.

Imports neither vLLM nor torch.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..mx_sharing import no_sample_under

Options = Mapping[str, Any]  # those that a command line sets

KINDS: dict[str, type] = {
    **dict.fromkeys(("all2all_backend", "linear_backend", "moe_backend"), str),
    **dict.fromkeys(("compilation_config", "kernel_config", "model_share_config"), dict),
    **dict.fromkeys(("enable_elastic_ep", "enable_eplb", "enable_expert_parallel"), bool),
    **dict.fromkeys(("enable_lora", "enable_return_routed_experts", "enforce_eager"), bool),
    **dict.fromkeys(("enable_cumem_allocator", "enable_sleep_mode", "monokernel"), bool),
    "optimization_level": int,
    **dict.fromkeys(("speculative_config", "weight_transfer_config"), dict),
}
SPELLINGS = {"O": "optimization_level", "cc": "compilation_config", "sc": "speculative_config"}

MONOKERNEL = "--monokernel runs whole layers in kernels of its own, which read vLLM's weights"
MODEL_SHARE = "--model-share-config shares weights in vLLM's own layout"
WEIGHT_CACHE = "the weight cache shares weights in vLLM's own layout"
LORA = "LoRA is enabled"
EPLB = "EPLB maps the router's picks"
RECORDED = "--enable-return-routed-experts records the router's picks"
BATCHED = "tokens arrive in a batched format"
ELASTIC_FOUR_BIT = "elastic expert parallelism rebuilds four-bit experts on vLLM's own tensors"
ELASTIC_AITER = "elastic expert parallelism is set up for aiter"
# Loaders that hand over a checkpoint's own bytes. Others (sharded_state, tensorizer) store
# processed weights and process them again.
_CHECKPOINT_LOADERS = (
    *("auto", "dummy", "fastsafetensors", "hf", "instanttensor"),
    *("mistral", "npcache", "pt", "runai_streamer", "safetensors"),
)


def loader_refusal(load_format: str) -> str | None:
    """Return why a loader's weights must stay as vLLM lays them out, or None."""
    if load_format in _CHECKPOINT_LOADERS:
        return None
    return f"--load-format {load_format} may bring weights that were processed already"


def all2all_refusal(backend: str) -> str:
    return f"the {backend} all-to-all is set up for vLLM's own kernel"


def refusal(operator: str, options: Options) -> str | None:
    """Return the option that leaves every layer of an operator to vLLM, if any."""
    if kernel_option(options, "monokernel"):
        return MONOKERNEL
    if operator == "linear":
        return _sharing_refusal(options)
    reasons = {
        "experts": {"enable_lora": LORA},
        "block": {
            "enable_eplb": EPLB,
            "enable_return_routed_experts": RECORDED,
            "enable_lora": LORA,
        },
    }.get(operator, {})
    return next((reason for name, reason in reasons.items() if options.get(name)), None)


def relayout_refusal(options: Options) -> str | None:
    """Return why every weight must stay exactly as vLLM lays it out, or None."""
    return _sharing_refusal(options) or loader_refusal(options.get("load_format", "auto"))


def sample_refusal(options: Options) -> str | None:
    """Return the option that rules out a race on a sample layer, if any.

    Under the first two, a model is built in a memory pool that the race's graphs cannot share.
    Under the others, ours would serve with a slower decoder than the one that is raced.
    """
    names = "enable_sleep_mode", "enable_cumem_allocator", "enable_eplb", "weight_transfer_config"
    return next((no_sample_under(name) for name in names if options.get(name)), None)


def _sharing_refusal(options: Options) -> str | None:
    if "model_share_config" in options:
        return MODEL_SHARE
    return WEIGHT_CACHE if options.get("load_format") == "ipc_cache" else None


def kernel_option(options: Options, name: str) -> Any:
    """Return an option that --kernel-config can also set, or None if it is left to vLLM."""
    value = options.get(name, options.get("kernel_config", {}).get(name))
    return None if value == "auto" else value


def compiles(options: Options) -> bool:
    """Return whether vLLM compiles a model that supports it."""
    mode = options.get("compilation_config", {}).get("mode", options.get("optimization_level", 2))
    return not options.get("enforce_eager") and str(mode).upper() not in ("0", "NONE")


def fuses(options: Options, name: str, default: bool) -> bool:
    """Return whether one of vLLM's fusion passes is on."""
    passes = options.get("compilation_config", {}).get("pass_config")
    return bool(passes.get(name, default)) if isinstance(passes, dict) else default
