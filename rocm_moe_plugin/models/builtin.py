"""The target models by name: the fields of each `config.json` that decide its shapes."""

from __future__ import annotations

from typing import Any

_BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def _compressed(ignore: list[str], inputs: object = None, **weights: object) -> dict[str, Any]:
    groups = {"group_0": {"weights": weights, "input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore}


def _model(
    architecture: str, layers: int, hidden: int, heads: int, **fields: Any
) -> dict[str, Any]:
    return {
        "architectures": [architecture],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "quantization_config": _BLOCK_FP8,
        **fields,
    }


_DEEPSEEK_MOE: dict[str, Any] = {
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "routed_scaling_factor": 2.5,
}
_V3 = _DEEPSEEK_MOE | _model(
    "DeepseekV3ForCausalLM", 61, 7168, 128,
    q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    first_k_dense_replace=3, intermediate_size=18432, n_group=8, topk_group=4,
)  # fmt: skip
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128}
_UNGROUPED = {"n_group": 1, "topk_group": 1}
_KIMI = _V3 | _UNGROUPED | {
    "num_attention_heads": 64, "n_routed_experts": 384, "routed_scaling_factor": 2.827,
    "first_k_dense_replace": 1,
}  # fmt: skip
_V4 = _DEEPSEEK_MOE | _INDEXER | {
    "head_dim": 512, "o_lora_rank": 1024, "num_experts_per_tok": 6, "scoring_func": "sqrtsoftplus",
    "expert_dtype": "fp4",
}  # fmt: skip
_ALL_BUT_EXPERTS = ["re:.*(self_attn|shared_experts|mlp.(gate|up|down)_proj)"]


def _qwen3(layers: int, hidden: int, heads: int, width: int) -> dict[str, Any]:
    gates = [f"model.layers.{layer}.mlp.gate" for layer in range(layers)]
    return _model(
        "Qwen3MoeForCausalLM", layers, hidden, heads, moe_intermediate_size=width, num_experts=128,
        num_key_value_heads=4, head_dim=128,
        quantization_config=_BLOCK_FP8 | {"modules_to_not_convert": gates},
    )  # fmt: skip


BUILTIN_MODELS: dict[str, dict[str, Any]] = {
    "deepseek-v3": _V3,
    "deepseek-v3.2": _V3 | _INDEXER | {"architectures": ["DeepseekV32ForCausalLM"]},
    "deepseek-v4-flash": _model(
        "DeepseekV4ForCausalLM", 43, 4096, 64, q_lora_rank=1024, o_groups=8,
        compress_ratios=[0, 0, *[4, 128] * 21],
    ) | _V4 | {"routed_scaling_factor": 1.5},
    "deepseek-v4-pro": _model(
        "DeepseekV4ForCausalLM", 61, 7168, 128, q_lora_rank=1536, o_groups=16,
        compress_ratios=[128, 128, *[4, 128] * 30],
    ) | _V4 | {"n_routed_experts": 384, "moe_intermediate_size": 3072},
    # Pieced together from aiter's tables and GLM-4.5, not from the model's own config.json.
    "glm-4.7": _DEEPSEEK_MOE | _model(
        "Glm4MoeForCausalLM", 92, 5120, 96, num_key_value_heads=8, head_dim=128,
        n_routed_experts=160, moe_intermediate_size=1536, first_k_dense_replace=3,
        intermediate_size=12288, quantization_config=_compressed(
            [], {"dynamic": True}, type="float", num_bits=8, strategy="channel"
        ),
    ),
    "glm-5": _V3 | _INDEXER | _UNGROUPED | _model(
        "GlmMoeDsaForCausalLM", 78, 6144, 64, q_lora_rank=2048, qk_nope_head_dim=192,
        v_head_dim=256, index_n_heads=32, intermediate_size=12288,
    ),
    "gpt-oss-120b": _model(
        "GptOssForCausalLM", 36, 2880, 64, num_key_value_heads=8, head_dim=64,
        num_local_experts=128, num_experts_per_tok=4, intermediate_size=2880,
        quantization_config={"quant_method": "mxfp4"},
    ),
    "kimi-k2": _KIMI,
    "kimi-k2.5": {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "text_config": _KIMI | {"quantization_config": _compressed(
            _ALL_BUT_EXPERTS, type="int", num_bits=4, group_size=32
        )},
    },
    "kimi-k3": {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "text_config": _model(
            "KimiLinearForCausalLM", 93, 7168, 96, num_experts=896, num_experts_per_tok=16,
            routed_expert_hidden_size=3584, moe_intermediate_size=3072, num_shared_experts=2,
            first_k_dense_replace=1, intermediate_size=33792, hidden_act="situ",
            activation_situ_beta=4.0, activation_situ_linear_beta=25.0,
            quantization_config=_compressed(
                _ALL_BUT_EXPERTS, type="float", num_bits=4, group_size=32
            ),
        ),
    },
    "minimax-m2.5": _model(
        "MiniMaxM2ForCausalLM", 62, 3072, 48, num_key_value_heads=8, head_dim=128,
        num_local_experts=256, intermediate_size=1536,
    ),
    "qwen3-235b-a22b": _qwen3(94, 4096, 64, 1536),
    "qwen3-30b-a3b": _qwen3(48, 2048, 32, 768),
}  # fmt: skip

# What `check` runs when it is given no model: one layer, with DeepSeek's kind of router.
SMALL_MODEL = _DEEPSEEK_MOE | _model(
    "Glm4MoeForCausalLM", 1, 256, 2, head_dim=128, n_routed_experts=32, moe_intermediate_size=128,
    n_shared_experts=0, n_group=8, topk_group=4,
)  # fmt: skip
