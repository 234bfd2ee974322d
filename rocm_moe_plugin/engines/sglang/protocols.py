"""What the adapter reads of SGLang's objects, in every release that it supports."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch


class ModelConfig(Protocol):
    dtype: torch.dtype
    context_len: int
    hf_config: Any
    hf_text_config: Any


class Runner(Protocol):
    """A `ModelRunner` whose model is loading, or loaded."""

    model: Any
    model_config: ModelConfig
    load_config: Any
    server_args: Any
    device: str
    gpu_id: int
    is_draft_worker: bool


class TopKConfig(Protocol):
    top_k: int
    use_grouped_topk: bool
    num_expert_group: int
    topk_group: int
    renormalize: bool
    scoring_func: Any
    correction_bias: torch.Tensor | None
    custom_routing_function: Callable[..., Any] | None
    routed_scaling_factor: float | None
    apply_routed_scaling_factor_on_output: bool | None
    output_format: Any
