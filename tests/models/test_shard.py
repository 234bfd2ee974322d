"""From MODEL to one rank's shapes."""

import json

import pytest

from rocm_moe_plugin.formats.spec import MXFP4, Activation
from rocm_moe_plugin.models.builtin import BUILTIN_MODELS
from rocm_moe_plugin.models.config import Config, load_config
from rocm_moe_plugin.models.shard import ExpertsShape, shard_of
from rocm_moe_plugin.topk.problem import Routing

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
V3 = "2112x7168 3072x1536 4096x512 7168x2048 4608x7168 7168x2304 512x7168 7168x256"


def shapes(shard):
    return {f"{n}x{k}" for n, k in shard.linears}


@pytest.mark.parametrize(
    ("name", "tp", "linears"),
    [
        ("deepseek-v3", 8, V3),
        ("DeepSeek-V3.2", 8, f"{V3} 8192x1536"),
        (
            "moonshotai/Kimi-K2-Instruct",
            8,
            "2112x7168 1536x1536 2048x512 7168x1024 4608x7168 7168x2304 512x7168 7168x256",
        ),
        (
            "GLM-5-FP8",
            8,
            "2624x6144 2048x2048 3584x512 6144x2048 3072x6144 6144x1536 512x6144 6144x256 "
            "4096x2048",
        ),
        ("deepseek-v4-flash", 8, "1536x4096 4096x1024 1024x4096 512x4096 4096x256 8192x1024"),
        ("deepseek-v4-pro", 8, "2048x7168 8192x1536 2048x4096 7168x2048 768x7168 7168x384"),
        ("minimax-m2.5", 4, "2048x3072 3072x1536"),
        ("qwen3-235b", 8, "1280x4096 4096x1024"),
        ("qwen3-30b-a3b", 1, "5120x2048 2048x4096"),
    ],
)
@pytest.mark.usefixtures("hub_cache")
def test_the_built_in_models_linears(name, tp, linears):
    assert shapes(shard_of(load_config(name), tp)) == set(linears.split())


@pytest.mark.parametrize(
    ("tp", "ep", "experts", "width"), [(8, 1, 256, 256), (8, 8, 32, 2048), (8, 2, 128, 512)]
)
def test_experts_are_cut_or_dealt(tp, ep, experts, width):
    shard = shard_of(load_config("deepseek-v3"), tp, ep)
    assert {shape: len(layers) for shape, layers in shard.experts.items()} == {
        ExpertsShape(experts, 7168, width): 58
    }
    assert list(shard.routers) == [Routing(256, 8, 8, 4, scale=2.5)]


@pytest.mark.parametrize(
    ("fields", "routing"),
    [
        ({"model_type": "minimax_m2", "num_local_experts": 16}, Routing(16, 2)),
        (
            {"model_type": "qwen3_moe", "num_experts": 16, "moe_intermediate_size": 128},
            Routing(16, 2, renormalize=False, scoring="softmax", has_bias=False),
        ),
        ({"model_type": "glm4_moe", "n_routed_experts": 16.0, "n_group": None}, Routing(16, 2)),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_each_familys_field_names_at_either_depth(fields, routing, nested, tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 2}
    fields = fields | sizes | {"num_experts_per_tok": 2, "intermediate_size": 128}
    config = {"text_config": fields, "hidden_size": 64} if nested else fields
    text = json.dumps(config | {"quantization_config": FP8})
    (tmp_path / "config.json").write_text(text, encoding="utf-8-sig")
    shard = shard_of(load_config(str(tmp_path)))
    assert (list(shard.routers), list(shard.experts)) == ([routing], [ExpertsShape(16, 256, 128)])
    assert shapes(shard) == {"768x256", "256x256"} and not shard.notes


@pytest.mark.parametrize(
    ("name", "routing", "experts"),
    [
        (
            "kimi-k3",
            Routing(896, 16),
            ExpertsShape(896, 3584, 384, MXFP4, Activation("situ", beta=4, linear_beta=25)),
        ),
        (
            "gpt-oss-120b",  # 90 groups of 32 over 8 ranks: 12 each
            Routing(128, 4, scoring="softmax", has_bias=False),
            ExpertsShape(128, 2880, 384, MXFP4, Activation("swigluoai", 7, interleaved=True), True),
        ),
        (
            "deepseek-v4-flash",
            Routing(256, 6, scale=1.5, scoring="sqrtsoftplus"),
            ExpertsShape(256, 4096, 256, MXFP4, Activation(limit=10)),
        ),
    ],
)
def test_the_four_bit_models_routers_and_experts(name, routing, experts):
    shard = shard_of(load_config(name), 8)
    assert (list(shard.routers), list(shard.experts)) == ([routing], [experts])


def test_hash_layers_have_experts_and_no_router():
    shard = shard_of(load_config("deepseek-v4-flash"))
    assert [len(layers) for layers in (*shard.routers.values(), *shard.experts.values())] == [
        40,
        43,
    ]


def deepseek(**changes):
    return shard_of(Config("test", BUILTIN_MODELS["deepseek-v3"] | changes), 8)


@pytest.mark.parametrize(
    ("fields", "routing"),
    [
        (
            {"scoring_func": None, "moe_router_activation_func": "sigmoid"},
            Routing(256, 8, 8, 4, scale=2.5),
        ),
        (
            {"norm_topk_prob": None, "moe_renormalize": False, "use_grouped_topk": False},
            Routing(256, 8, renormalize=False, scale=2.5),
        ),
        (
            {"scoring_func": "softmax", "topk_method": "group_limited_greedy"},
            Routing(256, 8, 8, 4, scale=2.5, scoring="softmax", has_bias=False),
        ),
    ],
)
def test_other_spellings_of_a_router(fields, routing):
    assert deepseek(**fields).routing == routing


@pytest.mark.parametrize(
    ("fields", "activation"),
    [
        ({"swiglu_limit": 10}, Activation(limit=10)),
        ({"swiglu_limit": 0, "hidden_act": "SiLU"}, Activation()),
        (
            {"hidden_act": "swigluoai", "swiglu_limit": 7.0, "swiglu_alpha": 1.5},
            Activation("swigluoai", 7, 1.5),
        ),
    ],
)
def test_the_activation_is_read(fields, activation):
    assert [shape.activation for shape in deepseek(**fields).experts] == [activation]


def test_an_activation_that_we_lack_is_left_to_the_engine():
    shard = deepseek(hidden_act="mish")
    assert not shard.experts
    assert list(shard.unserved) == [("experts", "block FP8 with the activation 'mish'")]


def test_gated_and_linear_attention():
    fields = {
        **BUILTIN_MODELS["qwen3-30b-a3b"],
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_hidden_layers": 4},
        "architectures": ["Qwen3NextForCausalLM"],
    }
    shard = shard_of(Config("test", fields), 2)
    counts = {shape: len(layers) for shape, layers in shard.linears.items()}
    assert counts == {(6144, 2048): 3, (2048, 2048): 4, (4608, 2048): 1}


@pytest.mark.parametrize(
    ("fields", "layers"),
    [
        ({"index_topk_freq": 3}, [0, 1, 4]),
        ({"index_topk_pattern": "FSSF"}, [0, 3, 4]),
        ({"index_topk_freq": 3, "indexer_types": ["full", "shared"] * 3}, [0, 2, 4]),
    ],
)
def test_layers_that_reuse_an_earlier_indexer_have_none(fields, layers):
    shard = shard_of(Config("test", BUILTIN_MODELS["glm-5"] | fields | {"num_hidden_layers": 5}))
    assert shard.linears[4096, 2048] == [f"model.layers.{n}.self_attn.indexer.wq_b" for n in layers]
