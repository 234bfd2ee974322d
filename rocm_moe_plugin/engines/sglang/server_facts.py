"""Facts about a model runner, wherever this SGLang keeps them.

Nightly images carry the previous release's number, so each fact is found by probing for a name.
"""

from __future__ import annotations

from typing import Any

import sglang
import torch
from packaging.version import InvalidVersion, Version

from ...settings import Settings
from .hooks import find

_GET_PARALLEL = "sglang.srt.runtime_context.get_parallel"


def release(settings: Settings) -> tuple[int, ...]:
    """SGLang's release number, or the one that ROCM_MOE_ENGINE_VERSION states."""
    try:
        return Version(settings.engine_version or sglang.__version__).release
    except InvalidVersion:
        return (0,)


def option(runner: Any, name: str) -> Any:
    """A server option as SGLang has resolved it, or None in a release that lacks it."""
    if name == "load_format":  # a draft model has its own
        return getattr(runner.load_config.load_format, "value", runner.load_config.load_format)
    resolve = find("sglang.srt.arg_groups.overrides.resolved_view")
    return getattr(resolve(runner.server_args) if resolve else runner.server_args, name, None)


def architecture(runner: Any) -> str:
    return (runner.model_config.hf_config.architectures or ["an unnamed model"])[0]


def max_tokens(runner: Any) -> int:
    """The longest batch that a layer is expected to see."""
    chunk = option(runner, "chunked_prefill_size") or -1
    if chunk <= 0:  # then a whole prompt is one batch
        chunk = max(option(runner, "max_prefill_tokens"), runner.model_config.context_len)
    if option(runner, "enable_dp_attention"):  # the ranks' chunks are gathered for the experts
        return chunk * option(runner, "dp_size")
    return chunk * (option(runner, "attn_dp_size") or 1)


def replica(runner: Any) -> int:
    """Which data-parallel copy of the model this is. Each counts its ranks from 0."""
    if option(runner, "dp_size") == 1 or option(runner, "enable_dp_attention"):
        return 0
    holder = getattr(runner, "ps", runner)
    if not hasattr(holder, "dp_rank") and (get_parallel := find(_GET_PARALLEL)):
        holder = get_parallel()
    return getattr(holder, "dp_rank", None) or 0


def compute_device(runner: Any) -> torch.device:
    """The device on which layers run, even those whose weights are offloaded."""
    return torch.device("cpu" if runner.device == "cpu" else f"{runner.device}:{runner.gpu_id}")


def tp_group() -> Any:
    """The ranks that may route the same tokens: it holds the EP, CP and attention-DP groups."""
    get_parallel = find(_GET_PARALLEL)
    return (
        get_parallel().tp_group if get_parallel else find("sglang.srt.distributed.get_tp_group")()
    )
