"""Every FP8 linear of the target models, as vLLM's own model code builds them."""

import pytest
import torch

from testing.checkpoints import model_config
from testing.vllm_layers import allow_mla

DEEPSEEK = model_config("deepseek")
SPARSE = DEEPSEEK | {"index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128}
ONE_GROUP = {"n_group": 1, "topk_group": 1}
MLA = {
    "self_attn.fused_qkv_a_proj": True,
    "self_attn.q_b_proj": True,
    "self_attn.kv_b_proj": False,
    "self_attn.o_proj": True,
    "mlp.gate_up_proj": True,
    "mlp.down_proj": True,
    "mlp.shared_experts.gate_up_proj": True,
    "mlp.shared_experts.down_proj": True,
}
INDEXED = MLA | {"self_attn.indexer.wq_b": True}
MODELS = {
    "DeepSeek-V3": (DEEPSEEK, MLA),
    "Kimi-K2": (DEEPSEEK | ONE_GROUP, MLA),
    "DeepSeek-V3.2": (
        SPARSE | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"},
        INDEXED,
    ),
    "GLM-5": (
        SPARSE
        | ONE_GROUP
        | {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa"},
        INDEXED,
    ),
    "MiniMax-M2.5": (
        model_config("minimax"),
        {"self_attn.qkv_proj": True, "self_attn.o_proj": True},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_which_layers_may_be_shuffled(name, rocm, monkeypatch):
    config, expected = MODELS[name]
    vllm = rocm(model=config)
    allow_mla(vllm, monkeypatch)
    from vllm.model_executor.model_loader.utils import initialize_model

    from rocm_moe_plugin.engines.vllm.layer_facts import keep_plain_reason, linear_kernel

    with torch.device("meta"):
        model = initialize_model(vllm.config)
    found = {
        (layer.prefix.split(".", 3)[3], keep_plain_reason(vllm.config, layer) is None)
        for layer in model.modules()
        if linear_kernel(layer)
    }
    assert found == set(expected.items())


@pytest.mark.parametrize(
    "layer",
    [
        "model.layers.0.self_attn.indexer.wk",
        "model.layers.0.self_attn.wo_a",
        "model.layers.2.self_attn.o_proj",
        "draft_model.layers.0.self_attn.o_proj",
        "",
    ],
)
def test_any_other_layer_stays_plain(layer):
    from rocm_moe_plugin.models.allow_list import keep_plain_reason

    assert keep_plain_reason("DeepseekV32ForCausalLM", layer, num_layers=2)
