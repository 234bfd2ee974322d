"""What the commands make of MODEL."""

import json

import pytest

from rocm_moe_plugin.models.builtin import BUILTIN_MODELS
from testing.checkpoints import FP8
from testing.expert_formats import INT4

QUARK = {"quant_method": "quark"}
NEMOTRON = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "ME*E",
    "mlp_hidden_act": "relu2",
    "moe_shared_expert_intermediate_size": 640,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 384,
    "quantization_config": FP8,
}
GEMMA = {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "quantization_config": INT4,
    "text_config": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 3,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
}


@pytest.mark.parametrize(
    ("config", "kind", "width", "layers"),
    [(NEMOTRON, "relu2", 384, ["1", "3"]), (GEMMA, "gelu_tanh", 704, ["0", "1", "2"])],
    ids=["Nemotron-H", "Gemma 4"],
)
def test_families_with_other_activations(config, kind, width, layers, rocm_moe, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    entries = rocm_moe("explain", ".", "--engine=vllm", "--device=mi250", "--json").json["entries"]
    (experts,) = (entry for entry in entries if entry["operator"] == "experts")
    assert (experts["problem"]["activation"]["kind"], experts["problem"]["width"]) == (kind, width)
    assert [name.split(".")[2] for name in experts["layers"]] == layers
    assert "the plugin" not in experts["passed_over"]


@pytest.mark.parametrize("command", ["explain", "check", "tune -o out.json"])
@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"architectures": None, "model_type": "jamba"}, "jamba"),
        ({"architectures": ["DeepseekV41ForCausalLM"]}, "DeepseekV41ForCausalLM"),
        ({"architectures": ["NewForCausalLM"], "model_type": "deepseek_v3"}, "NewForCausalLM"),
        (
            {"architectures": ["NewVL"], "text_config": BUILTIN_MODELS["deepseek-v3"]},
            "NewVL",
        ),
    ],
)
def test_an_unknown_family_is_refused_by_name(fields, name, command, rocm_moe, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(BUILTIN_MODELS["deepseek-v3"] | fields))
    result = rocm_moe(*command.split(), ".")
    [line] = result.err.splitlines()
    assert (result.status, result.out) == (2, "") and f"the layers of {name} are not known" in line


@pytest.mark.parametrize(
    ("change", "flags", "said"),
    [
        ({"hidden_size": None}, (), "has no hidden_size"),
        ({"hidden_size": "7168"}, (), "hidden_size must be a whole number"),
        ({"num_hidden_layers": 10**9}, (), "from 1 to 1024; got 1000000000"),
        ({"n_routed_experts": None}, (), "has no n_routed_experts or num_local_experts"),
        ({"n_group": 7}, (), "num_groups=7 must divide"),
        ({"quantization_config": "fp8"}, (), "quantization_config must be an object; got 'fp8'"),
        ({"swiglu_limit": -1}, (), "limit must be positive and finite; got -1.0"),
        (
            {"quantization_config": QUARK | {"exclude": ["re:("]}},
            (),
            "a layer pattern is not valid",
        ),
        ({}, ("--device", "gfx9"), "'gfx9' is not one of mi210"),
        ({}, ("--tp", 3), "--tp 3 does not divide the 128 attention heads"),
        ({}, ("--ep", 257), "--ep 257 is more than the 256 experts"),
        ({"architectures": None}, (), "has no architectures or model_type"),
        ({}, ("--tp", 0), "'0' is not a number from 1"),
    ],
)
def test_a_bad_configuration_exits_2_with_the_field(change, flags, said, rocm_moe, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(BUILTIN_MODELS["deepseek-v3"] | change))
    result = rocm_moe("explain", ".", "--device", "mi300x", *flags)
    assert result.status == 2 and said in result.err


def test_what_is_no_model_at_all(rocm_moe, tmp_path):
    assert "nor a built-in model: deepseek-v3, " in rocm_moe("explain", "deepseek-v9").err
    assert "folder with no config.json" in rocm_moe("explain", tmp_path).err
    (tmp_path / "config.json").write_text('{"hidden_size": 1,\n')
    result = rocm_moe("explain", tmp_path, "--json")
    assert result.status == 2 and "is not JSON" in result.json["error"]


@pytest.mark.parametrize(("engine", "layers"), [("vllm", 2), ("sglang", 1)])
def test_the_command_reads_the_list_as_its_engine_does(engine, layers, rocm_moe, tmp_path):
    config = BUILTIN_MODELS["deepseek-v3"] | {"num_hidden_layers": 3, "first_k_dense_replace": 1}
    declared = config["quantization_config"] | {"ignored_layers": ["model.layers.2.mlp"]}
    config |= {"model_type": "deepseek_v3", "quantization_config": declared}
    (tmp_path / "config.json").write_text(json.dumps(config))
    entries = rocm_moe("explain", ".", "--engine", engine, "--device=mi250", "--json").json[
        "entries"
    ]
    assert [
        len(e["layers"])
        for e in entries
        if e["operator"] == "experts" and e["problem"]["format"] == "fp8_block"
    ] == [layers]
