"""SGLang's own MoE blocks, with our experts in them."""

import dataclasses
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from harness import oracles
from harness.machines import MI300X, MI355X
from sglang_harness.runner import RELEASE, why

BLOCKS = {"minimax": "model.layers.1.block_sparse_moe", "deepseek": "model.layers.1.mlp"}
PARTS = {"minimax": ("w1", "w3", "w2"), "deepseek": ("gate_proj", "up_proj", "down_proj")}
# The activation between the two GEMMs is FP8, and rounding it to bf16 first tips some values.
ROW_ERROR = 0.02


def routed_sum(folder, family, x, weights, ids):
    tensors = load_file(folder / "model.safetensors")

    def project(x, expert, part):
        name = f"{BLOCKS[family]}.experts.{expert}.{PARTS[family][part]}.weight"
        scale = tensors.get(f"{name}_scale_inv", tensors.get(f"{name}_scale"))
        return oracles.linear(x, tensors[name], scale).bfloat16().double()

    def mlp(x, expert):
        gate, up = project(x, expert, 0), project(x, expert, 1)
        return project(gate * gate.sigmoid() * up, expert, 2)

    return torch.cat(
        [
            sum(
                weight * mlp(row[None], pick)
                for weight, pick in zip(*picks, strict=True)
                if pick >= 0
            )
            for row, *picks in zip(x, weights.tolist(), ids.tolist(), strict=True)
        ]
    )


def random_picks():
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    ids = torch.rand(3, 32).topk(4).indices.int()
    ids[0, 1] = -1  # another rank's expert
    return StandardTopKOutput(torch.rand(3, 4), ids, None)


def direct_call(layer, x, picks, **config):
    """The arguments that SGLang's runner gives `fused_experts`."""
    return {
        "hidden_states": x,
        "w1": layer.w13_weight,
        "w2": layer.w2_weight,
        "topk_output": picks,
        "moe_runner_config": dataclasses.replace(layer.moe_runner_config, **config),
        "use_fp8_w8a8": True,
        "w1_scale": layer.w13_weight_scale_inv,
        "w2_scale": layer.w2_weight_scale_inv,
        "block_shape": [128, 128],
    }


@pytest.mark.parametrize(("compressed", "backend"), [(False, "triton"), (True, "torch")])
def test_a_layer_gives_the_routed_sum(compressed, backend, start, checkpoint):
    engine, folder = start("experts", ROCM_MOE_EXPERTS=backend), checkpoint("minimax", compressed)
    layer = engine.load(folder).get_submodule(BLOCKS["minimax"]).experts
    assert engine.entry(".experts").backend == backend
    x, picks = oracles.random_input(3, 256), random_picks()
    expected = routed_sum(folder, "minimax", x, *picks[:2])
    assert oracles.worst_row(layer(x, picks), expected) < ROW_ERROR


@pytest.mark.parametrize("aiter", [False, True])
def test_a_deepseek_block_applies_its_scale_once(aiter, start, checkpoint, monkeypatch):
    from sglang.srt.models import deepseek_v2

    switches = {"ROCM_MOE_ROUTER": "torch", "ROCM_MOE_LINEAR": "torch", "ROCM_MOE_EXPERTS": "torch"}
    engine = start("router", "linear", "experts", gpu=MI355X if aiter else None, **switches)
    folder = checkpoint("deepseek")
    block = engine.load(folder).get_submodule(BLOCKS["deepseek"])
    if aiter and RELEASE < (1, 0):
        assert "may shuffle their weights" in engine.why(".experts")
        return
    monkeypatch.setattr(deepseek_v2, "_use_aiter", aiter)
    monkeypatch.setattr(block, "_forward_shared_experts", lambda *_, **__: None)
    x = oracles.random_input(3, 256)
    logits = torch.randn(3, 32)
    monkeypatch.setattr(block.gate, "forward", lambda *_, **__: logits)
    weights, ids, _ = oracles.route(logits, block.gate.e_score_correction_bias, 4, 8, 4, scale=2.5)
    expected = routed_sum(folder, "deepseek", x, weights, ids)
    assert oracles.worst_row(block.forward_normal(x), expected) < ROW_ERROR


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_the_runners_settings_are_honoured(inplace, compiled, start, checkpoint):
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

    folder = checkpoint("minimax")
    model = start("experts", ROCM_MOE_EXPERTS="torch").load(folder)
    layer, picks = model.get_submodule(BLOCKS["minimax"]).experts, random_picks()
    x = oracles.random_input(3, 256)
    before = x.clone()
    call = direct_call(layer, x, picks, inplace=inplace, routed_scaling_factor=2.5)
    call["a1_q"], call["a1_scale"] = oracles.quantized(x, oracles.FN)

    def run():
        return fused_moe.fused_experts(**call)

    y = (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)()
    assert torch.equal(x, y if inplace else before)
    assert oracles.worst_row(y, 2.5 * routed_sum(folder, "minimax", before, *picks[:2])) < ROW_ERROR


@pytest.mark.parametrize(
    ("config", "arguments", "reason"),
    [
        ({"activation": "gelu"}, {}, "the model sets activation='gelu'"),
        ({"no_combine": True}, {}, "the model sets no_combine=True"),
        ({}, {"b2": torch.zeros(1)}, "it passes b2"),
        ({}, {"a1_scale": torch.ones(1)}, "it passes a1_scale"),
        ({}, {"w2_block_shape": [128, 64]}, "its blocks are not 128x128"),
    ],
)
def test_a_call_for_anything_else_is_handed_back_aloud(
    config, arguments, reason, start, checkpoint, caplog
):
    from rocm_moe_plugin.engines.sglang.experts import _fused_experts

    model = start("experts", ROCM_MOE_EXPERTS="torch").load(checkpoint("minimax"))
    layer = model.get_submodule(BLOCKS["minimax"]).experts
    call = direct_call(layer, oracles.random_input(3, 256), random_picks(), **config) | arguments
    assert _fused_experts(lambda **call: "SGLang's", **call) == "SGLang's"
    assert f"leaves a call of the experts to SGLang: {reason}" in caplog.text


def test_aiters_experts_are_left_to_sglang_even_when_ours_are_named(start, checkpoint, monkeypatch):
    from sglang.srt.layers.moe.utils import MoeRunnerBackend

    from rocm_moe_plugin.engines.sglang.experts import plan_experts, served

    block = start().load(checkpoint("minimax")).get_submodule(BLOCKS["minimax"])
    monkeypatch.setattr(block.experts.quant_method.runner, "runner_backend", MoeRunnerBackend.AITER)
    engine = start("experts", gpu=MI355X, ROCM_MOE_EXPERTS="triton")
    entry = plan_experts(engine.planner, engine.runner, block.experts)
    assert "SGLang runs them on aiter" in why(entry) and not served


def test_experts_that_sglang_has_tuned_are_left_to_it(start, checkpoint, monkeypatch):
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config as configs

    asked = []
    monkeypatch.setattr(configs, "get_moe_configs", lambda *key: asked.append(key) or {1: {}})
    engine = start("experts", gpu=MI300X, SGLANG_USE_AITER="")
    layer = engine.load(checkpoint("deepseek")).get_submodule(BLOCKS["deepseek"]).experts
    assert asked == [(32, 256, "fp8_w8a8", 128, 128)]
    assert engine.why(".experts").startswith("engine; not triton: the engine's kernel is tuned")
    assert "; repaired: SGLang would apply the routed scale twice" in engine.why(".experts")
    assert layer.quant_method.runner.config.routed_scaling_factor is None


@pytest.mark.parametrize("block", ["Glm4MoeLiteSparseMoeBlock", "Glm4MoeSparseMoeBlock", "Other"])
@pytest.mark.parametrize("refused", ["no", "layer", "option"])
def test_the_double_scale_is_repaired_whoever_runs_the_experts(
    block, refused, start, checkpoint, monkeypatch, request
):
    from sglang.srt.models import deepseek_v2

    from rocm_moe_plugin.engines.sglang import experts

    request.addfinalizer(lambda: setattr(deepseek_v2.DeepseekV2MoE, "__name__", "DeepseekV2MoE"))
    deepseek_v2.DeepseekV2MoE.__name__ = block
    if refused == "layer":
        monkeypatch.setattr(experts, "_is_block_fp8", lambda *_: False)
    engine = start("experts", options={"enable_lora": refused == "option"})
    layer = engine.load(checkpoint("deepseek")).get_submodule(BLOCKS["deepseek"]).experts
    assert (engine.entry(".experts").backend == "engine") == (refused != "no")
    factor = layer.quant_method.runner.config.routed_scaling_factor
    assert factor == (2.5 if block == "Other" else None)


def test_each_block_that_we_name_scales_in_sglangs_source(engine):
    from sglang.srt import models

    from rocm_moe_plugin.engines.sglang.experts import _SCALING_BLOCKS

    if RELEASE < (1, 0):
        pytest.skip("older releases lack some")
    sources = [path.read_text() for path in Path(models.__path__[0]).glob("*.py")]
    for name in _SCALING_BLOCKS:
        (source,) = [
            text.split(f"\nclass {name}(")[1] for text in sources if f"\nclass {name}(" in text
        ]
        body = source.partition("\nclass ")[0]
        assert re.search(
            r"not _is_cuda[^:]*:\s+\w+( \*= |\.mul_\()self.routed_scaling_factor", body
        )


def test_with_the_experts_off_the_double_scale_is_only_reported(start, checkpoint, caplog):
    engine = start()
    layer = engine.load(checkpoint("deepseek")).get_submodule(BLOCKS["deepseek"]).experts
    assert layer.quant_method.runner.config.routed_scaling_factor == 2.5
    assert "not repaired" in engine.why(".experts")
    assert "wrong results ahead, as ROCM_MOE_EXPERTS=off" in caplog.text


def test_a_positional_call_is_ours_too(start, checkpoint):
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

    folder = checkpoint("minimax")
    model = start("experts", ROCM_MOE_EXPERTS="torch").load(folder)
    x, picks = oracles.random_input(3, 256), random_picks()
    expected = routed_sum(folder, "minimax", x, *picks[:2])
    call = direct_call(model.get_submodule(BLOCKS["minimax"]).experts, x, picks)
    args = [call.pop(name) for name in list(call)[:5]]
    with mock.patch.object(fused_moe, "inplace_fused_experts", side_effect=AssertionError):
        assert oracles.worst_row(fused_moe.fused_experts(*args, **call), expected) < ROW_ERROR


def test_under_expert_parallelism_launches_are_sized_for_all_the_experts(start, checkpoint):
    from rocm_moe_plugin.engines.sglang import experts
    from rocm_moe_plugin.experts import triton_backend

    folder = checkpoint("minimax")
    layer = start().load(folder).get_submodule(BLOCKS["minimax"]).experts
    layer.moe_runner_config.num_experts = 256
    engine = start("experts")
    assert experts.plan_experts(engine.planner, engine.runner, layer).shape.startswith("32 of 256")
    x, picks = oracles.random_input(3, 256), random_picks()
    expected = routed_sum(folder, "minimax", x, *picks[:2])
    with mock.patch.object(
        triton_backend, "fused_experts", wraps=triton_backend.fused_experts
    ) as run:
        assert oracles.worst_row(layer(x, picks), expected) < ROW_ERROR
    assert len(run.call_args.args[6]) == 256  # the expert map
