"""How checkpoints declare their formats, layer by layer."""

import copy
import json

import pytest

from rocm_moe_plugin.models.builtin import BUILTIN_MODELS
from rocm_moe_plugin.models.config import Config, load_config
from rocm_moe_plugin.models.shard import shard_of
from rocm_moe_plugin.runtime.files import InputError

# Layer 0 is dense, and layers 1 and 2 have experts.
MODEL = BUILTIN_MODELS["deepseek-v3"] | {"num_hidden_layers": 3, "first_k_dense_replace": 1}
MODEL |= {"model_type": "deepseek_v3"}
WATCHED = (
    "1.self_attn.fused_qkv_a_proj",
    "1.mlp.shared_experts.gate_up_proj",
    "1.mlp.experts",
    "2.mlp.experts",
)
FP8, NONE, CHANNEL = "block FP8", "not quantised", "per-channel FP8"
INT4 = "INT4 (groups of 32)"


def schemes(shard):
    """Return what the attention, the shared expert, and two layers' routed experts are."""
    titles = {name: FP8 for layers in shard.linears.values() for name in layers}
    titles |= {name: str(shape.format) for shape, names in shard.experts.items() for name in names}
    titles |= {name: kind for (_, kind), names in shard.unserved.items() for name in names}
    return [titles[f"model.layers.{name}"].replace("16-bit", NONE) for name in WATCHED]


def read(declared, engine="vllm"):
    return shard_of(Config("test", MODEL | {"quantization_config": declared}, engine=engine))


def fp8(**fields):
    return {"quant_method": "fp8", "weight_block_size": [128, 128], **fields}


def group(targets=("Linear",), inputs=None, **weights):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32} | weights
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


def fp8_group(targets=("Linear",), inputs=(("dynamic", True),), strategy="block"):
    weights = {"type": "float", "num_bits": 8, "group_size": None, "block_structure": [128, 128]}
    return group(targets, dict(inputs), strategy=strategy, **weights)


def compressed(*groups, ignore=()):
    groups = {f"group_{index}": each for index, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


def quark(default, exclude=(), layers=()):
    rules = {"layer_quant_config": dict(layers), "exclude": list(exclude)}
    return {"quant_method": "quark", "global_quant_config": default, **rules}


FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
QUARK_W4A4 = {"weight": FP4, "input_tensors": FP4 | {"is_dynamic": True}}
QUARK_NVFP4 = {"weight": [FP4 | {"group_size": 16}, {"dtype": "fp8_e4m3"}]}
QUARK_BLOCK = {
    "weight": {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]},
    "input_tensors": {"dtype": "fp8_e4m3", "is_dynamic": True},
}
QUARK_CHANNEL = QUARK_BLOCK | {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}
Q_AND_KV = [f"layers.1.self_attn.{part}" for part in ("q_a_proj", "kv_a_proj_with_mqa")]
FIRST_EXPERT = [f"model.layers.2.mlp.experts.0.{part}_proj" for part in ("gate", "up", "down")]
ATTENTION, EXPERTS = "re:.*self_attn.*", r"re:.*experts\.\d+\.(gate|up|down)_proj$"


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (fp8(modules_to_not_convert=["gate", "model.layers.1.mlp.gate"]), [FP8] * 4),
        (fp8(ignored_layers=[f"model.{name}" for name in Q_AND_KV]), [NONE, FP8, FP8, FP8]),
        (fp8(ignored_layers=["model.layers.2.mlp.experts.0.gate_proj"]), [FP8, FP8, FP8, NONE]),
        (fp8(moe_quant_algo="NVFP4", quant_algo="MIXED_PRECISION"), [FP8, FP8, "NVFP4", "NVFP4"]),
        (fp8(store_dtype="mxfp4"), [FP8, FP8, "MXFP4", "MXFP4"]),
        ({"quant_method": "mxfp4"}, [NONE, NONE, "MXFP4", "MXFP4"]),
        ({"quant_algo": "FP8_PB_WO", "ignore": ["*experts*"]}, [FP8, NONE, NONE, NONE]),
        (compressed(fp8_group([ATTENTION]), group([EXPERTS])), [FP8, NONE, INT4, INT4]),
        (compressed(group(), fp8_group([ATTENTION])), [FP8, INT4, INT4, INT4]),
        (
            compressed(group(), ignore=[ATTENTION, "re:.*shared_experts.*"]),
            [NONE, NONE, INT4, INT4],
        ),
        (
            compressed(fp8_group(), group(FIRST_EXPERT)),
            [FP8, FP8, FP8, INT4],
        ),
        (compressed(fp8_group(strategy="channel"), ignore=["re:.*mlp.gate$"]), [CHANNEL] * 4),
        (quark(QUARK_BLOCK), [FP8] * 4),
        (quark(QUARK_W4A4, layers={"*self_attn*": QUARK_CHANNEL}), [CHANNEL, *["MXFP4"] * 3]),
        (quark(QUARK_NVFP4, exclude=[ATTENTION, "re:.*shared"]), [NONE, NONE, "NVFP4", "NVFP4"]),
        (
            {"quant_algo": "NVFP4", "ignore": ["model.layers.1.self_attn*"]},
            [NONE, *["NVFP4"] * 3],
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"model.layers.2.mlp.experts": {"quant_algo": "NVFP4"}},
            },
            [NONE, NONE, NONE, "NVFP4"],
        ),
    ],
)
def test_each_layer_gets_its_own_scheme(declared, expected):
    assert schemes(read(declared)) == expected


@pytest.mark.parametrize(
    ("declared", "in_vllm", "in_sglang"),
    [
        (compressed(group(), ignore=["model.layers.2.mlp"]), [INT4] * 4, [INT4] * 4),
        (compressed(group(), ignore=["model.layers.2.mlp.experts.0"]), [INT4] * 4, [INT4] * 4),
        (compressed(group(), ignore=Q_AND_KV), [INT4] * 4, [NONE, INT4, INT4, INT4]),
        (compressed(group(), ignore=FIRST_EXPERT), *[[INT4, INT4, INT4, NONE]] * 2),
        (fp8(modules_to_not_convert=["model.layers.2.mlp"]), [FP8] * 4, [FP8, FP8, FP8, NONE]),
        (fp8(modules_to_not_convert=["self_attn"]), [FP8] * 4, [NONE, FP8, FP8, FP8]),
        (fp8(modules_to_not_convert=["model.layers.1."]), [FP8] * 4, [NONE, NONE, NONE, FP8]),
        (fp8(modules_to_not_convert=["model.layers.*.self_attn", ATTENTION]), *[[FP8] * 4] * 2),
        (quark(QUARK_BLOCK, ["*self_attn*", "model.layers.2.mlp"]), [FP8] * 4, [FP8] * 4),
        (fp8(routed_experts_quant_method="mxfp4"), [FP8] * 4, [FP8, FP8, "MXFP4", "MXFP4"]),
    ],
)
def test_each_engine_matches_names_in_its_own_way(declared, in_vllm, in_sglang):
    assert [schemes(read(declared, name)) for name in ("vllm", "sglang")] == [in_vllm, in_sglang]


def test_a_config_that_no_engine_loads_may_name_a_module_once_for_every_layer():
    declared = fp8(ignored_layers=["self_attn", "model.layers.2.mlp"])
    config = Config("test", MODEL | {"model_type": None, "quantization_config": declared})
    assert schemes(shard_of(config)) == [NONE, FP8, FP8, FP8]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("declared", "fused"),
    [
        (fp8(ignored_layers=[f"model.{Q_AND_KV[0]}"]), "1.self_attn.fused_qkv_a_proj"),
        (compressed(group(), ignore=FIRST_EXPERT[:1]), "2.mlp.experts"),
    ],
)
def test_a_fused_weight_that_is_quantised_in_part_is_refused(declared, fused, engine):
    with pytest.raises(InputError, match=rf"parts of model.layers.{fused}\w* are not quantised"):
        read(declared, engine)


@pytest.mark.parametrize(
    ("declared", "title"),
    [
        (compressed(group(group_size=128, actorder="weight")), "INT4 (groups of 128)"),
        (compressed(group(type="float")), "MXFP4"),
        (compressed(group(type="FLOAT", strategy="GROUP")), "MXFP4"),  # its library takes any case
        (compressed(group(type="float", strategy="tensor_group", group_size=16)), "NVFP4"),
        (compressed(group(symmetric=False)), "INT4 (groups of 32, zero points)"),
        (
            {"quant_method": "awq", "q_group_size": 64, "w_bit": 4},
            "INT4 (groups of 64, zero points)",
        ),
        ({"quant_method": "gptq", "group_size": 128}, "INT4 (groups of 128)"),
        ({"quant_method": "auto-round", "group_size": 32}, INT4),
        (fp8(weight_block_size=None, activation_scheme="static"), "per-tensor FP8"),
        ({"quant_method": "mxfp8"}, "MXFP8"),
        (None, "16-bit"),
    ],
)
def test_schemes_that_are_served(declared, title):
    assert [str(shape.format) for shape in read(declared).experts] == [title]


@pytest.mark.parametrize(
    ("declared", "reason"),
    [
        (compressed(group(actorder="group")), "INT4 with activation order"),
        (compressed(group(group_size=16)), "INT4 in groups of 16"),
        (compressed(group(strategy="channel", group_size=-1)), "per-channel INT4"),
        (compressed(group(inputs={"num_bits": 8})), "INT4 with quantised inputs"),
        (compressed(group(num_bits=8)), "INT8"),
        (compressed(fp8_group(inputs={})), "FP8 with 16-bit inputs"),
        (compressed(fp8_group(inputs={"dynamic": False})), "FP8 with static input scales"),
        (fp8(weight_block_size=[1, 32]), "FP8 in blocks of [1, 32]"),
        (quark({"weight": {"dtype": "uint4"}}), "UINT4 in Quark's layout"),
        ({"quant_method": "awq", "version": "GEMV"}, "in AWQ's gemv layout"),
        (
            {"quant_method": "gptq", "group_size": 128, "desc_act": True},
            "GPTQ with activation order",
        ),
        ({"quant_method": "gptq", "group_size": 128, "sym": False}, "GPTQ with zero points"),
        ({"quant_method": "auto-round", "bits": 2}, "INT2"),
        ({"quant_method": "gguf"}, "quantised by gguf"),
    ],
)
def test_other_schemes_are_left_to_the_engine_by_name(declared, reason):
    shard = read(declared)
    assert not shard.experts and len(shard.unserved["experts", reason]) == 2


def test_four_bit_activations_are_noticed():
    assert read(quark(QUARK_W4A4)).four_bit_inputs
    assert not read(quark({"weight": FP4})).four_bit_inputs


@pytest.mark.parametrize("root", ["language_model.model", "model.language_model"])
def test_a_multimodal_checkpoints_names(root):
    declared = fp8(ignored_layers=[f"{root}.{name}" for name in Q_AND_KV])
    config = Config("test", {"text_config": MODEL | {"quantization_config": declared}})
    assert schemes(shard_of(config)) == [NONE, FP8, FP8, FP8]


def test_modelopts_file_beside_the_config(tmp_path):
    declared = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*self_attn*"]}}
    (tmp_path / "config.json").write_text(json.dumps(MODEL | {"quantization_config": None}))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(declared))
    assert schemes(shard_of(load_config(str(tmp_path)))) == [NONE, *["NVFP4"] * 3]


def places(value):
    """Yield the container and key of every value in a JSON document."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize(
    "declared",
    [
        fp8(ignored_layers=["gate"], store_dtype="fp8"),
        compressed(fp8_group([ATTENTION]), group(actorder=None), ignore=["lm_head"]),
        quark(QUARK_NVFP4, ["lm_head"], {"*self_attn*": QUARK_BLOCK}),
        {"quantization": {"quant_algo": "", "quantized_layers": {"mlp": {"quant_algo": "NVFP4"}}}},
    ],
)
def test_an_absurd_value_is_read_or_refused_and_never_crashes(declared):
    declared, outcomes, where = copy.deepcopy(declared), set(), "test, quantization_config"
    for container, key in places(declared):
        kept = container[key]
        for container[key] in None, True, -1, 1e400, 10**30, "", "re:*", [], [[]], {"a": 1}:
            try:
                outcomes.add(type(read(declared)).__name__)
            except InputError as error:
                outcomes.add(str(error)[: len(where)])
        container[key] = kept
    assert outcomes == {"Shard", where}
