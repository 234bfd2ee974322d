"""Facts about a model runner. Each raises `MissingSeamError` if SGLang has renamed its source."""

from __future__ import annotations

from typing import Any

import torch

from . import compat
from .protocols import Runner


def _options(runner: Runner) -> Any:
    return compat.read("sglang.srt.arg_groups.overrides", "resolved_view")(runner.server_args)


def option(runner: Runner, name: str) -> Any:
    """Return a server option as SGLang has resolved it."""
    return _load_format(runner) if name == "load_format" else compat.read(_options(runner), name)


def _load_format(runner: Runner) -> str:
    """Return the format of this runner's loader. A draft model may have its own."""
    if (chosen := runner.load_config.load_format) != "auto":
        return getattr(chosen, "value", chosen)
    # The presharded loader overwrites its own name with "auto".
    for_draft = runner.is_draft_worker and option(runner, "speculative_draft_load_format")
    return for_draft or compat.read(_options(runner), "load_format")


def architecture(runner: Runner) -> str:
    return (runner.model_config.hf_config.architectures or ["an unnamed model"])[0]


def max_tokens(runner: Runner) -> int:
    """Return the longest batch that a layer is expected to see."""
    chunk = option(runner, "chunked_prefill_size") or -1
    if chunk <= 0:  # then a whole prompt is one batch
        chunk = max(option(runner, "max_prefill_tokens"), runner.model_config.context_len)
    # The attention groups' chunks are gathered for the experts.
    groups = "dp_size" if compat.dp_size_cuts_attention(_options(runner)) else "attn_dp_size"
    return chunk * (option(runner, groups) or 1)


def replica(runner: Runner) -> int:
    """Which data-parallel copy of the model this is. Each counts its ranks from 0."""
    if option(runner, "dp_size") == 1 or compat.dp_size_cuts_attention(_options(runner)):
        return 0
    return compat.dp_rank(runner)


def compute_device(runner: Runner) -> torch.device:
    """Return the device on which layers run, even those whose weights are offloaded."""
    return torch.device("cpu" if runner.device == "cpu" else f"{runner.device}:{runner.gpu_id}")
