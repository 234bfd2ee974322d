"""A small, complete `config.json` for each architecture in models/families.py.

The sizes all differ, so that one read in place of another shows, and they divide at TP2.
"""

import re
from unittest import mock

from rocm_moe_plugin.cli.bench.dummy_weights import randomize
from rocm_moe_plugin.models.config import Config
from rocm_moe_plugin.models.shard import shard_of

from .checkpoints import FP8

LAYERS = 4
_COMMON = {
    "vocab_size": 512,
    "max_position_embeddings": 4096,
    "dtype": "bfloat16",
    "num_hidden_layers": LAYERS,
    "hidden_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "intermediate_size": 1280,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
_GQA = {"num_key_value_heads": 4, "head_dim": 128, "attention_bias": True}
_MLA = {
    "q_lora_rank": 384,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_INDEXER = {"index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128}
_DELTA_NET = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "full_attention_interval": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 0.25},
}
_TOP_K = {"num_experts_per_tok": 3}
_MIXTRAL = _GQA | _TOP_K | {"num_local_experts": 32}
_QWEN = _GQA | _TOP_K | {"num_experts": 32, "moe_intermediate_size": 256, "norm_topk_prob": True}
_QWEN_SHARED = _QWEN | {"shared_expert_intermediate_size": 768}
_GLM = _TOP_K | {
    "n_routed_experts": 32,
    "moe_intermediate_size": 256,
    "n_shared_experts": 3,
    "first_k_dense_replace": 2,
    "moe_layer_freq": 1,
    "use_qk_norm": False,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.25,
}
_DEEPSEEK = _GLM | _MLA | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_KIMI_LINEAR = _MLA | {
    "num_experts": 32,
    "num_experts_per_token": 3,
    "moe_intermediate_size": 512,
    "num_shared_experts": 3,
    "first_k_dense_replace": 2,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_scaling_factor": 2.25,
    "mla_use_nope": True,
    "linear_attn_config": {
        "kda_layers": [],
        "full_attn_layers": [1, 2, 3, 4],
        "num_heads": 16,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    },
}
_MINIMAX_M3 = _MIXTRAL | {
    "intermediate_size": 256,
    "dense_intermediate_size": 1280,
    "shared_intermediate_size": 256,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "routed_scaling_factor": 2.25,
    "swiglu_limit": 6.0,
    "swiglu_alpha": 1.5,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "n_shared_experts": 1,
    "moe_layer_freq": [0, 1, 1, 1],
    "rope_theta": 10000,
    "rotary_dim": 64,
}
_V4 = _INDEXER | _TOP_K | {
    "n_routed_experts": 32, "moe_intermediate_size": 256, "n_shared_experts": 1,
    "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 384,
    "o_lora_rank": 256, "o_groups": 4, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 1,
    "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "norm_topk_prob": True,
    "routed_scaling_factor": 2.25, "swiglu_limit": 6.0, "expert_dtype": "fp8", "index_topk": 512,
    "sliding_window": 128, "intermediate_size": ..., "hc_mult": 4, "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20, "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn", "factor": 2, "original_max_position_embeddings": 2048, "beta_fast": 32,
        "beta_slow": 1,
    },
}  # fmt: skip

_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_heads": 2,
    "out_hidden_size": 512,
    "deepstack_visual_indexes": [],
}
_KIMI_VISION = {
    f"{prefix}{name}": size
    for prefix in ("", "vt_")
    for name, size in (
        ("hidden_size", 256),
        ("intermediate_size", 256),
        ("num_attention_heads", 2),
        ("num_hidden_layers", 1),
    )
}

_MINIMAX_VISION = _KIMI_VISION | {
    "num_channels": 3, "image_size": 28, "patch_size": 14, "hidden_act": "gelu",
    "layer_norm_eps": 1e-5, "position_embedding_type": "rope", "rope_mode": "3d",
    "rope_theta": 10000.0, "vision_segment_max_frames": 4,
    "img_token_compression_config": {"spatial_merge_size": 2, "temporal_patch_size": 2},
}  # fmt: skip


def _text(model_type, fields):
    return _COMMON | fields | {"model_type": model_type}


def _wrapped(model_type, text_type, fields):
    vision = {"kimi": _KIMI_VISION, "mini": _MINIMAX_VISION}.get(model_type[:4], _QWEN_VISION)
    text = _text(text_type, fields)
    return {"model_type": model_type, "text_config": text, "vision_config": vision}


_GEMMA4 = {"num_key_value_heads": 4, "head_dim": 128}
_GEMMA4 |= {"enable_moe_block": True, "num_experts": 32, "top_k_experts": 3}
_GEMMA4 |= {"moe_intermediate_size": 256, "hidden_activation": "gelu_pytorch_tanh"}
_NEMOTRON_H = _GLM | {
    "hybrid_override_pattern": "E*-E",
    "head_dim": 128,
}
_NEMOTRON_H |= {"moe_shared_expert_intermediate_size": 768, "moe_latent_size": 384}
_CONFIGS = {
    "DeepseekV2ForCausalLM": _text(
        "deepseek_v2",
        _DEEPSEEK
        | {"q_lora_rank": None, "scoring_func": "softmax", "topk_method": "group_limited_greedy"},
    ),
    "DeepseekV3ForCausalLM": _text("deepseek_v3", _DEEPSEEK),
    "DeepseekV32ForCausalLM": _text("deepseek_v32", _DEEPSEEK | _INDEXER),
    "DeepseekV4ForCausalLM": _text("deepseek_v4", _V4),
    "Gemma4ForCausalLM": _text("gemma4_text", _GEMMA4),
    "Gemma4ForConditionalGeneration": _wrapped("gemma4", "gemma4_text", _GEMMA4),
    "Glm4MoeForCausalLM": _text("glm4_moe", _GLM | _GQA),
    "Glm4MoeLiteForCausalLM": _text("glm4_moe_lite", _GLM | _MLA),
    "Glm4vMoeForConditionalGeneration": _wrapped("glm4v_moe", "glm4v_moe_text", _GLM | _GQA),
    "GlmMoeDsaForCausalLM": _text("glm_moe_dsa", _DEEPSEEK | _INDEXER | {"index_topk_freq": 2}),
    "GptOssForCausalLM": _text("gpt_oss", _MIXTRAL),
    "GraniteMoeForCausalLM": _text("granitemoe", _MIXTRAL),
    "KimiK25ForConditionalGeneration": _wrapped("kimi_k25", "kimi_k2", _DEEPSEEK),
    "KimiK3ForConditionalGeneration": _wrapped(
        "kimi_k3", "kimi_linear", _KIMI_LINEAR | {"routed_expert_hidden_size": 384}
    ),
    "KimiK31ForConditionalGeneration": _wrapped("kimi_k31", "kimi_linear", _KIMI_LINEAR),
    "KimiLinearForCausalLM": _text("kimi_linear", _KIMI_LINEAR),
    "KimiVLForConditionalGeneration": _wrapped("kimi_vl", "deepseek_v3", _DEEPSEEK),
    "LlamaForCausalLM": _text("llama", _GQA | {"mlp_bias": True}),
    "MiniMaxM2ForCausalLM": _text(
        "minimax_m2",
        _MIXTRAL | {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    ),
    "MiniMaxM3SparseForCausalLM": _text("minimax_m3_vl_text", _MINIMAX_M3),
    "MiniMaxM3SparseForConditionalGeneration": _wrapped(
        "minimax_m3_vl", "minimax_m3_vl_text", _MINIMAX_M3
    ),
    "MistralForCausalLM": _text("mistral", _GQA),
    "MixtralForCausalLM": _text("mixtral", _MIXTRAL),
    "NemotronHForCausalLM": _text("nemotron_h", _NEMOTRON_H),
    "OlmoeForCausalLM": _text("olmoe", _TOP_K | {"num_experts": 32, "norm_topk_prob": True}),
    "Qwen2ForCausalLM": _text("qwen2", _GQA),
    "Qwen2MoeForCausalLM": _text("qwen2_moe", _QWEN_SHARED),
    "Qwen3ForCausalLM": _text("qwen3", _GQA),
    "Qwen3MoeForCausalLM": _text("qwen3_moe", _QWEN | {"mlp_only_layers": [2]}),
    "Qwen3NextForCausalLM": _text("qwen3_next", _QWEN_SHARED | _DELTA_NET),
    "Qwen3VLMoeForConditionalGeneration": _wrapped("qwen3_vl_moe", "qwen3_vl_moe_text", _QWEN),
    "Qwen3_5ForConditionalGeneration": _wrapped("qwen3_5", "qwen3_5_text", _GQA | _DELTA_NET),
    "Qwen3_5MoeForCausalLM": _text("qwen3_5_moe_text", _QWEN_SHARED | _DELTA_NET),
    "Qwen3_5MoeForConditionalGeneration": _wrapped(
        "qwen3_5_moe", "qwen3_5_moe_text", _QWEN_SHARED | _DELTA_NET
    ),
}
ARCHITECTURES = tuple(_CONFIGS)
# As in real checkpoints: Gated DeltaNet's decay gates are too narrow for a scale block.
_DECAY_GATES = [
    f"{root}.layers.{layer}.linear_attn.in_proj_{gate}"
    for root in ("model", "model.language_model")
    for layer in range(LAYERS)
    for gate in ("a", "b", "ba")
]
_GATES = [
    f"{root}.layers.{layer}.{gate}"
    for root in ("model", "model.language_model")
    for layer in range(LAYERS)
    for gate in ("mlp.gate", "router.proj")
]
BLOCK_FP8 = FP8 | {"modules_to_not_convert": _DECAY_GATES}


def family_config(architecture, quantization=BLOCK_FP8, **changes):
    """Return the config, with `changes` to its language model's fields. `...` deletes a field."""
    config = _CONFIGS[architecture] | {"architectures": [architecture]}
    text = config.get("text_config", config) | changes
    text = {name: value for name, value in text.items() if value is not ...}
    config = config | {"text_config": text} if "text_config" in config else text
    return config | ({"quantization_config": quantization} if quantization else {})


def listed_layers(config, engine, tp=1, ep=1):
    """Return our shard, and the shape of each block-FP8 linear in it by `local_name`."""
    shard = shard_of(Config("test", config, engine=engine), tp, ep)
    return shard, {local_name(n): shape for shape, names in shard.linears.items() for n in names}


def local_name(name):
    """Return a module's name from its layer's number on, or None outside the language model."""
    match = re.fullmatch(r"(?:(?:language_)?model\.)*layers\.(.+)", name)
    return match and match[1].replace("fused_qkv_a_proj_with_mqa", "fused_qkv_a_proj")


def as_one_of_three_copies(vllm_config, rank, monkeypatch):
    """Make a vLLM at TP2 one of six expert-parallel ranks, which must not communicate."""
    from vllm.distributed import get_dp_group, get_ep_group

    vllm_config.parallel_config.data_parallel_size = 3
    for group, size, index in (get_dp_group(), 3, rank // 2), (get_ep_group(), 6, rank):
        monkeypatch.setattr(group, "world_size", size)
        monkeypatch.setattr(group, "rank_in_group", index)
        monkeypatch.setattr(group, "device_communicator", mock.Mock())


def small_blocks(architecture, quantization=BLOCK_FP8, **changes):
    """Return a config with few and narrow experts, and a shared one of their size."""
    text = (config := _CONFIGS[architecture]).get("text_config", config)
    sizes = dict.fromkeys(("n_routed_experts", "num_local_experts", "num_experts"), 8)
    sizes |= {"hidden_size": 256, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
    widths = "", "moe_", "shared_", "shared_expert_"
    sizes |= {f"{kind}intermediate_size": 128 for kind in widths}
    own = {name: size for name, size in sizes.items() if text.get(name, ...) is not ...}
    plain = (
        {"modules_to_not_convert": [*_DECAY_GATES, *_GATES]} if quantization is BLOCK_FP8 else {}
    )
    return family_config(architecture, quantization and quantization | plain, **own | changes)


def small_k3(quantization):
    """Return Kimi-K3 with 512 columns in its hidden state, and 256 in its experts' input."""
    own = {"hidden_size": 512, "routed_expert_hidden_size": 256, "moe_intermediate_size": 256}
    own |= {"latent_moe_use_norm": False, "hidden_act": "situ"}
    own |= {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    return small_blocks("KimiK3ForConditionalGeneration", quantization, **own)


def randomize_blocks(model):
    """Fill a model so that each part of a block, if it were lost, would change the result."""
    randomize(model)
    for name, parameter in model.named_parameters():
        if re.search(r"(gate|router|router\.proj)\.(weight|bias)$", name):
            parameter.data.normal_(0, 1 if name.endswith("bias") else 0.1)
        elif name.endswith(("per_expert_scale", "post_attention_layernorm.weight")):
            parameter.data.uniform_(0.5, 2)
