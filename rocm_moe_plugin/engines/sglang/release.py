"""What we have read of SGLang: its releases, and the code that the fused block skips."""

from ...forecast.releases import Releases

RELEASES = Releases("SGLang", "0.5.11", "1.0")
# The newest release's digests. A guest fuses no block that would skip other code.
READ_CODE = {
    "DeepseekV2MoE.forward": "069ed528acce",
    "DeepseekV2MoE.forward_normal": "0dafcee47fb6",
    "DeepseekV2MoE.forward_normal_dual_stream": "6a655de64ec7",
    "FusedMoE.forward": "c45bf97c2165",
    "FusedMoE.forward_impl": "8671c26d0331",
    "FusedMoE.run_moe_core": "23b891f1f666",
    "Glm4MoeSparseMoeBlock.forward": "3c2fa30d91c4",
    "Glm4MoeSparseMoeBlock.forward_normal": "ebf2c73c9845",
    "Glm4MoeSparseMoeBlock.forward_normal_dual_stream": "d33e02ab39d1",
    "GraniteMoeMoE.forward": "82435d02dcd5",
    "MiniMaxM2MoE.forward": "0afbbe021b84",
    "MiniMaxM2MoE.forward_normal": "6eed5b9887db",
    "StandardDispatcher.dispatch": "ca602bc61fad",
    "TopK.forward_cuda": "a6b9dbdae1e7",
    "TopK.forward_native": "38600c6a7dcf",
    "_post_process_topk_ids": "28c3e830aeca",
    "select_experts": "0f3f9cf0d125",
}
