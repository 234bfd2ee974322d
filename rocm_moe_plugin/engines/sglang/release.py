"""What we have read of SGLang: its releases, and the code that the fused block skips."""

from ...forecast.releases import Releases

RELEASES = Releases("SGLang", "0.5.11", "1.0")
# The newest release's digests. A guest fuses no block that would skip other code.
READ_CODE = {
    "DeepseekV2MoE.forward": "069ed528acce",
    "DeepseekV2MoE.forward_normal": "0dafcee47fb6",
    "DeepseekV2MoE.forward_normal_dual_stream": "6a655de64ec7",
    "DeepseekV2MoE.gate_and_topk": "de26f109a703",
    "FusedMoE.forward": "c45bf97c2165",
    "FusedMoE.forward_impl": "8671c26d0331",
    "FusedMoE.run_moe_core": "23b891f1f666",
    "Gemma4DecoderLayer._next_stream": "4e26f2e8210b",
    "Gemma4DecoderLayer.forward": "20523b3dd587",
    "Gemma4MoE.__init__.<locals>.routing_function": "01f0896e839d",
    "Gemma4MoE.forward": "797be355d073",
    "Gemma4Router.forward": "b2faa295e120",
    "Glm4MoeLiteSparseMoeBlock.forward": "3c2fa30d91c4",
    "Glm4MoeLiteSparseMoeBlock.forward_normal": "1290fa771793",
    "Glm4MoeLiteSparseMoeBlock.forward_normal_dual_stream": "8e53f698d627",
    "Glm4MoeSparseMoeBlock.forward": "3c2fa30d91c4",
    "Glm4MoeSparseMoeBlock.forward_normal": "ebf2c73c9845",
    "Glm4MoeSparseMoeBlock.forward_normal_dual_stream": "d33e02ab39d1",
    "GptOssSparseMoeBlock.forward": "88823a88cf10",
    "GptOssSparseMoeBlock.forward_normal": "8379ba8c482e",
    "GraniteMoeMoE.forward": "82435d02dcd5",
    "MiniMaxM2MoE.forward": "0afbbe021b84",
    "MiniMaxM2MoE.forward_normal": "6eed5b9887db",
    "MiniMaxM3MoE._compute_router_logits": "b6c509d4061e",
    "MiniMaxM3MoE._forward_router_experts": "a34daa11673f",
    "MixtralMoE.forward": "82435d02dcd5",
    "Qwen2MoeSparseMoeBlock._append_shared_to_topk_output": "fb3c947c3cbc",
    "Qwen2MoeSparseMoeBlock._forward_router_experts": "088cceffe02e",
    "Qwen3MoeSparseMoeBlock.forward": "62135f53ae09",
    "Qwen3MoeSparseMoeBlock.forward_normal": "1a002a05aacb",
    "StandardDispatcher.dispatch": "ca602bc61fad",
    "TopK.forward_cuda": "a6b9dbdae1e7",
    "TopK.forward_native": "38600c6a7dcf",
    "_post_process_topk_ids": "28c3e830aeca",
    "select_experts": "0f3f9cf0d125",
}
