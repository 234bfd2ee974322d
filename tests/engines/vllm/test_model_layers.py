"""The layers that the commands read from a `config.json`, against those that vLLM builds."""

import contextlib
import copy
import json
from pathlib import Path
from unittest import mock

import pytest
import torch

from rocm_moe_plugin.models.builtin import BUILTIN_MODELS
from rocm_moe_plugin.models.config import Config
from rocm_moe_plugin.models.families import FAMILIES
from rocm_moe_plugin.models.servable import servable_config
from rocm_moe_plugin.models.shard import shard_of
from rocm_moe_plugin.runtime.files import InputError
from rocm_moe_plugin.topk.problem import Routing
from testing import ignore_lists
from testing.checkpoints import write_config
from testing.families import (
    ARCHITECTURES,
    BLOCK_FP8,
    as_one_of_three_copies,
    family_config,
    listed_layers,
    local_name,
)
from testing.machines import MI355X
from testing.vllm_layers import AITER, allow_mla

REAL_CONFIGS = Path(__file__).parents[4] / "shared/data/model-configs"
UNDER_VLLMS_NAMES = {
    "minimax_m3": {
        "architectures": ["MiniMaxM3SparseForCausalLM"],
        "model_type": "minimax_m3_vl_text",
    },
    "deepseek_ref": {"model_type": "deepseek_v4", "expert_dtype": "fp8"},
}


@pytest.fixture
def start(rocm, monkeypatch):
    """`start(config)` returns vLLM's configuration for that model, on a pretended MI355X."""

    def configure(config, **options):
        if "text_config" in config:
            options["language_model_only"] = True
        if rocm(plug_in=False).release < (0, 36):
            pytest.skip("the records follow the newest vLLM")
        # Only MLA needs aiter's double, which has no other kind of attention.
        env = AITER if "kv_lora_rank" in config.get("text_config", config) else {}
        vllm = rocm(MI355X, env, model=config, plug_in=False, **options)
        allow_mla(vllm, monkeypatch)
        for name in "silu_and_mul_with_clamp", "situ_and_mul", "gelu_tanh_and_mul", "relu_squared":
            monkeypatch.setattr(torch.ops._C, name, mock.Mock(), raising=False)
        monkeypatch.setattr("vllm._aiter_ops.rocm_aiter_ops.get_aiter_activation_type", {}.get)
        for name in "Stream", "Event":
            monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
        return vllm.config

    return configure


def build(vllm_config):
    """Return the language model's linears and MoE layers, by `local_name`. No weight has memory."""
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.model_loader.utils import initialize_model

    vllm_config.compilation_config.static_forward_context.clear()
    with torch.device("meta"):
        modules = list(initialize_model(vllm_config).modules())
    linears = {local_name(m.prefix): m for m in modules if isinstance(m, LinearBase)}
    experts = {local_name(m.layer_name): m for m in modules if hasattr(m, "routed_experts")}
    linears.pop(None, None)
    return linears, experts


def assert_same_layers(config, vllm_config, tp=1, ep=1, rank=0):
    from rocm_moe_plugin.engines.vllm.layer_facts import activation_of, linear_kernel

    (linears, moes), (shard, listed) = build(vllm_config), listed_layers(config, "vllm", tp, ep)
    assert listed == {
        name: (linear.output_size_per_partition, linear.input_size_per_partition)
        for name, linear in linears.items()
        if linear_kernel(linear) and (shard.config.family.attention or "attn." not in name)
    }
    routers = {local_name(n): routing for routing, names in shard.routers.items() for n in names}
    assert routers == {
        name: routing_of(moe)
        for name, moe in moes.items()
        if not (moe.moe_config.has_hash_routing or moe.routed_experts.custom_routing_function)
    }
    shapes = {}  # of the first rank, or of the last
    for shape, names in list(shard.experts.items())[:: 1 if rank else -1]:
        facts = shape.experts, shape.hidden, shape.width, shape.activation, shape.has_bias
        shapes |= dict.fromkeys(map(local_name, names), facts)
    assert shapes == {
        name: (
            c.num_local_experts,
            c.hidden_dim_unpadded,
            width_of(c),
            activation_of(c),
            c.has_bias,
        )
        for name, moe in moes.items()
        for c in [moe.moe_config]
    }


def width_of(config):
    """Return a rank's width with the model's padding, but not that of vLLM's kernel."""
    return config.intermediate_size // config.tp_size


def routing_of(moe):
    routed, config = moe.routed_experts, moe.moe_config
    return Routing(
        config.num_logical_experts,
        config.experts_per_token,
        routed.num_expert_group or 1,
        routed.topk_group or 1,
        routed.renormalize,
        routed.routed_scaling_factor * moe.routed_scaling_factor,
        routed.scoring_func,
        routed.e_score_correction_bias is not None,
    )


def test_every_known_architecture_is_compared():
    known = {name for family in FAMILIES for name in (*family.architectures, *family.wrappers)}
    assert known - set(ARCHITECTURES) == {"MiniMaxM3ForCausalLM"}  # vLLM's name has "Sparse"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_family_under_tensor_parallelism(architecture, start):
    config = family_config(architecture)
    assert_same_layers(config, start(config, tp=2), tp=2)


@pytest.mark.parametrize("rank", [0, 5])
@pytest.mark.parametrize(
    "architecture",
    [name for name in ARCHITECTURES if listed_layers(family_config(name), "vllm")[0].routing],
)
def test_each_family_on_six_ranks_that_hold_unequal_numbers_of_experts(
    architecture, rank, start, monkeypatch
):
    config = family_config(architecture)
    vllm_config = start(config, tp=2, rank=rank % 2, enable_expert_parallel=True)
    as_one_of_three_copies(vllm_config, rank, monkeypatch)
    assert_same_layers(config, vllm_config, tp=2, ep=6, rank=rank)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_missing_field_is_named_or_has_the_engines_default(architecture, rocm, tmp_path):
    if rocm(plug_in=False).release < (0, 36):
        pytest.skip("the records follow the newest vLLM")
    from vllm.transformers_utils.config import get_config

    def facts(config):
        shard = listed_layers(config, "vllm")[0]
        return shard.linears, shard.experts, shard.routers, shard.unserved

    whole, compared = family_config(architecture), 0
    for field in sorted(whole.get("text_config", whole).keys() - {"architectures", "model_type"}):
        config = family_config(architecture, **{field: ...})
        try:
            ours = facts(config)
        except InputError:
            continue
        with contextlib.suppress(ValueError):  # the default may not fit the other sizes
            loaded = get_config(write_config(tmp_path / field, config), trust_remote_code=False)
            text = loaded.get_text_config()
            text.allow_global_per_layer_attribute_access = True  # Gemma 4's heads vary by layer
            default = getattr(text, field, ...)
            assert facts(family_config(architecture, **{field: default})) == ours, field
            compared += 1
    assert compared > 5


@pytest.mark.skipif(not REAL_CONFIGS.is_dir(), reason="no copy of the models' own configs")
@pytest.mark.parametrize("path", sorted(REAL_CONFIGS.glob("*.json")), ids=lambda path: path.stem)
def test_real_configs(path, start):
    config = first_layers(json.loads(path.read_text()), 5)
    text = config.get("text_config", config)
    if "linear_attn_config" in text:  # aiter's double has no kernels for it
        text["linear_attn_config"] |= {"kda_layers": [], "full_attn_layers": [1, 2, 3, 4, 5]}
    if not any("quantization_config" in level for level in (config, text)):
        config["quantization_config"] = BLOCK_FP8
    if "vision_config" in config:  # a small one, whose sizes FP8 blocks divide
        config["vision_config"] = family_config(config["architectures"][0])["vision_config"]
    renamed = config | UNDER_VLLMS_NAMES.get(config["model_type"], {})
    assert_same_layers(config, start(renamed, tp=2), tp=2)


def first_layers(fields, count, total=None):
    """Return a config that is cut down to its first layers, and names no code of its own."""
    total = fields.get("num_hidden_layers", total)
    cut = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            value = first_layers(value, count, total)
        elif isinstance(value, list) and total and len(value) in (total, total + 1):
            value = value[:count]
        cut[name] = count if name == "num_hidden_layers" else value
    cut.pop("auto_map", None)
    return cut


@pytest.mark.parametrize("architecture", ["DeepseekV3ForCausalLM", "Glm4MoeForCausalLM"])
@pytest.mark.parametrize("kind", ignore_lists.KINDS)
def test_layers_are_named_as_vllm_matches_them(kind, architecture, start):
    declare = ignore_lists.KINDS[kind]
    vllm_config = start(family_config(architecture, declare(["lm_head"])))
    reader, outcomes = type(vllm_config.quant_config), []
    for names in ignore_lists.LISTS:
        ours = ignore_lists.listed_schemes(family_config(architecture, declare(names)), "vllm")
        vllm_config.quant_config = reader.from_config(copy.deepcopy(declare(names)))
        try:
            linears, moes = build(vllm_config)
        except ValueError:
            assert ours == ignore_lists.REFUSED, names
            continue
        layers = linears | {name: moe.routed_experts for name, moe in moes.items()}
        built = {
            name: ignore_lists.built_scheme(m)
            for name, m in layers.items()
            if not name.endswith(".gate")
        }
        assert ours == built, names
        outcomes.append(built)
    assert any(outcome != outcomes[0] for outcome in outcomes)


@pytest.mark.parametrize("name", BUILTIN_MODELS)
def test_each_built_in_model_can_be_served_on_dummy_weights(name, start):
    config = servable_config(name, "vllm") | {"num_hidden_layers": 4}
    _, moes = build(start(config))
    built = {formats_of(moe.routed_experts) for moe in moes.values()}
    listed = shard_of(Config(name, BUILTIN_MODELS[name])).experts
    assert built == {(shape.experts, shape.hidden, shape.format.bits) for shape in listed}
    assert listed.keys() == shard_of(Config(name, config)).experts.keys()


def formats_of(routed):
    """Return a layer's number of experts, their hidden size, and the bits in a value of theirs."""
    from rocm_moe_plugin.engines.vllm.layer_facts import values_name

    values, config = getattr(routed, values_name(routed, "w2")), routed.moe_config
    size = config.hidden_dim * config.intermediate_size_per_partition
    return len(values), config.hidden_dim_unpadded, round(8 * values[0].nbytes / size)
