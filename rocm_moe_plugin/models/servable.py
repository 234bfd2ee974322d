"""A built-in model as a whole `config.json`, from which an engine builds it on dummy weights.

A multimodal one is served as its language model. Fields that decide no shape of ours are typical
values, and not always the checkpoint's.
"""

from __future__ import annotations

from typing import Any

from .builtin import BUILTIN_MODELS

_COMMON = {
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "moe_layer_freq": 1,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
_SPARSE_ATTENTION = {"index_topk": 2048}
_BY_ARCHITECTURE: dict[str, dict[str, Any]] = {
    "DeepseekV3ForCausalLM": {"model_type": "deepseek_v3", "vocab_size": 129280},
    "DeepseekV32ForCausalLM": {"model_type": "deepseek_v32", "vocab_size": 129280}
    | _SPARSE_ATTENTION,
    "DeepseekV4ForCausalLM": {
        "model_type": "deepseek_v4", "vocab_size": 129280, "num_key_value_heads": 1,
        "qk_rope_head_dim": 64, "index_topk": 512, "sliding_window": 128, "num_hash_layers": 3,
        "swiglu_limit": 10.0, "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20,
        "compress_rope_theta": 160000, "rope_theta": 10000,
        "rope_scaling": {
            "type": "yarn", "factor": 16, "original_max_position_embeddings": 2048,
            "beta_fast": 32, "beta_slow": 1,
        },
    },
    "Glm4MoeForCausalLM": {
        "model_type": "glm4_moe", "vocab_size": 151552, "n_group": 1, "topk_group": 1,
        "attention_bias": True, "use_qk_norm": True,
    },
    "GlmMoeDsaForCausalLM": {"model_type": "glm_moe_dsa", "vocab_size": 154880} | _SPARSE_ATTENTION,
    "GptOssForCausalLM": {"model_type": "gpt_oss", "vocab_size": 201088},
    "KimiLinearForCausalLM": {
        "model_type": "kimi_linear", "vocab_size": 163840, "num_experts_per_token": 16,
        "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128, "mla_use_nope": True,
        "linear_attn_config": {
            "kda_layers": [layer for layer in range(1, 93) if layer % 4],
            "full_attn_layers": [*range(4, 93, 4), 93],
            "num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4,
        },
    },
    "MiniMaxM2ForCausalLM": {
        "model_type": "minimax_m2", "vocab_size": 200064, "rotary_dim": 64,
        "scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True,
    },
    "Qwen3MoeForCausalLM": {"model_type": "qwen3_moe", "vocab_size": 151936},
}  # fmt: skip
_PACKINGS = {  # compressed-tensors' names, by the weights' type and bits
    ("float", 8): "float-quantized",
    ("float", 4): "mxfp4-pack-quantized",
    ("int", 4): "pack-quantized",
}


def servable_config(name: str, engine: str) -> dict[str, Any]:
    """Return the fields of a built-in model's `config.json`, for "vllm" or "sglang"."""
    fields = BUILTIN_MODELS[name].get("text_config", BUILTIN_MODELS[name])
    own = {"num_key_value_heads": fields["num_attention_heads"]} | fields
    if (name, engine) == ("kimi-k3", "sglang"):  # its KimiLinear is the earlier model alone
        own["architectures"] = ["KimiK3LinearForCausalLM"]
    quantization = {"quantization_config": _quantization(fields["quantization_config"])}
    return _COMMON | own | _BY_ARCHITECTURE[fields["architectures"][0]] | quantization


def _quantization(declared: dict[str, Any]) -> dict[str, Any]:
    if declared["quant_method"] == "fp8":
        return declared | {"activation_scheme": "dynamic"}
    if declared["quant_method"] != "compressed-tensors":
        return declared
    group = declared["config_groups"]["group_0"]
    weights = {"strategy": "group", "symmetric": True} | group["weights"]
    inputs = group["input_activations"] and weights | {"strategy": "token", "dynamic": True}
    packing = _PACKINGS[weights["type"], weights["num_bits"]]
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return declared | {
        "format": packing,
        "config_groups": {"group_0": group | {"format": packing}},
        "ignore": [*declared["ignore"], "lm_head", r"re:.*\.gate$", "re:.*routed_expert_.*proj"],
    }
