"""What the adapter reads of vLLM's objects, in every release that it supports."""

from __future__ import annotations

from typing import Any, Protocol

import torch


class ModelConfig(Protocol):
    architecture: str
    dtype: torch.dtype
    max_model_len: int
    hf_text_config: Any


class SchedulerConfig(Protocol):
    max_num_batched_tokens: int
    max_num_seqs: int


class VllmConfig(Protocol):
    model_config: ModelConfig
    scheduler_config: SchedulerConfig
    compilation_config: Any
    kernel_config: Any
    load_config: Any
    parallel_config: Any
    lora_config: Any
    weight_transfer_config: Any


class LinearConfig(Protocol):
    """An `Fp8LinearLayerConfig`."""

    weight_shape: tuple[int, int]
    out_dtype: torch.dtype
    weight_quant_key: Any
    activation_quant_key: Any
