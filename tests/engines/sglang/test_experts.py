"""SGLang's own MoE blocks, with our experts in them."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from testing import oracles
from testing.machines import MI300X, MI355X
from testing.sglang.runner import RELEASE

BLOCKS = {
    "granite": "model.layers.0.block_sparse_moe",
    "minimax": "model.layers.1.block_sparse_moe",
    "deepseek": "model.layers.1.mlp",
}
PARTS = {"minimax": ("w1", "w3", "w2"), "deepseek": ("gate_proj", "up_proj", "down_proj")}
# The activation between the two GEMMs is FP8, and rounding it to bf16 first tips some values.
ROW_ERROR = 0.02
REQUANTIZED_ERROR = 0.08  # gfx942 and aiter round the activations to another FP8 grid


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


def random_picks(absent=True):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    ids = torch.rand(3, 32).topk(4).indices.int()
    if absent:
        ids[0, 1] = -1  # another rank's expert
    return StandardTopKOutput(torch.rand(3, 4), ids, None)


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
    monkeypatch.setattr(deepseek_v2, "_use_aiter", aiter)
    monkeypatch.setattr(block, "_forward_shared_experts", lambda *_, **__: None)
    x = oracles.random_input(3, 256)
    logits = torch.randn(3, 32)
    monkeypatch.setattr(block.gate, "forward", lambda *_, **__: logits)
    weights, ids, _ = oracles.route(logits, block.gate.e_score_correction_bias, 4, 8, 4, scale=2.5)
    expected = routed_sum(folder, "deepseek", x, weights, ids)
    assert oracles.worst_row(block.forward_normal(x), expected) < ROW_ERROR


@pytest.mark.parametrize("compiled", [False, True])
def test_the_routed_scale_is_ours_to_apply_unless_the_model_does(compiled, start, checkpoint):
    folder = checkpoint("minimax")
    model = start("experts", ROCM_MOE_EXPERTS="torch").load(folder)
    layer, picks = model.get_submodule(BLOCKS["minimax"]).experts, random_picks()
    layer.moe_runner_config.routed_scaling_factor = 2.5
    x = oracles.random_input(3, 256)
    expected = 2.5 * routed_sum(folder, "minimax", x, *picks[:2])

    def run(x):  # as MiniMax-M3 calls it, past the layer's own `forward`
        dispatched = layer.dispatcher.dispatch(x, picks)
        return layer.quant_method.apply(layer, dispatched).hidden_states

    y = (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)(x)
    assert oracles.worst_row(y, expected) < ROW_ERROR


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"activation": "relu2"}, "their activation is gated relu2"),
        ({"no_combine": True}, "the model sets no_combine"),
        ({"gemm1_clamp_limit": 7.0}, "the model clamps the gate after its SiLU"),
    ],
)
def test_experts_that_compute_anything_else_are_left_to_sglang(
    config, reason, start, checkpoint, experts_with
):
    experts_with(**config)
    engine = start("experts")
    layer = engine.load(checkpoint("minimax")).get_submodule(BLOCKS["minimax"]).experts
    assert engine.why(".experts") == f"engine; not the plugin: {reason}"
    assert "apply" not in vars(layer.quant_method)


@pytest.mark.skipif(RELEASE < (1, 0), reason="older releases do not mark what they shuffle")
@pytest.mark.parametrize("gpu", [MI300X, MI355X], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("mode", ["auto", "triton"])
def test_aiters_experts_stay_unless_ours_are_named_which_read_its_layout(
    mode, gpu, start, checkpoint
):
    engine, folder = start("experts", gpu=gpu, ROCM_MOE_EXPERTS=mode), checkpoint("minimax")
    layer = engine.load(folder).get_submodule(BLOCKS["minimax"]).experts
    x, picks = oracles.random_input(3, 256), random_picks(absent=False)
    engine.aiter.calls.clear()
    error = oracles.worst_row(layer(x, picks), routed_sum(folder, "minimax", x, *picks[:2]))
    assert layer.w13_weight.is_shuffled and error < REQUANTIZED_ERROR
    assert engine.entry(".experts").backend == ("engine" if mode == "auto" else "triton")
    assert ("fused_moe" in engine.aiter.calls) == (mode == "auto")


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

    from rocm_moe_plugin.engines.sglang import expert_formats

    request.addfinalizer(lambda: setattr(deepseek_v2.DeepseekV2MoE, "__name__", "DeepseekV2MoE"))
    deepseek_v2.DeepseekV2MoE.__name__ = block
    if refused == "layer":
        monkeypatch.setattr(expert_formats.formats, "TABLE", ())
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


def test_under_expert_parallelism_launches_are_sized_for_all_the_experts(start, checkpoint):
    from rocm_moe_plugin.engines.sglang import experts
    from rocm_moe_plugin.engines.sglang.model_load import ModelLoad
    from rocm_moe_plugin.experts import triton_backend

    folder = checkpoint("minimax")
    layer = start().load(folder).get_submodule(BLOCKS["minimax"]).experts
    layer.moe_runner_config.num_experts = 256
    engine = start("experts")
    entry = experts.plan_experts(ModelLoad(engine.planner, engine.runner), layer, "")
    assert entry.shape.startswith("32 of 256")
    x, picks = oracles.random_input(3, 256), random_picks()
    expected = routed_sum(folder, "minimax", x, *picks[:2])
    with mock.patch.object(
        triton_backend, "fused_experts", wraps=triton_backend.fused_experts
    ) as run:
        assert oracles.worst_row(layer(x, picks), expected) < ROW_ERROR
    assert len(run.call_args.args[6]) == 256  # the expert map
