"""Random checkpoints with the structure of the target models: block FP8, or `expert_formats`."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

from . import expert_formats

VOCABULARY = 512


@dataclass(frozen=True)
class Size:
    layers: int
    hidden: int
    heads: int
    q_rank: int
    width: int
    experts: int
    top_k: int


TINY = Size(layers=2, hidden=256, heads=2, q_rank=128, width=256, experts=32, top_k=4)
# DeepSeek-V3's own router, and the dense shapes of one of its TP8 shards: 2112x7168 and the rest.
SHARD = Size(layers=3, hidden=7168, heads=16, q_rank=1536, width=128, experts=256, top_k=8)

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
COMPRESSED_TENSORS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head", r"re:.*\.gate$"],
    "config_groups": {
        "fp8": {
            "targets": ["Linear"],
            "weights": _FLOAT8 | {"strategy": "block", "block_structure": [128, 128]},
            "input_activations": _FLOAT8
            | {"strategy": "group", "group_size": 128, "dynamic": True},
        }
    },
}
_QUARK = {"dtype": "fp8_e4m3", "symmetric": True}
QUARK = {
    "quant_method": "quark",
    "exclude": ["lm_head", "*.gate"],
    "export": {"kv_cache_group": [], "pack_method": "reorder"},
    "layer_quant_config": {},
    "layer_type_quant_config": {},
    "global_quant_config": {
        "weight": _QUARK | {"qscheme": "per_block", "block_size": [128, 128], "is_dynamic": False},
        "input_tensors": _QUARK | {"qscheme": "per_group", "group_size": 128, "is_dynamic": True},
    },
}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "ignore": ["lm_head"]}


def model_config(family, size=TINY, quantization=FP8):
    common = {
        "vocab_size": VOCABULARY,
        "hidden_size": size.hidden,
        "intermediate_size": size.width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.heads,
        "num_experts_per_tok": size.top_k,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000,
        "max_position_embeddings": 8192,
        "torch_dtype": "bfloat16",
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 1,
    } | (
        {} if quantization == expert_formats.UNQUANTIZED else {"quantization_config": quantization}
    )
    if quantization == expert_formats.AWQ:  # as AutoAWQ writes them, and as SGLang demands
        common |= {"torch_dtype": "float16"}
    if family == "gpt-oss":
        return common | {
            "architectures": ["GptOssForCausalLM"],
            "model_type": "gpt_oss",
            "num_key_value_heads": 2,
            "head_dim": 128,
            "num_local_experts": size.experts,
            "attention_bias": True,
            "sliding_window": 128,
            "layer_types": ["full_attention", *["sliding_attention"] * (size.layers - 1)],
            "swiglu_limit": 7.0,
        }
    if family == "qwen":
        return common | {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "num_key_value_heads": 2,
            "head_dim": 128,
            "moe_intermediate_size": size.width,
            "num_experts": size.experts,
            "norm_topk_prob": True,
        }
    if family == "granite":
        return common | {
            "architectures": ["GraniteMoeForCausalLM"],
            "model_type": "granitemoe",
            "num_key_value_heads": 2,
            "num_local_experts": size.experts,
        }
    common["scoring_func"] = "sigmoid"
    if family == "minimax":
        return common | {
            "architectures": ["MiniMaxM2ForCausalLM"],
            "model_type": "minimax_m2",
            "num_key_value_heads": 2,
            "head_dim": 128,
            "rotary_dim": 64,
            "num_local_experts": size.experts,
            "use_routing_bias": True,
            "use_qk_norm": True,
        }
    return common | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_key_value_heads": size.heads,
        "q_lora_rank": size.q_rank,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "moe_intermediate_size": size.width,
        "n_routed_experts": size.experts,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def write_checkpoint(folder, family, size=TINY, quantization=FP8, seed=0, mtp=False):
    """`family` is "deepseek", "minimax", "qwen", "granite" or "gpt-oss" (with GPT_OSS_MXFP4).

    With `mtp`, DeepSeek has a layer that drafts tokens.
    """
    weights = _Weights(seed, quantization)
    weights.floats("model.embed_tokens.weight", 1.0, VOCABULARY, size.hidden)
    weights.floats("lm_head.weight", 2 * size.hidden**-0.5, VOCABULARY, size.hidden)
    weights.norm("model.norm", size.hidden)
    for index in range(size.layers + mtp):
        layer = f"model.layers.{index}"
        weights.norm(f"{layer}.input_layernorm", size.hidden)
        weights.norm(f"{layer}.post_attention_layernorm", size.hidden)
        weights.linear(f"{layer}.self_attn.o_proj", size.hidden, size.heads * 128)
        if family == "minimax":
            _minimax_layer(weights, layer, size)
        elif family == "gpt-oss":
            _gpt_oss_layer(weights, layer, size)
        elif family == "granite":
            _granite_layer(weights, layer, size)
        elif family == "qwen":
            _qwen_layer(weights, layer, size)
        else:
            _deepseek_layer(weights, layer, size, dense=index == 0)
    if mtp:
        _draft_parts(weights, f"model.layers.{size.layers}", size)
    draft = {"num_nextn_predict_layers": 1} if mtp else {}
    write_config(folder, model_config(family, size, quantization) | draft)
    save_file(weights.tensors, folder / "model.safetensors")
    return folder


def _draft_parts(weights, layer, size):
    for name in "enorm", "hnorm", "shared_head.norm":
        weights.norm(f"{layer}.{name}", size.hidden)
    weights.floats(f"{layer}.eh_proj.weight", size.hidden**-0.5, size.hidden, 2 * size.hidden)
    for own, shared in ("embed_tokens", "model.embed_tokens"), ("shared_head.head", "lm_head"):
        weights.tensors[f"{layer}.{own}.weight"] = weights.tensors[f"{shared}.weight"].clone()


def _deepseek_layer(weights, layer, size, dense):
    attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
    weights.linear(f"{attention}.q_a_proj", size.q_rank, size.hidden)
    weights.linear(f"{attention}.kv_a_proj_with_mqa", 576, size.hidden)
    weights.linear(f"{attention}.q_b_proj", size.heads * 192, size.q_rank)
    weights.linear(f"{attention}.kv_b_proj", size.heads * 256, 512)
    weights.norm(f"{attention}.q_a_layernorm", size.q_rank)
    weights.norm(f"{attention}.kv_a_layernorm", 512)
    weights.mlp(mlp if dense else f"{mlp}.shared_experts", size)
    if not dense:
        weights.router(f"{mlp}.gate", f"{mlp}.gate", size)
        for expert in range(size.experts):
            weights.mlp(f"{mlp}.experts.{expert}", size, gain=0.1)


def _minimax_layer(weights, layer, size):
    attention, moe = f"{layer}.self_attn", f"{layer}.block_sparse_moe"
    for name, heads in (("q", size.heads), ("k", 2), ("v", 2)):
        weights.linear(f"{attention}.{name}_proj", heads * 128, size.hidden)
        if name != "v":
            weights.norm(f"{attention}.{name}_norm", heads * 128)
    weights.router(f"{moe}.gate", moe, size)
    for expert in range(size.experts):
        weights.mlp(f"{moe}.experts.{expert}", size, ("w1", "w3", "w2"), gain=0.25)


def _qwen_layer(weights, layer, size):
    attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
    for name, heads in (("q", size.heads), ("k", 2), ("v", 2)):
        weights.linear(f"{attention}.{name}_proj", heads * 128, size.hidden)
        if name != "v":
            weights.norm(f"{attention}.{name}_norm", 128)
    weights.floats(f"{mlp}.gate.weight", size.hidden**-0.5, size.experts, size.hidden)
    for expert in range(size.experts):
        weights.mlp(f"{mlp}.experts.{expert}", size, gain=0.25)


def _granite_layer(weights, layer, size):
    moe = f"{layer}.block_sparse_moe"
    for name, heads in (("q", size.heads), ("k", 2), ("v", 2)):
        weights.linear(f"{layer}.self_attn.{name}_proj", heads * 128, size.hidden)
    weights.floats(f"{moe}.router.layer.weight", size.hidden**-0.5, size.experts, size.hidden)
    for expert in range(size.experts):
        weights.mlp(f"{moe}.experts.{expert}", size, gain=0.25)


def _gpt_oss_layer(weights, layer, size):
    attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
    for name, heads in (("q", size.heads), ("k", 2), ("v", 2)):
        weights.linear(f"{attention}.{name}_proj", heads * 128, size.hidden)
        weights.floats(f"{attention}.{name}_proj.bias", 0.1, heads * 128)
    weights.floats(f"{attention}.o_proj.bias", 0.1, size.hidden)
    weights.floats(f"{attention}.sinks", 1.0, size.heads)
    weights.floats(f"{mlp}.router.weight", size.hidden**-0.5, size.experts, size.hidden)
    weights.floats(f"{mlp}.router.bias", 0.1, size.experts)
    # The first gain takes some values past the clamp.
    weights.stacked(f"{mlp}.experts.gate_up_proj", size.experts, 2 * size.width, size.hidden, 3.0)
    weights.stacked(f"{mlp}.experts.down_proj", size.experts, size.hidden, size.width, 0.05)


class _Weights:
    def __init__(self, seed, quantization):
        self.tensors = {}
        self._quantization = quantization
        is_fp8 = quantization.get("quant_method") == "fp8" and "weight_block_size" in quantization
        self._scale_name = "weight_scale_inv" if is_fp8 else "weight_scale"
        self._only_experts = not is_fp8 and (
            quantization == expert_formats.GPT_OSS_MXFP4
            or expert_formats.encode(quantization, torch.ones(8, 256)) is not None
        )
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._rng = torch.Generator(self._device).manual_seed(seed)

    def _normal(self, *shape):
        return torch.randn(*shape, generator=self._rng, device=self._device)

    def floats(self, name, deviation, *shape, dtype=torch.bfloat16):
        self.tensors[name] = (self._normal(*shape) * deviation).to("cpu", dtype)

    def norm(self, name, width):
        self.tensors[f"{name}.weight"] = torch.ones(width, dtype=torch.bfloat16)

    def linear(self, name, n, k, gain=1.0):
        """Each block has a scale of its own, so that reading the wrong one shows."""
        if ".experts." in name and (
            self._only_experts or self._quantization == expert_formats.FP4_EXPERTS
        ):
            encoded = expert_formats.encode(self._quantization, self._uneven(gain, n, k))
            self.tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in encoded.items()}
            return
        if self._only_experts:
            self.floats(f"{name}.weight", gain * k**-0.5, n, k)
            return
        values = (self._normal(n, k) * 64).clamp(-448, 448)
        scale = (self._normal(-(-n // 128), k // 128) / 3).exp() * gain / (64 * k**0.5)
        self.tensors[f"{name}.weight"] = values.to(torch.float8_e4m3fn).cpu()
        self.tensors[f"{name}.{self._scale_name}"] = scale.cpu()

    def _uneven(self, gain, *shape):
        """Values whose size varies from each 32 to the next, as their scales then do."""
        sizes = (self._normal(*shape[:-1], shape[-1] // 32) / 2).exp().repeat_interleave(32, -1)
        return (self._normal(*shape) * sizes * gain * (1.6 * shape[-1]) ** -0.5).cpu()

    def stacked(self, name, experts, n, k, gain):
        blocks, scales = expert_formats.mxfp4(self._uneven(gain, experts, n, k))
        self.tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        self.floats(f"{name}_bias", 0.2, experts, n)

    def mlp(self, name, size, parts=("gate_proj", "up_proj", "down_proj"), gain=1.0):
        """Routed experts get a small `gain`: random ones are unalike, where trained ones that
        nearly tie are alike, and a near-tie that rounding tips would drown all else."""
        self.linear(f"{name}.{parts[0]}", size.width, size.hidden)
        self.linear(f"{name}.{parts[1]}", size.width, size.hidden)
        self.linear(f"{name}.{parts[2]}", size.hidden, size.width, gain)

    def router(self, gate, bias_owner, size):
        self.floats(f"{gate}.weight", size.hidden**-0.5, size.experts, size.hidden)
        self.floats(f"{bias_owner}.e_score_correction_bias", 0.1, size.experts, dtype=torch.float32)
