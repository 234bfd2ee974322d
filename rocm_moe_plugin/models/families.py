"""One record for each model family: the facts about it that `config.json` does not state.

They are read from the engines' model code. To add a family, add its record to FAMILIES.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

# When an engine runs the shared expert as one more routed expert, given that its switch is on.
Fusion = Literal["never", "always", "without EP", "with 256 experts", "with aiter", "on gfx950"]


@dataclass(frozen=True, kw_only=True)
class Family:
    architectures: tuple[str, ...] = ()  # a pattern with * covers draft and derived models
    model_types: tuple[str, ...] = ()  # for a config.json that names no architecture

    # Linears that the model reaches only through their kernel, so their weights may be shuffled.
    shuffleable: frozenset[str] = frozenset()
    # In vLLM the model shuffles weights, reads them, or calls kernels with scales of its own.
    vllm_manages_layout: bool = False
    vllm_compiles: bool = True  # on ROCm, the model supports torch.compile
    grouped_router: bool = False  # the engines use their grouped router, even for one group
    vllm_fusion: Fusion = "never"  # under VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=1
    sglang_fusion: Fusion = "never"  # unless --disable-shared-experts-fusion
    # SGLang's block that applies the routed scale, which its Triton experts then apply again.
    sglang_scaling_block: str | None = None

    # The gate's type, if the engines' MoE block for this family is one that can be fused.
    fused_gate: Literal["model's", "float32"] | None = None

    # Names within a layer: vLLM's for the modules, and the checkpoint's for one expert's weight.
    dense_mlp: str = "mlp"
    moe: str = "mlp"
    shared_expert: str = "shared_experts"
    checkpoint_expert: str = "mlp.experts.0.gate_proj"

    fixed: Mapping[str, object] = field(default_factory=dict)  # whatever config.json says
    defaults: Mapping[str, object] = field(default_factory=dict)  # where it says nothing
    unusual_norm: str | None = None  # the class of its layers' norms, if not a plain RMSNorm
    biased_experts: bool = False
    interleaved_experts: bool = False  # the rows of w13 alternate gate and up
    known_attention: bool = True  # `layers.py` has the shapes of its attention linears


_MLP = frozenset(
    f"{block}.{linear}"
    for block in ("mlp", "mlp.shared_experts")
    for linear in ("gate_up_proj", "down_proj")
)
_GQA = frozenset({"self_attn.qkv_proj", "self_attn.o_proj"})
_MLA = frozenset(
    f"self_attn.{linear}" for linear in ("fused_qkv_a_proj", "q_b_proj", "o_proj", "indexer.wq_b")
)
_BIASED_SIGMOID = {"scoring_func": "sigmoid", "use_routing_bias": True}
_W1 = "block_sparse_moe.experts.0.w1"

FAMILIES = (
    Family(
        architectures=("DeepseekV2ForCausalLM",),
        model_types=("deepseek_v2",),
        fused_gate="model's",
        grouped_router=True,
        vllm_fusion="always",
        sglang_scaling_block="DeepseekV2MoE",
        defaults={"norm_topk_prob": False},
    ),
    Family(
        architectures=("DeepseekV3ForCausalLM",),
        model_types=("deepseek_v3", "kimi_k2"),
        fused_gate="model's",
        shuffleable=_MLA | _MLP,
        grouped_router=True,
        vllm_fusion="always",
        sglang_fusion="with 256 experts",
        sglang_scaling_block="DeepseekV2MoE",
    ),
    Family(
        architectures=("DeepseekV32ForCausalLM",),
        model_types=("deepseek_v32",),
        fused_gate="model's",
        vllm_compiles=False,
        shuffleable=_MLA | _MLP,
        grouped_router=True,
        vllm_fusion="always",
        sglang_scaling_block="DeepseekV2MoE",
    ),
    Family(
        architectures=("DeepseekV4ForCausalLM", "DeepseekV4*", "DeepSeekV4*"),
        model_types=("deepseek_v4",),
        vllm_manages_layout=True,
        vllm_fusion="without EP",
        sglang_scaling_block="DeepseekV2MoE",
        dense_mlp="ffn",
        moe="ffn",
        checkpoint_expert="ffn.experts.0.w1",
        fixed={"n_group": 1, "topk_group": 1},
        defaults={
            "scoring_func": "sqrtsoftplus",
            "topk_method": "noaux_tc",
            "routed_scaling_factor": 1.5,
            "swiglu_limit": 10.0,
            "num_hash_layers": 3,
        },
    ),
    Family(
        architectures=("Glm4MoeForCausalLM",),
        model_types=("glm4_moe",),
        fused_gate="float32",
        shuffleable=_GQA | _MLP,
        grouped_router=True,
        vllm_fusion="always",
        sglang_fusion="always",
        sglang_scaling_block="Glm4MoeSparseMoeBlock",
        fixed=_BIASED_SIGMOID,
    ),
    Family(
        architectures=("Glm4MoeLiteForCausalLM",),
        model_types=("glm4_moe_lite",),
        grouped_router=True,
        vllm_fusion="always",
        sglang_scaling_block="Glm4MoeLiteSparseMoeBlock",
        fixed=_BIASED_SIGMOID,
    ),
    Family(
        architectures=("GlmMoeDsaForCausalLM",),
        model_types=("glm_moe_dsa",),
        fused_gate="model's",
        vllm_compiles=False,
        shuffleable=_MLA | _MLP,
        grouped_router=True,
        vllm_fusion="always",
        sglang_fusion="with 256 experts",
        sglang_scaling_block="DeepseekV2MoE",
    ),
    Family(
        architectures=("GptOssForCausalLM",),
        model_types=("gpt_oss",),
        checkpoint_expert="mlp.experts.0.gate_up_proj",
        fixed={"hidden_act": "swigluoai", "swiglu_limit": 7.0, "norm_topk_prob": True},
        biased_experts=True,
        interleaved_experts=True,
    ),
    Family(
        architectures=("GraniteMoeForCausalLM",),
        model_types=("granitemoe",),
        fused_gate="model's",
        moe="block_sparse_moe",
        checkpoint_expert=_W1,
        fixed={"norm_topk_prob": True},
    ),
    Family(
        architectures=("KimiLinearForCausalLM", "KimiLinear*", "KimiK3*"),
        model_types=("kimi_linear",),
        vllm_manages_layout=True,
        grouped_router=True,
        moe="block_sparse_moe",
        checkpoint_expert=_W1,
        fixed={"use_routing_bias": True},
        defaults={"moe_router_activation_func": "sigmoid"},
        known_attention=False,
    ),
    Family(
        architectures=("MiniMaxM2ForCausalLM",),
        model_types=("minimax_m2",),
        fused_gate="float32",
        shuffleable=_GQA,
        checkpoint_expert=_W1,
        fixed={"norm_topk_prob": True},
        defaults=_BIASED_SIGMOID,
    ),
    Family(
        architectures=("MiniMaxM3SparseForCausalLM", "MiniMaxM3ForCausalLM", "MiniMaxM3*"),
        model_types=("minimax_m3",),
        vllm_manages_layout=True,
        vllm_fusion="without EP",
        sglang_fusion="on gfx950",
        moe="block_sparse_moe",
        checkpoint_expert=_W1,
        fixed={"hidden_act": "swigluoai", "scoring_func": "sigmoid", "norm_topk_prob": True},
        defaults=_BIASED_SIGMOID,
        known_attention=False,
    ),
    Family(
        architectures=("MixtralForCausalLM",),
        model_types=("mixtral",),
        moe="block_sparse_moe",
        checkpoint_expert=_W1,
        fixed={"norm_topk_prob": True},
    ),
    Family(
        architectures=("Qwen3MoeForCausalLM",),
        model_types=("qwen3_moe",),
        shared_expert="shared_expert",
        defaults={"norm_topk_prob": False},
    ),
    Family(
        architectures=(
            "Qwen3_5MoeForCausalLM",
            "Qwen3_5MoeForConditionalGeneration",
            "Qwen3NextForCausalLM",
        ),
        model_types=("qwen3_5_moe_text", "qwen3_5_moe", "qwen3_next"),
        vllm_fusion="always",
        sglang_fusion="with aiter",
        unusual_norm="GemmaRMSNorm",
        shared_expert="shared_expert",
        defaults={"attn_output_gate": True, "full_attention_interval": 4},
    ),
)
UNKNOWN = Family()


def family_of(architecture: str) -> Family:
    """Return the record of an architecture such as "DeepseekV3ForCausalLM", or UNKNOWN."""
    for family in FAMILIES:
        if any(fnmatchcase(architecture, pattern) for pattern in family.architectures):
            return family
    return UNKNOWN


def served_family(architecture: str, text_config: Any) -> Family:
    """Return the record of a model that an engine has loaded, or that of its language model."""
    if (family := family_of(architecture)) is not UNKNOWN:
        return family
    return next((each for each in FAMILIES if text_config.model_type in each.model_types), UNKNOWN)
