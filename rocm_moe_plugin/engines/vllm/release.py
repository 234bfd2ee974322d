"""What we have read of vLLM: its releases, its norms' ops, and the code that our fusions skip."""

from ...forecast.releases import Releases

RELEASES = Releases("vLLM", "0.26", "0.36", guest_fuses_norms=True)
_NORMS_OPTIONS = "Tensor? weight, float epsilon, SymInt? variance_size=None"
# The signatures of the ops that our norms replace.
NORM_OPS = {
    "vllm_ir.rms_norm.default": f"(Tensor x, {_NORMS_OPTIONS}) -> Tensor",
    "vllm_ir.fused_add_rms_norm.default": (
        f"(Tensor x, Tensor x_residual, {_NORMS_OPTIONS}) -> (Tensor, Tensor)"
    ),
    "_C.rms_norm_per_block_quant.default": (
        "(Tensor! result, Tensor input, Tensor weight, Tensor! scale, float epsilon, "
        "Tensor? scale_ub, Tensor!? residual, int group_size, bool is_scale_transposed) -> ()"
    ),
}
# The newest release's digests. A guest fuses no block or norm that would skip other code.
READ_CODE = {
    "BaseRouter._select_experts": "415afaa041b1",
    "CustomOp.forward": "520dc5930060",
    "CustomOp.forward_hip": "9302a75119c3",
    "DeepseekV2DecoderLayer.forward": "d796757a2c63",
    "DeepseekV2MLP.forward": "e6c854a83e85",
    "DeepseekV2MoE.forward": "d9fdaed73ffc",
    "DeepseekV4MoE.forward": "c3bc3ff13585",
    "FusedMoERouter.select_experts": "39fe6cb2b8b5",
    "Gemma4DecoderLayer.forward": "b63861efad81",
    "Gemma4Router.forward": "e2397f1911e5",
    "Gemma4Router.routing_function": "eef78f034741",
    "GemmaRMSNorm.forward_cuda": "2823bcd4eff7",
    "GemmaRMSNorm.forward_native": "1d0e86d6d810",
    "Glm4MoE.forward": "ded793f6d678",
    "Glm4MoeDecoderLayer.forward": "b1ca91da3207",
    "Glm4MoeLiteDecoderLayer.forward": "aed429d1d22e",
    "Glm4MoeMLP.forward": "e6c854a83e85",
    "GraniteMoeMoE.forward": "0684859f2261",
    "MLPBlock.forward": "8ddf28e0d394",
    "MiniMaxM2DecoderLayer.forward": "79fd5699abf9",
    "MiniMaxM2MoE.forward": "ded793f6d678",
    "MiniMaxM3MoE.forward": "88acc259bf87",
    "MixtralDecoderLayer.forward": "79fd5699abf9",
    "MixtralMoE.forward": "81638c446958",
    "MoERunner._apply_quant_method": "a327facefdd2",
    "MoERunner._forward_impl": "d4a95d12c2fd",
    "MoERunner._maybe_apply_routed_scale_to_output": "a815dd6780ab",
    "MoERunner._maybe_apply_shared_experts": "12d414075bc7",
    "MoERunner._maybe_combine": "9fafc3a23271",
    "MoERunner._maybe_dispatch": "a507f782470c",
    "MoERunner._select_forward": "16903a1326d6",
    "MoERunner.forward": "56d3bb7a251f",
    "Qwen3MoeDecoderLayer.forward": "b1ca91da3207",
    "Qwen3MoeMLP.forward": "bab06fc6e258",
    "Qwen3MoeSparseMoeBlock.forward": "7e353441bc83",
    "Qwen3NextDecoderLayer.forward": "ae9f3ad94c10",
    "Qwen3NextSparseMoeBlock.forward": "2340d6ce8e69",
    "RMSNorm.forward_cuda": "9af6f8b6793e",
    "RMSNorm.forward_native": "b4c6761b51f1",
    "RoutedExperts.forward_modular": "4022c87c3fbc",
    "_moe_forward": "6521835042d7",
    "_moe_forward_shared": "05c7a6279a74",
    "fused_add_rms_norm": "451736116fb3",
    "rms_norm": "97bbce828722",
}
