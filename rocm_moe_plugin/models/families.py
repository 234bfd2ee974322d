"""One record for each model family: the facts about it that `config.json` does not state.

They are read from the engines' model code. To add a family, add its record to FAMILIES and a
config to testing/families.py, whose layers are compared with those that each engine builds.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

# When an engine runs the shared expert as one more routed expert, given that its switch is on.
Fusion = Literal["never", "always", "without EP", "with 256 experts", "with aiter", "on gfx950"]


# Grouped-query attention, DeepSeek's latent attention, DeepSeek-V4's, or grouped-query attention
# in some layers and Gated DeltaNet in the rest.
Attention = Literal["GQA", "MLA", "V4", "hybrid"]


@dataclass(frozen=True)
class MoeModule:
    """A family's MoE block, if it can be fused. Paths that start with "." are from its parent."""

    classes: tuple[str, ...]  # in either engine, of the module that holds `experts`
    gate: str = "gate"
    gate_dtype: str | None = None  # None: the model's
    has_gate_bias: bool = False
    has_gate_input: bool = False  # the gate reads another tensor than the experts do
    takes_logits: bool = False  # the engine keeps the gate, and may merge it with other GEMMs
    shared_gate: str | None = None  # the linear whose sigmoid weighs the shared expert
    expert_scale: str | None = None  # a factor for each expert, after a renormalised softmax
    # If its input is `post_attention_layernorm` of a sum: what that RMSNorm adds to its weight.
    norm_offset: float | None = None
    # In vLLM, `forward` casts the gate's input or multiplies its weight itself, and so is replaced.
    replaces_forward: bool = False
    takes_padding: bool = False  # in vLLM, that replacement may pad the input for the experts
    runner: str | None = None  # in vLLM, a subclass of `MoERunner` that differs only round its op
    method: str | None = None  # in SGLang, the one that runs gate, router and experts, if any does


@dataclass(frozen=True, kw_only=True)
class Family:
    """A family as vLLM builds it. `in_sglang` has the fields that differ in SGLang."""

    architectures: tuple[str, ...] = ()
    wrappers: tuple[str, ...] = ()  # multimodal architectures whose `text_config` is one of those
    # Patterns for draft and derived models: served alike, though their layers are not known.
    relatives: tuple[str, ...] = ()
    model_types: tuple[str, ...] = ()  # of the language model

    # Linears that the model reaches only through their kernel, so their weights may be shuffled.
    shuffleable: frozenset[str] = frozenset()
    # In vLLM the model shuffles weights, reads them, or calls kernels with scales of its own.
    vllm_manages_layout: bool = False
    vllm_compiles: bool = True  # on ROCm, the model supports torch.compile
    vllm_sequence_parallel: bool = False  # under TP with DP and EP, its shared expert is not cut
    grouped_router: bool = False  # the engines use their grouped router, even for one group
    vllm_fusion: Fusion = "never"  # under VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=1
    sglang_fusion: Fusion = "never"  # unless --disable-shared-experts-fusion
    # SGLang's block that applies the routed scale, which its Triton experts then apply again.
    sglang_scaling_block: str | None = None

    block: MoeModule | None = None

    attention: Attention | None = "GQA"  # None: `layers.py` lacks the shapes of its linears
    biased: tuple[str, ...] = ()  # the linears to which SGLang applies `attention_bias`
    quantizes_attention: bool = True
    # Narrow linears that checkpoints leave in 16 bits, but which are quantised unless ignored.
    gates: tuple[Literal["gate", "in_proj_ba", "router.proj"], ...] = ()
    unusual_norm: str | None = None  # vLLM's class for its layers' norms, if not a plain RMSNorm
    gated_mlp: bool = True  # of its dense and shared MLPs
    mlp_beside_experts: bool = False  # an MoE layer also has a dense MLP
    own_router: bool = False  # the model routes with a function of its own
    # Each layer has only one of attention, an MLP, experts and Mamba, whose linears are not listed.
    one_mixer_a_layer: bool = False
    expert_width: tuple[str, ...] = ("moe_intermediate_size",)  # the field that gives it
    biased_experts: bool = False
    interleaved_experts: bool = False  # the rows of w13 alternate gate and up
    least_expert_width: int = 0  # where TP leaves a rank less, the experts are padded to it

    # The engine's names within a layer, by which it looks a module up in `quantization_config`.
    self_attention: str = "self_attn"
    dense_mlp: str = "mlp"
    moe: str = "mlp"
    shared_expert: str = "shared_experts"
    expert_parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    # The checkpoint's linears in a fused one, where they are not the usual ones.
    fused_parts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # For a piece of such a name, the checkpoint's spelling, where the engine translates that.
    spellings: Mapping[str, str] = field(default_factory=dict)

    fixed: Mapping[str, object] = field(default_factory=dict)  # overrides; None hides a field
    defaults: Mapping[str, object] = field(default_factory=dict)  # where it says nothing, or null
    # What transformers' class for `model_type` supplies, where config.json lacks the key.
    implied: Mapping[str, object] = field(default_factory=dict)
    in_sglang: Mapping[str, Any] = field(default_factory=dict)

    @property
    def experts(self) -> str:
        """The name of a layer's routed experts."""
        return f"{self.moe}.experts".removeprefix(".")

    def built_by(self, engine: str) -> Family:
        """Return the family as "vllm" or "sglang" builds it."""
        return replace(self, **self.in_sglang) if engine == "sglang" else self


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
_PLAIN_SOFTMAX = {
    "scoring_func": "softmax",
    "use_routing_bias": False,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
}
_RENORMALIZED = {"norm_topk_prob": True}
_EVERY_LAYER_SPARSE = {"mlp_only_layers": None, "decoder_sparse_step": None}
_HEAD_DIM_UNREAD = {"head_dim": None}
_QKV, _QKV_AND_OUT = ("qkv_proj",), ("qkv_proj", "o_proj")
_MLP_WIDTH = ("intermediate_size",)
_W123 = ("w1", "w3", "w2")
_AS_MLP = {"moe": "mlp", "spellings": {".mlp.": ".block_sparse_moe."}}
_TRANSFORMERS_NORM = "TPAwareRMSNorm"  # vLLM runs transformers' own code for these families

_DEEPSEEK = Family(
    attention="MLA",
    block=MoeModule(("DeepseekV2MoE",), norm_offset=0.0, replaces_forward=True),
    grouped_router=True,
    vllm_fusion="always",
    vllm_sequence_parallel=True,
    sglang_scaling_block="DeepseekV2MoE",
)
_DEEPSEEK_SIZES = {
    "q_lora_rank": 1536,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128}
_GLM4 = Family(
    block=MoeModule(
        ("Glm4MoE", "Glm4MoeLite", "Glm4MoeSparseMoeBlock", "Glm4MoeLiteSparseMoeBlock"),
        gate_dtype="float32",
        norm_offset=0.0,
        replaces_forward=True,
    ),
    biased=_QKV,
    grouped_router=True,
    vllm_fusion="always",
    sglang_scaling_block="Glm4MoeSparseMoeBlock",
    fixed=_BIASED_SIGMOID,
    implied={"num_key_value_heads": 8, "n_shared_experts": 1, "first_k_dense_replace": 1},
)
_QWEN3_MOE = Family(
    block=MoeModule(("Qwen3MoeSparseMoeBlock",), shared_gate="shared_expert_gate", norm_offset=0.0),
    biased=_QKV_AND_OUT,
    gates=("gate",),
    shared_expert="shared_expert",
    fixed=_PLAIN_SOFTMAX,
    in_sglang={"gates": (), "fixed": _PLAIN_SOFTMAX | _EVERY_LAYER_SPARSE},
)
_QWEN3_NEXT = Family(
    block=MoeModule(
        ("Qwen3NextSparseMoeBlock", "Qwen2MoeSparseMoeBlock"),
        shared_gate="shared_expert_gate",
        norm_offset=1.0,
        method="_forward_router_experts",
    ),
    attention="hybrid",
    gates=("in_proj_ba",),
    vllm_fusion="always",
    vllm_sequence_parallel=True,
    sglang_fusion="with aiter",
    unusual_norm="GemmaRMSNorm",
    shared_expert="shared_expert",
    fixed=_PLAIN_SOFTMAX,
    defaults={"attn_output_gate": True, "full_attention_interval": 4},
    implied={"head_dim": 256, "num_key_value_heads": 2, "shared_expert_intermediate_size": 512},
)
_QWEN3_5 = replace(_QWEN3_NEXT, vllm_compiles=False, unusual_norm="Qwen3_5RMSNorm")
_GEMMA4_BLOCK = MoeModule(
    ("Gemma4DecoderLayer",),
    gate="router.proj",
    has_gate_input=True,
    expert_scale="router.per_expert_scale",
)

FAMILIES = (
    replace(
        _DEEPSEEK,
        architectures=("DeepseekV2ForCausalLM",),
        wrappers=("KimiVLForConditionalGeneration",),
        model_types=("deepseek_v2",),
        defaults={"norm_topk_prob": False},
        implied={"q_lora_rank": 1536, "n_shared_experts": 2},
    ),
    replace(
        _DEEPSEEK,
        architectures=("DeepseekV3ForCausalLM",),
        wrappers=("KimiK25ForConditionalGeneration",),
        model_types=("deepseek_v3", "kimi_k2"),
        shuffleable=_MLA | _MLP,
        sglang_fusion="with 256 experts",
        implied=_DEEPSEEK_SIZES,
    ),
    replace(
        _DEEPSEEK,
        architectures=("DeepseekV32ForCausalLM",),
        model_types=("deepseek_v32",),
        vllm_compiles=False,
        shuffleable=_MLA | _MLP,
        implied=_DEEPSEEK_SIZES | _INDEXER,
    ),
    Family(
        architectures=("DeepseekV4ForCausalLM",),
        relatives=("DeepseekV4*", "DeepSeekV4*"),
        model_types=("deepseek_v4",),
        block=MoeModule(("DeepseekV4MoE", "DeepseekV2MoE")),
        vllm_manages_layout=True,
        vllm_fusion="without EP",
        sglang_scaling_block="DeepseekV2MoE",
        attention="V4",
        self_attention="attn",
        dense_mlp="ffn",
        moe="ffn",
        fused_parts={"gate_up_proj": ("w1", "w3")},
        spellings={"model.layers.": "layers.", ".shared_experts.down_proj": ".shared_experts.w2"},
        fixed={"n_group": 1, "topk_group": 1},
        defaults={
            "scoring_func": "sqrtsoftplus",
            "topk_method": "noaux_tc",
            "routed_scaling_factor": 1.5,
            "swiglu_limit": 10.0,
            "num_hash_layers": 3,
        },
        implied={"expert_dtype": "fp4", "n_shared_experts": 1},
        in_sglang={
            "self_attention": "self_attn",
            "moe": "mlp",
            "fused_parts": {},
            "spellings": {"model.layers.": "layers.", ".self_attn.": ".attn.", ".mlp.": ".ffn."},
        },
    ),
    Family(
        architectures=("Gemma4ForCausalLM",),
        wrappers=("Gemma4ForConditionalGeneration",),
        model_types=("gemma4_text",),
        block=_GEMMA4_BLOCK,
        attention=None,
        mlp_beside_experts=True,
        own_router=True,
        expert_width=("moe_intermediate_size", "expert_intermediate_size"),
        moe="",
        fixed=_PLAIN_SOFTMAX | _RENORMALIZED | {"hidden_act": "gelu_pytorch_tanh"},
        implied={"hidden_size_per_layer_input": 256},
        in_sglang={
            "block": replace(
                _GEMMA4_BLOCK,
                classes=("Gemma4MoE",),
                gate=".router.proj",
                expert_scale="per_expert_scale",
            ),
            "moe": "moe",
            "gates": ("router.proj",),
            "fixed": _PLAIN_SOFTMAX | _RENORMALIZED | {"hidden_act": "gelu"},
        },
    ),
    replace(
        _GLM4,
        architectures=("Glm4MoeForCausalLM",),
        model_types=("glm4_moe",),
        shuffleable=_GQA | _MLP,
        sglang_fusion="always",
    ),
    replace(
        _GLM4,
        architectures=("Glm4MoeLiteForCausalLM",),
        model_types=("glm4_moe_lite",),
        attention="MLA",
        sglang_scaling_block="Glm4MoeLiteSparseMoeBlock",
        implied={"q_lora_rank": 768, "n_shared_experts": 1, "routed_scaling_factor": 1.8},
    ),
    replace(
        _GLM4,
        architectures=("Glm4vMoeForConditionalGeneration",),
        model_types=("glm4v_moe_text",),
        implied={**_GLM4.implied, "attention_bias": True},
    ),
    replace(
        _DEEPSEEK,
        architectures=("GlmMoeDsaForCausalLM",),
        model_types=("glm_moe_dsa",),
        vllm_compiles=False,
        shuffleable=_MLA | _MLP,
        sglang_fusion="with 256 experts",
        implied=_DEEPSEEK_SIZES
        | _INDEXER
        | {"q_lora_rank": 2048, "n_group": 1, "topk_group": 1, "index_n_heads": 32},
    ),
    Family(
        architectures=("GptOssForCausalLM",),
        model_types=("gpt_oss",),
        block=MoeModule(
            ("MLPBlock", "GptOssSparseMoeBlock"),
            gate="router",
            has_gate_bias=True,
            replaces_forward=True,
            takes_padding=True,
        ),
        expert_width=_MLP_WIDTH,
        self_attention="attn",
        spellings={".attn.": ".self_attn."},
        biased_experts=True,
        interleaved_experts=True,
        fixed=_PLAIN_SOFTMAX | _RENORMALIZED | {"hidden_act": "swigluoai", "swiglu_limit": 7.0},
        implied={"head_dim": 64, "num_key_value_heads": 8},
        in_sglang={"self_attention": "self_attn", "quantizes_attention": False},
    ),
    Family(
        architectures=("GraniteMoeForCausalLM",),
        model_types=("granitemoe",),
        expert_width=_MLP_WIDTH,
        block=MoeModule(("GraniteMoeMoE",)),
        moe="block_sparse_moe",
        fixed=_PLAIN_SOFTMAX | _RENORMALIZED | _HEAD_DIM_UNREAD,
    ),
    Family(
        architectures=("KimiLinearForCausalLM",),
        wrappers=("KimiK3ForConditionalGeneration", "KimiK31ForConditionalGeneration"),
        relatives=("KimiLinear*", "KimiK3*"),
        model_types=("kimi_linear",),
        block=MoeModule(("KimiMoE", "KimiK3MoE"), takes_logits=True, runner="ROCmLatentMoERunner"),
        vllm_manages_layout=True,
        grouped_router=True,
        attention=None,
        least_expert_width=256,
        moe="block_sparse_moe",
        fixed={"use_routing_bias": True},
        defaults={"moe_router_activation_func": "sigmoid"},
        in_sglang=_AS_MLP | {"least_expert_width": 0},
    ),
    Family(
        architectures=("LlamaForCausalLM",),
        model_types=("llama",),
        biased=_QKV_AND_OUT,
        unusual_norm=_TRANSFORMERS_NORM,
    ),
    Family(
        architectures=("MiniMaxM2ForCausalLM",),
        model_types=("minimax_m2",),
        expert_width=_MLP_WIDTH,
        block=MoeModule(
            ("MiniMaxM2MoE",), gate_dtype="float32", norm_offset=0.0, replaces_forward=True
        ),
        shuffleable=_GQA,
        expert_parts=_W123,
        fixed=_RENORMALIZED,
        defaults=_BIASED_SIGMOID,
        implied={"head_dim": 128, "num_key_value_heads": 8},
    ),
    Family(
        architectures=("MiniMaxM3SparseForCausalLM", "MiniMaxM3ForCausalLM"),
        wrappers=("MiniMaxM3SparseForConditionalGeneration",),
        relatives=("MiniMaxM3*",),
        model_types=("minimax_m3", "minimax_m3_vl_text"),
        block=MoeModule(("MiniMaxM3MoE",), gate_dtype="float32", method="_forward_router_experts"),
        expert_width=_MLP_WIDTH,
        vllm_manages_layout=True,
        vllm_fusion="without EP",
        sglang_fusion="on gfx950",
        attention=None,
        moe="block_sparse_moe",
        expert_parts=_W123,
        fixed=_RENORMALIZED | {"hidden_act": "swigluoai", "scoring_func": "sigmoid"},
        defaults=_BIASED_SIGMOID | {"n_shared_experts": 1},
        implied={"dense_intermediate_size": 12288, "routed_scaling_factor": 2.0, "swiglu_limit": 7},
        in_sglang=_AS_MLP,
    ),
    Family(
        architectures=("MistralForCausalLM",),
        model_types=("mistral",),
        biased=_QKV_AND_OUT,
        implied={"num_key_value_heads": 8},
    ),
    Family(
        architectures=("MixtralForCausalLM",),
        model_types=("mixtral",),
        block=MoeModule(("MixtralMoE",), norm_offset=0.0),
        expert_width=_MLP_WIDTH,
        moe="block_sparse_moe",
        expert_parts=_W123,
        fixed=_PLAIN_SOFTMAX | _RENORMALIZED,
        implied={"num_key_value_heads": 8},
        in_sglang={"fixed": _PLAIN_SOFTMAX | _RENORMALIZED | _HEAD_DIM_UNREAD},
    ),
    Family(
        architectures=("NemotronHForCausalLM",),
        model_types=("nemotron_h",),
        grouped_router=True,
        vllm_sequence_parallel=True,
        gated_mlp=False,
        one_mixer_a_layer=True,
        self_attention="mixer",
        dense_mlp="mixer",
        moe="mixer",
        expert_parts=("up_proj", "down_proj"),
        spellings={"model.layers.": "backbone.layers."},
        fixed=_BIASED_SIGMOID,
        defaults={"mlp_hidden_act": "relu2"},
        implied={
            "head_dim": 128,
            "num_key_value_heads": 8,
            "n_shared_experts": 1,
            "moe_shared_expert_intermediate_size": 7688,
        },
    ),
    Family(
        architectures=("OlmoeForCausalLM",),
        model_types=("olmoe",),
        expert_width=_MLP_WIDTH,
        unusual_norm=_TRANSFORMERS_NORM,
        fixed=_PLAIN_SOFTMAX,
        defaults={"norm_topk_prob": False},
        in_sglang={"fixed": _PLAIN_SOFTMAX | {"norm_topk_prob": False}},
    ),
    Family(
        architectures=("Qwen2ForCausalLM",),
        model_types=("qwen2",),
        biased=_QKV,
        unusual_norm=_TRANSFORMERS_NORM,
        fixed={"attention_bias": True},
        implied={"num_key_value_heads": 32},
    ),
    Family(
        architectures=("Qwen2MoeForCausalLM",),
        model_types=("qwen2_moe",),
        biased=_QKV,
        unusual_norm=_TRANSFORMERS_NORM,
        shared_expert="shared_expert",
        fixed=_PLAIN_SOFTMAX,
        defaults={"norm_topk_prob": False, "qkv_bias": True},
        implied={"num_key_value_heads": 16, "shared_expert_intermediate_size": 5632},
        in_sglang={"fixed": _PLAIN_SOFTMAX | _HEAD_DIM_UNREAD},
    ),
    Family(
        architectures=("Qwen3ForCausalLM",),
        model_types=("qwen3",),
        biased=_QKV_AND_OUT,
        implied={"head_dim": 128, "num_key_value_heads": 32},
    ),
    replace(
        _QWEN3_MOE,
        architectures=("Qwen3MoeForCausalLM",),
        model_types=("qwen3_moe",),
        defaults={"norm_topk_prob": False},
        implied={"num_key_value_heads": 4},
    ),
    replace(
        _QWEN3_NEXT,
        architectures=("Qwen3NextForCausalLM",),
        model_types=("qwen3_next",),
        fused_parts={"in_proj_qkvz": (), "in_proj_ba": ()},
    ),
    replace(
        _QWEN3_MOE,
        architectures=("Qwen3VLMoeForConditionalGeneration",),
        model_types=("qwen3_vl_moe_text",),
        implied={"num_key_value_heads": 16},
    ),
    replace(
        _QWEN3_5,
        architectures=("Qwen3_5ForConditionalGeneration",),
        model_types=("qwen3_5_text",),
        implied={"head_dim": 256, "num_key_value_heads": 4},
    ),
    replace(
        _QWEN3_5,
        architectures=("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"),
        model_types=("qwen3_5_moe_text", "qwen3_5_moe"),
    ),
)
UNKNOWN = Family()


def family_of(architecture: str) -> Family:
    """Return the record of an architecture such as "DeepseekV3ForCausalLM", or UNKNOWN."""
    for family in FAMILIES:
        patterns = *family.architectures, *family.relatives
        if any(fnmatchcase(architecture, pattern) for pattern in patterns):
            return family
    return UNKNOWN


def served_family(architecture: str, text_config: Any) -> Family:
    """Return the record of a model that an engine has loaded, or that of its language model."""
    if (family := family_of(architecture)) is not UNKNOWN:
        return family
    return next((each for each in FAMILIES if text_config.model_type in each.model_types), UNKNOWN)


def fused_block(family: Family, model_type: str | None) -> MoeModule | None:
    """Return a model's block. A relative's may have the same class name, and other code."""
    is_own = model_type is None or model_type in family.model_types  # None: a built-in model
    return family.block if is_own or not family.relatives else None


def path_from(block: str, path: str) -> str:
    """Return the full name of what a `MoeModule` has a path to, given its block's name."""
    return block.rpartition(".")[0] + path if path.startswith(".") else f"{block}.{path}"
