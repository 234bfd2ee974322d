"""The fused block in the MoE modules of SGLang's own models, against those modules unfused."""

from dataclasses import replace

import pytest

from testing import expert_formats
from testing.checkpoints import TINY
from testing.launches import triton_launches
from testing.machines import MI300X
from testing.oracles import random_input, worst_row
from testing.racing import set_speeds
from testing.sglang.runner import RELEASE, fuse_shared_experts

from .test_experts import BLOCKS, REQUANTIZED_ERROR

SIZES = {"deepseek": replace(TINY, width=128), "minimax": replace(TINY, experts=8, width=128)}
SIZES["granite"] = SIZES["minimax"]
STACKED = replace(TINY, experts=256, top_k=2, width=128)  # SGLang stacks the shared expert


@pytest.fixture
def load(start, checkpoint):
    def run(family, size=None, tokens=4, options=None, quantization=None, **how):
        options = {"chunked_prefill_size": tokens} | (options or {})
        engine = start("router", "experts", "block", options=options, **how)
        model = engine.load(
            checkpoint(family, size=size or SIZES[family], quantization=quantization)
        )
        return engine, model.get_submodule(BLOCKS[family])

    return run


def launched(module, x):
    with triton_launches() as names:
        module(x.clone())
    return names


@pytest.mark.parametrize("family", SIZES)
def test_it_gives_the_unfused_modules_result(family, load):
    if family == "granite" and RELEASE < (1, 0):
        pytest.skip("an older SGLang may not load these experts")
    x = random_input(3, 256)
    unfused = load(family, ROCM_MOE_BLOCK="off")[1](x.clone())
    engine, module = load(family, compare=True)
    assert engine.entry(BLOCKS[family]).backend == "triton", engine.why(BLOCKS[family])
    assert worst_row(module(x.clone()), unfused) < REQUANTIZED_ERROR
    assert "gate_logits" in launched(module, x)


@pytest.mark.skipif(RELEASE < (1, 0), reason="`test_guest` has the formats of older releases")
@pytest.mark.parametrize("name", ["AWQ", "UNQUANTIZED", "TENSOR_FP8", "NVFP4"])
def test_it_takes_experts_in_other_formats(name, load, loaders_gpu_ops):
    how = {"quantization": getattr(expert_formats, name)}
    engine, module = load("granite", ROCM_MOE_BLOCK="off", **how)
    x = random_input(2, 256, dtype=engine.runner.model_config.dtype)
    unfused, (engine, module) = module(x.clone()), load("granite", **how)
    assert engine.entry(BLOCKS["granite"]).backend == "triton", engine.why(BLOCKS["granite"])
    assert worst_row(module(x.clone()), unfused) < REQUANTIZED_ERROR
    assert "gate_logits" in launched(module, x)


@pytest.mark.skipif(RELEASE < (1, 0), reason="the harness stacks it on SGLang 1.0 only")
@pytest.mark.parametrize("aiter", ["1", ""], ids=["aiter", "no aiter"])
def test_a_stacked_shared_expert_keeps_its_weight(aiter, load, monkeypatch):
    from sglang.srt.layers.moe.fused_moe_triton import layer

    fuse_shared_experts(monkeypatch, MI300X)
    monkeypatch.setattr(layer, "get_global_expert_location_metadata", lambda: None)  # is for 32
    x, how = random_input(2, 256), {"gpu": MI300X, "SGLANG_USE_AITER": aiter}
    unfused = load("deepseek", STACKED, ROCM_MOE_BLOCK="off", **how)[1](x.clone())
    engine, module = load("deepseek", STACKED, ROCM_MOE_BLOCK="triton", **how)
    assert engine.entry(BLOCKS["deepseek"]).shape == "gate, 257 experts of 256x128, top-3"
    assert worst_row(module(x.clone()), unfused) < REQUANTIZED_ERROR
    assert "gate_logits" in launched(module, x)


def test_with_aiter_on_it_takes_only_the_batches_that_it_wins(load, monkeypatch):
    engine, _ = load("minimax", gpu=MI300X, ROCM_MOE_AUTOTUNE="0")
    assert engine.why(BLOCKS["minimax"]).endswith("its experts are left to the engine")

    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda tokens: 6 * tokens})
    engine, module = load("minimax", tokens=2, gpu=MI300X, ROCM_MOE_STRICT="1")
    assert "triton beat the unfused block at M=1 (6 vs 10 us)" in engine.why(BLOCKS["minimax"])
    for tokens in 1, 2:
        engine.aiter.calls.clear()
        module(random_input(tokens, 256))
        assert bool(engine.aiter.calls) == (tokens == 2)


def test_it_races_the_winners_of_its_layers_races(load, monkeypatch):
    from rocm_moe_plugin.engines.plans import PLANS

    def speed(tokens):
        seen.append({key.partition("-")[0]: PLANS[key].at(1).backend for key in PLANS})
        return 10

    seen = []
    PLANS.clear()
    set_speeds(monkeypatch, {"engine": speed, "triton": lambda tokens: 5})
    load("minimax", tokens=1, gpu=MI300X)
    assert seen[0]["experts"] == "engine" and seen[-1]["experts"] == "triton"


def test_it_stands_aside_where_the_picks_are_recorded(load):
    engine, module = load("minimax", options={"enable_return_routed_experts": True})
    assert "--enable-return-routed-experts" in engine.why(BLOCKS["minimax"])
    assert "gate_logits" not in launched(module, random_input(1, 256))


@pytest.mark.parametrize("family", ["deepseek", "minimax"])
def test_a_block_that_differs_from_the_untouched_module_serves_no_batch(family, load, monkeypatch):
    from rocm_moe_plugin.forecast import fusion_rules

    rescaled = fusion_rules.rescaled  # our reference is then as wrong as our kernels
    monkeypatch.setattr(fusion_rules, "rescaled", lambda b, by, **how: rescaled(b, 2 * by, **how))
    engine, module = load(family, compare=True)
    assert engine.entry(BLOCKS[family]).backend == "engine"
    assert "differs from the unfused block" in engine.why(BLOCKS[family])
    assert "gate_logits" not in launched(module, random_input(1, 256))
