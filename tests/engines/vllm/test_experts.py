"""vLLM's real MoE layers on the ROCm platform."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch

from rocm_moe_plugin.engines.planner import StrictModeError
from testing import oracles
from testing.checkpoints import COMPRESSED_TENSORS, FP8, QUARK, model_config
from testing.machines import MI250X, MI300X, MI355X
from testing.oracles import random_input, random_picks, worst_row
from testing.vllm_layers import AITER, NO_AITER, load_experts, make_experts, said, warnings

FEW_TOKENS = {"max_num_batched_tokens": 4, "max_model_len": 4}


def entry(layer):
    from rocm_moe_plugin.engines.vllm.experts_choice import report_entry

    return report_entry(layer.routed_experts)


@pytest.mark.parametrize(
    ("gpu", "env", "quantization"),
    [
        (MI250X, AITER, FP8),
        (MI300X, NO_AITER, FP8),
        (MI355X, NO_AITER, COMPRESSED_TENSORS),
        (MI355X, NO_AITER, QUARK),
        (MI355X, AITER | {"ROCM_MOE_EXPERTS": "triton"}, FP8),
    ],
)
def test_our_kernels_serve_a_layer(gpu, env, quantization, rocm, workspace):
    vllm = rocm(gpu, env, quantization=quantization, **FEW_TOKENS)
    if gpu is MI250X and vllm.is_older:
        pytest.skip("this vLLM itself refuses an MI250 with aiter on")
    if quantization is QUARK and vllm.is_older:
        pytest.skip("this vLLM may not load Quark's block-FP8 experts")
    layer = make_experts(vllm)
    assert entry(layer).backend == "triton"
    workspace()
    routed, x, (weights, ids) = layer.routed_experts, random_input(3, 256), random_picks(3, 4, 2)
    ids[1, 0] = -1
    raw = load_experts(layer)
    y = routed.quant_method.apply(routed, x, weights, ids.long(), None, None)
    expected = oracles.experts(x, *raw, weights, ids, routed.w2_weight.dtype)
    assert worst_row(y, expected) < 2 * oracles.ROW_ERROR[y.dtype]  # each pick, then their sum


def test_equal_layers_share_one_class_and_survive_a_new_config(rocm, workspace):
    """Elastic expert parallelism rebuilds a layer's experts around a copy of its config."""
    vllm = rocm(MI355X, NO_AITER, **FEW_TOKENS)
    first, second = (make_experts(vllm).routed_experts for _ in range(2))
    assert first.quant_method.experts_cls is second.quant_method.experts_cls
    workspace()
    first.quant_method.moe = dataclasses.replace(first.quant_method.moe)
    x, (weights, ids) = random_input(3, 256), random_picks(3, 4, 2)
    raw = load_experts(SimpleNamespace(routed_experts=first))
    y = first.quant_method.apply(first, x, weights, ids, None, None)
    assert worst_row(y, oracles.experts(x, *raw, weights, ids)) < 2 * oracles.ROW_ERROR[y.dtype]


def test_experts_that_vllm_quantises_as_it_loads_are_ours(rocm):
    config = model_config("deepseek", quantization=None)
    del config["quantization_config"]
    vllm = rocm(MI355X, NO_AITER, model=config, online="fp8_per_block", **FEW_TOKENS)
    assert entry(make_experts(vllm)).backend == "triton"


def test_the_engines_aiter_experts_are_left_alone(rocm):
    found = entry(make_experts(rocm(**FEW_TOKENS)))
    assert found.backend == "engine" and "aiter" in said(found)


def test_a_tuned_engine_kernel_is_left_alone(rocm, monkeypatch):
    vllm = rocm(MI300X, NO_AITER, **FEW_TOKENS)
    monkeypatch.setattr(
        "rocm_moe_plugin.engines.vllm.experts_choice.get_moe_configs", lambda *_: {1: {}}
    )
    found = entry(make_experts(vllm))
    assert "tuned for this GPU" in said(found) and found.notes == ("runs TritonExperts",)


@pytest.mark.parametrize(
    ("engine", "layer", "reason"),
    [
        ({}, {"activation": "swiglustep"}, "this swiglustep activation"),
        ({}, {"swiglu_alpha": 1.5}, "this silu activation"),
        ({"enable_lora": True}, {}, "LoRA"),
        ({"moe_backend": "triton"}, {}, "--moe-backend triton"),
    ],
)
def test_what_we_do_not_cover_stays_with_the_engine(engine, layer, reason, rocm):
    built = make_experts(rocm(MI355X, NO_AITER, **engine, **FEW_TOKENS), **layer)
    assert built.routed_experts.quant_method.experts_cls.__name__ == "TritonExperts"
    assert entry(built).backend == "engine" and reason in said(entry(built))


def test_other_block_sizes_stay_with_the_engine(rocm):
    """vLLM announces them as 128x128 while it chooses a class."""
    smaller = json.loads(json.dumps(COMPRESSED_TENSORS).replace("128", "64"))
    layer = make_experts(rocm(MI355X, NO_AITER, quantization=smaller, **FEW_TOKENS))
    layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
    assert entry(layer).backend == "engine" and "128x128" in said(entry(layer))


def test_a_batched_format_stays_with_the_engine(rocm):
    vllm = rocm(MI355X, NO_AITER, **FEW_TOKENS)
    from vllm.model_executor.layers.fused_moe.experts.fused_batched_moe import BatchedTritonExperts

    from rocm_moe_plugin.engines.vllm.loaded_experts import config_refusal

    layer = make_experts(vllm)
    assert "batched" in config_refusal(layer.moe_config, BatchedTritonExperts)


@pytest.fixture
def lose_a_pick(monkeypatch):
    from rocm_moe_plugin.experts import triton_backend

    right = triton_backend.fused_experts

    def wrong(x, x_scale, w13, w2, weights, *rest, **options):
        right(x, x_scale, w13, w2, weights * torch.tensor([1, len(x) < 3]), *rest, **options)

    monkeypatch.setattr(triton_backend, "fused_experts", wrong)


def test_a_failed_self_check_gives_the_layer_back(rocm, lose_a_pick, caplog):
    vllm = rocm(MI355X, NO_AITER, **FEW_TOKENS)
    for layer in make_experts(vllm), make_experts(vllm):
        assert layer.routed_experts.quant_method.experts_cls.__name__ == "TritonExperts"
        assert "failed the self-check" in said(entry(layer))
    (warning,) = warnings(caplog)
    assert "passing over triton for 4 experts of 256x128" in warning


def test_strict_stops_on_a_failed_self_check(rocm, lose_a_pick):
    with pytest.raises(StrictModeError, match="worst row"):
        make_experts(rocm(MI355X, NO_AITER | {"ROCM_MOE_STRICT": "1"}, **FEW_TOKENS))


def test_it_can_be_switched_off(rocm):
    layer = make_experts(rocm(MI355X, NO_AITER | {"ROCM_MOE_EXPERTS": "off"}, **FEW_TOKENS))
    assert layer.routed_experts.quant_method.experts_cls.__name__ == "TritonExperts"


def test_a_model_that_builds_the_quantisation_method_itself_keeps_its_experts(rocm):
    vllm = rocm(MI355X, NO_AITER, **FEW_TOKENS)
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    class OwnMethod(RoutedExperts):
        def _get_quant_method(self, prefix, quant_config, moe_config):
            return quant_config.get_quant_method(self, prefix)

    found = entry(make_experts(vllm, routed_experts_cls=OwnMethod))
    assert found.backend == "engine" and "builds their quantisation method" in said(found)
