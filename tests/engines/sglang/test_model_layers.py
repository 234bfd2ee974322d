"""The layers that the commands read from a `config.json`, against those that SGLang builds."""

import itertools
import re
import sys
from unittest import mock

import pytest
import torch

from rocm_moe_plugin.models.builtin import BUILTIN_MODELS
from rocm_moe_plugin.models.servable import servable_config
from testing import ignore_lists
from testing.checkpoints import write_config
from testing.families import ARCHITECTURES, family_config, listed_layers, local_name
from testing.sglang.runner import RELEASE

pytestmark = pytest.mark.skipif(RELEASE < (1, 0), reason="the records follow the newest SGLang")
NOT_IN_SGLANG = {"MiniMaxM3SparseForCausalLM"}  # it has a config class only for the multimodal one


@pytest.fixture
def build(engine, tmp_path, monkeypatch):
    """`build(config)` returns the language model's linears, experts and routers."""
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.linear import LinearBase
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.model_loader import loader
    from sglang.srt.utils.device import get_device

    folders = (tmp_path / str(number) for number in itertools.count())  # SGLang caches by path

    def build(config):
        folder, load = str(write_config(next(folders), config)), engine.runner.load_config
        model_config = ModelConfig.from_server_args(engine.runner.server_args, folder)
        quant_config = loader._get_quantization_config(model_config, load)
        for name, module in list(sys.modules.items()):
            if name.startswith("sglang.") and vars(module).get("get_device") is get_device:
                monkeypatch.setattr(module, "get_device", lambda *_: "meta")
        with torch.device("meta"), loader.set_default_torch_dtype(torch.bfloat16):
            modules = dict(
                loader._initialize_model(model_config, load, quant_config).named_modules()
            )
        named = {as_listed(name): module for name, module in modules.items()}
        named.pop(None)
        linears = {name: m for name, m in named.items() if isinstance(m, LinearBase)}
        experts = {name: m for name, m in named.items() if isinstance(m, FusedMoE)}
        return linears, experts, {name: named[name.replace("experts", "topk")] for name in experts}

    for name in "Stream", "Event":
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    quark = "sglang.srt.layers.quantization.quark.quark.QuarkConfig"
    monkeypatch.setattr(f"{quark}._check_scheme_supported", lambda *_, **__: True)  # by the GPU
    engine.restart({f"ROCM_MOE_{name}": "off" for name in ("ROUTER", "LINEAR", "EXPERTS")})
    return build


def as_listed(name):
    """Return `local_name` in one spelling: a module's path is not always its prefix."""
    if name := local_name(name):
        name = re.sub(r"^(\d+)\.(qkv_proj|o_proj)", r"\1.self_attn.\2", name)
        return name.replace("block_sparse_moe", "mlp")
    return None


@pytest.mark.parametrize("architecture", sorted(set(ARCHITECTURES) - NOT_IN_SGLANG))
def test_each_family(architecture, build):
    config = family_config(architecture)
    (linears, experts, routers), shard = build(config), listed_layers(config, "sglang")[0]
    assert {
        as_listed(name): (*shape, name in shard.biased)
        for shape, names in shard.linears.items()
        for name in names
    } == {
        name: (*linear.weight.shape, linear.bias is not None)
        for name, linear in linears.items()
        if ignore_lists.built_scheme(linear) == "block"
        and (shard.config.family.attention or "attn." not in name)
    }
    assert {
        as_listed(name): (shape.experts, shape.hidden, shape.width, shape.has_bias)
        for shape, names in shard.experts.items()
        for name in names
    } == {
        name: (m.num_local_experts, m.hidden_size, m.intermediate_size_per_partition, m.with_bias)
        for name, m in experts.items()
    }
    assert {
        as_listed(name): (r.top_k, r.topk_groups / r.num_groups, r.renormalize, r.has_bias)
        for r, names in shard.routers.items()
        for name in names
    } == {
        name: (c.top_k, (c.topk_group or 1) / (c.num_expert_group or 1), c.renormalize, has_bias)
        for name, router in routers.items()
        if (c := getattr(router, "topk_config", None))  # a hash layer has none
        if not shard.config.family.own_router
        for has_bias in [c.correction_bias is not None]
    }


@pytest.mark.parametrize("architecture", ["DeepseekV3ForCausalLM", "Qwen3MoeForCausalLM"])
@pytest.mark.parametrize("kind", ignore_lists.KINDS)
def test_layers_are_named_as_sglang_matches_them(kind, architecture, build):
    outcomes = []
    for names in ignore_lists.LISTS:
        config = family_config(architecture, ignore_lists.KINDS[kind](names))
        ours = ignore_lists.listed_schemes(config, "sglang")
        try:
            linears, experts, _ = build(config)
        except ValueError:
            assert ours == ignore_lists.REFUSED, names
            continue
        except AttributeError:  # it trips over a shared expert of which one linear is ignored
            assert ours["3.mlp.shared_experts.down_proj"] == "none", names
            continue
        except AssertionError:  # or whose two linears have different scales
            shared = {ours[f"3.mlp.shared_experts.{part}_proj"] for part in ("gate_up", "down")}
            assert shared == {"block", "other"}, names
            continue
        layers = {name: m for name, m in (linears | experts).items() if not name.endswith(".gate")}
        outcomes.append({name: ignore_lists.built_scheme(m) for name, m in layers.items()})
        assert ours == outcomes[-1], names
    assert kind == "fp8, two lists" or any(outcome != outcomes[0] for outcome in outcomes)


@pytest.mark.parametrize("name", BUILTIN_MODELS)
def test_each_built_in_model_can_be_served_on_dummy_weights(name, build):
    config = servable_config(name, "sglang")
    config |= {} if "linear_attn_config" in config else {"num_hidden_layers": 4}
    (listed,) = listed_layers(BUILTIN_MODELS[name], "sglang")[0].experts
    built = build(config)[1]
    assert built
    for experts in built.values():
        values = next(p for n, p in experts.named_parameters() if n.startswith("w2_weight"))
        bits = 8 * values[0].nbytes / (listed.hidden * listed.width)
        assert round(bits) == listed.format.bits
