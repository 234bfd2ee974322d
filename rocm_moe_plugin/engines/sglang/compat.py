"""What differs in older releases of SGLang.

Each workaround names the release that retires it: it goes once that is the oldest that we support.
A name that is missing from any later release is an error, never a feature that is switched off.

A nightly image has the previous release's number, so a name is looked for before the number is.
"""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import sglang

from ..patches import MissingSeamError
from .hooks import find
from .release import RELEASES

Release = tuple[int, ...]
_UNKNOWN = (sys.maxsize,)  # later than any, so that a guest has no workaround

_RUNNER = "sglang.srt.model_executor.model_runner"
_CONTEXT = "sglang.srt.runtime_context"
_MOE_LAYER = "sglang.srt.layers.moe.fused_moe_triton.layer"
_FP8 = "sglang.srt.layers.quantization.fp8"

# By the release that brought them, names and what each amounts to in the releases before it.
_ADDED: dict[Release, dict[str, Any]] = {
    (0, 5, 12): {
        "biased_topk_impl": None,
        "biased_topk_jit_kernel_impl": None,
        "dp_rank": None,
        "is_fp4_expert": False,
        "swiglu_limit": None,
    },
    (0, 5, 13): {"is_checkpoint_mxfp4_serialized": True, "x_pad_to_multiple": None},
    (0, 5, 14): {"gate_up_interleaved": True, "get_parallel": None},
    (0, 5, 15): {
        "SGLANG_OPT_USE_JIT_KERNEL_GROUPED_TOPK": None,
        "dequant_fp4_to_fp8": False,
        "has_per_rank_fused_shared_slots": lambda shared_experts: False,
        "resolved_view": lambda server_args: server_args,
    },
    (0, 5, 16): {
        "WeightExporter": None,
        "WeightUpdater": None,
        "enable_waterfill": False,
        "get_model": None,
        "use_tp_all_gather_activation": False,
        "weight_block_size": None,
    },
    (0, 5, 17): {
        "dcp_replicate_q_proj": False,
        "dwdp_size": 1,
        "enable_cp_decode_attn_tp": False,
        "is_in_tc_piecewise_cuda_graph": None,
        "sym": True,  # until then, the scheme asserts it
        "weight_cache_mode": "off",
    },
    (0, 5, 18): {"gemm1_beta": None, "startup_weight_load_mode": "serial"},
    (0, 5, 19): {"SGLANG_K3_RADIX4_TOPK": None, "resolve_once": lambda: None},
    (0, 5, 21): {
        "_fused_gate_masks_padded_rows": lambda scoring: False,
        "block_fp8_as_mxfp8": False,
        "e_score_correction_bias_vl": None,
        "load_weights_from_distributed": None,
        "sqrtsoftplus_log1p": False,
    },
    (0, 5, 22): {"SGLANG_AITER_GFX942_BLOCKSCALE_USE_CK": None, "attn_dp_size": 1},
    (0, 5, 23): {
        "SharedExpertsConfig": None,
        "enable_amd_monokernel": False,
        "enable_nvidia_megakernel": False,
        "enable_paged_experts": False,
        "is_routed_scaling_factor_fused_in_topk": None,
        "num_shared_topk_slots": None,
        "runner": None,  # until then, only a method that made one has the attribute
    },
    (1, 0): {
        "_tp_refined_moe_block_sizes": None,
        "_aiter_runner": None,
        "_use_aiter_gfx942": False,
        "dense_dwdp_size": 1,
        "shared_experts_dwdp_size": 1,
        "small_m_w8a16": False,
        "w13_swiglu_interleaved": False,
    },
}
_ABSENT = object()


def release() -> Release:
    """Return the number of the release that this SGLang is taken for."""
    known = RELEASES.known(sglang.__version__, os.environ)
    return known.release if known else _UNKNOWN


def read(owner: Any, name: str) -> Any:
    """Return an attribute of one of SGLang's objects, or of the one that has a dotted name.

    If it is missing, raise `MissingSeamError`, unless this release is known to predate it.
    """
    found = getattr(find(owner) if isinstance(owner, str) else owner, name, _ABSENT)
    if found is not _ABSENT:
        return found
    for first, names in _ADDED.items():
        if name in names and release() < first:
            return names[name]
    raise MissingSeamError(f"SGLang {sglang.__version__} has no {name}")


# The model runner.


def tp_group() -> Any:
    """Return the ranks that may route the same tokens. Retired by 0.5.14."""
    if get_parallel := read(_CONTEXT, "get_parallel"):
        return get_parallel().tp_group
    return read("sglang.srt.distributed", "get_tp_group")()


def dp_rank(runner: Any) -> int:
    """Return a runner's data-parallel rank. Retired by 0.5.21, which has it in the context."""
    holder = getattr(runner, "ps", runner)
    if not hasattr(holder, "dp_rank") and (get_parallel := read(_CONTEXT, "get_parallel")):
        holder = get_parallel()
    return read(holder, "dp_rank") or 0


def dp_size_cuts_attention(options: Any) -> bool:
    """Return whether --dp-size counts attention groups, and not replicas. Retired by 0.5.22."""
    if release() < (0, 5, 22) and not hasattr(options, "attn_dp_size"):
        return read(options, "enable_dp_attention")
    return False


def runner_component(module: str, name: str) -> str:
    """Return the dotted name of a part of the model runner. Retired by 0.5.16."""
    home = f"{_RUNNER}_components.{module}"
    return f"{home}.{name}" if read(home, name) else f"{_RUNNER}.ModelRunner"


def model_of(component: Any) -> Any:
    """Return the model of a `runner_component`. Retired by 0.5.16."""
    get_model = read(component, "get_model")
    return get_model() if get_model else component.model


def distributed_update(updater: str) -> str:
    """Return the method that writes weights from a process group. Retired by 0.5.21."""
    name = "load_weights_from_distributed"
    return name if read(updater, name) else "update_weights_from_distributed"


# The router.


def shared_slots(config: Any) -> int:
    """Return how many of a `TopKConfig`'s picks are shared experts. Retired by 0.5.23."""
    slots = read(config, "num_shared_topk_slots")
    return config.num_fused_shared_experts if slots is None else slots


def with_shared_slots(topk: Any, slots: int) -> dict[str, Any]:
    """Return the arguments that give a `TopKConfig` shared experts. Retired by 0.5.23."""
    count, record = {"num_fused_shared_experts": slots}, read(topk, "SharedExpertsConfig")
    return {"shared_experts": record(**count)} if record else count


def groups_are_always_softmax(topk: Any) -> bool:
    """Return whether the grouped gate with no bias ignores `scoring_func`. Retired by 0.5.16."""
    if "scoring_func" in inspect.signature(topk.grouped_topk).parameters:
        return False
    if release() < (0, 5, 16):
        return True
    raise MissingSeamError(f"SGLang {sglang.__version__}'s grouped_topk takes no scoring_func")


def keep_bias_in_fp32(config: Any, keep: bool) -> None:
    """Stop SGLang from rounding the bias on its way to the gate, or let it. Retired by 1.0."""
    if keep:
        config.correction_bias_for_dtype = lambda _: config.correction_bias
    else:
        vars(config).pop("correction_bias_for_dtype", None)


# Linears and experts.


def block_size(method: Any) -> list[int] | None:
    """Return the scale blocks of an FP8 method or scheme. Retired by 0.5.16."""
    if hasattr(method, "weight_block_size"):
        return method.weight_block_size
    return read(method, "weight_block_size") or method.quant_config.weight_block_size


def producers_transpose_scales(fp8_utils: Any) -> bool:
    """Return whether the fused quantisers for shuffled GEMMs write scales by column.

    Retired by 0.5.13.
    """
    return (
        release() >= (0, 5, 13)
        or hasattr(fp8_utils, "materialize_bpreshuffle_fp8_scale")
        or find("sglang.srt.layers.communicator._use_aiter_bpreshuffle_gfx95") is not None
    )


def has_experts_seams() -> bool:
    """Return whether MXFP4 experts and the refining of scale blocks can be hooked.

    Retired by 1.0.
    """
    return read(_FP8, "_tp_refined_moe_block_sizes") is not None


def marks_experts(*, aiter: bool, needs_1_0: bool) -> bool:
    """Return whether SGLang's marks tell experts' layout, or a trial must. Retired by 1.0."""
    return release() >= (1, 0) or not (aiter or needs_1_0)


def moe_output() -> Callable[[Any], Any]:
    """Return the function that gives a model's buffer for its experts' sum. Retired by 0.5.17."""
    if release() < (0, 5, 17):
        return lambda _: None
    return read("sglang.srt.layers.zero_copy_context", "get_moe_output")


def in_piecewise_graph() -> Callable[[], bool]:
    """Return the function that says whether a piecewise graph is in use. Retired by 0.5.17."""
    module = find(_MOE_LAYER)
    return read(module, "is_in_tc_piecewise_cuda_graph") or read(
        module, "is_in_piecewise_cuda_graph"
    )
