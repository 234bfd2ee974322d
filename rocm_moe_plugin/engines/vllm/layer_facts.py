"""What vLLM's configuration means for one linear layer."""

from __future__ import annotations

from typing import Any

from vllm.compilation.counter import compilation_counter
from vllm.config import CompilationMode

from ...gemm.triton_launch import LARGEST_BUCKET
from .. import allow_list
from .stand_aside import architecture

# Loaders that hand over a checkpoint's own bytes. Others (sharded_state, tensorizer) store
# processed weights and process them again.
_CHECKPOINT_LOADERS = (
    "auto",
    "dummy",
    "fastsafetensors",
    "hf",
    "instanttensor",
    "mistral",
    "npcache",
    "pt",
    "runai_streamer",
    "safetensors",
)
_WHOLE_WEIGHT_TRANSFERS = ("nccl", "ipc")  # the sparse ones patch the live bytes in place
_AFTER_ALL_REDUCE = ("self_attn.fused_qkv_a_proj", "self_attn.qkv_proj", "mlp.gate_up_proj")


def keep_plain_reason(vllm_config: Any, layer: Any) -> str | None:
    load_format = vllm_config.load_config.load_format
    if load_format not in _CHECKPOINT_LOADERS:
        return f"--load-format {load_format} may bring weights that were processed already"
    transfer = getattr(vllm_config, "weight_transfer_config", None)
    if transfer is not None and transfer.backend not in _WHOLE_WEIGHT_TRANSFERS:
        return f"the {transfer.backend} weight transfer may write into it directly"
    if getattr(layer, "is_bmm", False) or getattr(layer, "skip_weight_relayout", False):
        return "the model reads it directly"
    hf_config = getattr(vllm_config.model_config, "hf_text_config", None)
    num_layers = getattr(hf_config, "num_hidden_layers", 0)
    name = getattr(layer, "prefix", "")
    return allow_list.keep_plain_reason(architecture(vllm_config), name, num_layers)


def max_tokens(vllm_config: Any, layer_name: str = "") -> int:
    scheduler = vllm_config.scheduler_config
    if layer_name.endswith("kv_b_proj"):  # it also expands cached context, in chunks of its own
        context = vllm_config.model_config.max_model_len * scheduler.max_num_seqs
        return max(scheduler.max_num_batched_tokens, min(context, LARGEST_BUCKET))
    return scheduler.max_num_batched_tokens


def is_compiled(vllm_config: Any) -> bool:
    """Return whether the model is traced. The mode stays on for models that do not support it."""
    mode = vllm_config.compilation_config.mode
    if mode == CompilationMode.STOCK_TORCH_COMPILE:  # the runner compiles any model
        return True
    return bool(mode and compilation_counter.num_models_seen)


def copies_scales(vllm_config: Any, layer_name: str) -> bool:
    """Whether a kernel that we have no transposed variant of quantises this layer's input."""
    compilation = vllm_config.compilation_config
    if not is_compiled(vllm_config) or ".shared_experts." in layer_name:  # not traced: we quantise
        return False
    if not compilation.is_custom_op_enabled("quant_fp8"):  # Inductor generates the quantiser
        return True
    all_reduce_fused = compilation.pass_config.fuse_allreduce_rms
    return bool(all_reduce_fused) and layer_name.endswith(_AFTER_ALL_REDUCE)
