"""The start-up race on SGLang's own loaded layers, with kernels whose speed the test sets."""

from dataclasses import replace

import pytest
import torch

from testing import oracles
from testing.checkpoints import TINY, model_config, write_checkpoint, write_config
from testing.expert_formats import INT4
from testing.machines import MI300X, MI355X
from testing.racing import set_speeds
from testing.sglang.runner import RELEASE

from . import test_formats
from .test_experts import REQUANTIZED_ERROR, routed_sum
from .test_linear import O_PROJ, stored

shuffles_linears = pytest.mark.skipif(RELEASE < (1, 0), reason="older ones do so on other terms")
GPUS = pytest.mark.parametrize("gpu", [MI300X, MI355X], ids=lambda gpu: gpu.name)
SIZE = replace(TINY, experts=8, top_k=2, width=128)
MOE = "model.layers.1.block_sparse_moe"
UP_TO_16 = {"engine": lambda tokens: 10.0, "triton": lambda tokens: 5.0 if tokens <= 16 else 20.0}
UP_TO_1 = {"engine": lambda tokens: 10.0, "triton": lambda tokens: 5.0 if tokens == 1 else 20.0}
TOO_CLOSE = {"engine": lambda tokens: 10.0, "triton": lambda tokens: 9.8}


@pytest.fixture
def race(start, checkpoint, monkeypatch):
    def load(operator, gpu, speeds, tokens, folder=None):
        set_speeds(monkeypatch, speeds)
        engine = start(
            operator, gpu=gpu, options={"chunked_prefill_size": tokens}, ROCM_MOE_STRICT="1"
        )
        folder = folder or checkpoint("minimax", size=SIZE)
        return engine, engine.load(folder), folder

    return load


def on_aiter(engine, call):
    """Return a call's result, and whether it reached aiter."""
    engine.aiter.calls.clear()
    return call(), bool(engine.aiter.calls)


def picks(tokens):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    return StandardTopKOutput(torch.rand(tokens, 2), torch.rand(tokens, 8).topk(2)[1].int(), None)


@GPUS
@pytest.mark.parametrize("compiled", [False, True])
def test_few_tokens_go_to_our_experts_and_more_to_aiters(compiled, gpu, race):
    engine, model, folder = race("experts", gpu, UP_TO_1, 2)
    layer = model.get_submodule(MOE).experts
    assert "triton beat aiter's experts at M=1 (5 vs 10 us)" in engine.why(".experts")

    def run(x, routed):
        return layer.run_moe_core(layer.dispatcher.dispatch(x, routed)).hidden_states

    run = torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run
    for tokens in (1, 2):
        x, routed = oracles.random_input(tokens, 256), picks(tokens)
        y, aiter = on_aiter(engine, lambda: run(x, routed))  # noqa: B023
        expected = routed_sum(folder, "minimax", x, *routed[:2])
        assert oracles.worst_row(y, expected) < REQUANTIZED_ERROR and aiter == (tokens > 1)


@shuffles_linears
@pytest.mark.parametrize(  # Qwen is not on the allow-list
    ("family", "gpu"), [("minimax", MI300X), ("qwen", MI355X)], ids=["MI300X", "MI355X"]
)
def test_decode_goes_to_our_linear_and_prefill_to_aiters(family, gpu, race, checkpoint):
    engine, model, folder = race("linear", gpu, UP_TO_16, 32, checkpoint(family, size=SIZE))
    layer = model.get_submodule(O_PROJ)
    assert layer.weight.is_shuffled and "triton beat aiter_w8a8" in engine.why("o_proj")
    for apply in (layer, torch.compile(layer, backend="aot_eager", dynamic=True)):
        for tokens in (3, 17):
            x = oracles.random_input(tokens, 256)
            (y, _), aiter = on_aiter(engine, lambda: apply(x))  # noqa: B023
            expected = x.double() @ oracles.dequantized(*stored(folder), 128).T
            assert oracles.worst_row(y, expected) < 0.05 and aiter == (tokens > 16)


@shuffles_linears
def test_sglang_reloads_a_weight_that_it_shares_with_us(race, checkpoint):
    engine, model, _ = race("linear", MI355X, UP_TO_16, 16)
    new = checkpoint("minimax", size=SIZE, seed=1)
    assert engine.updater.update_weights_from_disk(str(new), "auto")[0]
    x = oracles.random_input(3, 256)
    (y, _), aiter = on_aiter(engine, lambda: model.get_submodule(O_PROJ)(x))
    expected = x.double() @ oracles.dequantized(*stored(new), 128).T
    assert oracles.worst_row(y, expected) < 0.05 and not aiter


@GPUS
def test_a_few_tokens_go_to_our_router_and_more_to_sglangs(gpu, race, checkpoint):
    from sglang.srt.layers.moe.topk import select_experts

    engine, model, _ = race("router", gpu, UP_TO_1, 8, checkpoint("deepseek"))
    config = model.get_submodule("model.layers.1.mlp.topk").topk_config
    for tokens in (1, 5):
        logits = torch.randn(tokens, 32)
        routed, aiter = on_aiter(engine, lambda: select_experts(logits, logits, config))  # noqa: B023
        groups = {"num_groups": 8, "topk_groups": 4, "scale": 2.5}
        oracles.assert_routes(routed[:2], logits, config.correction_bias.data, 4, **groups)
        assert aiter == (tokens > 1)


@pytest.mark.parametrize(("host_us", "backend"), [(0.0, "triton"), (30.0, "engine")])
def test_eager_calls_stay_with_sglang_if_launching_ours_costs_the_gain(host_us, backend, race):
    speeds = {"engine": lambda m: 10.0, "triton": lambda m: 5.0, ("triton", "host"): host_us}
    engine, _, _ = race("linear", MI300X, speeds, 8)
    entry = engine.entry("o_proj")
    assert (entry.batches[0].backend, entry.eager_batches[0].backend) == ("triton", backend)


@pytest.mark.parametrize(("operator", "layer"), [("experts", ".experts"), ("linear", "o_proj")])
def test_aiter_stays_unless_it_is_beaten_by_three_percent(operator, layer, race):
    engine, _, _ = race(operator, MI300X, TOO_CLOSE, 1)
    assert engine.why(layer).startswith("engine; ") and "not 3% faster" in engine.why(layer)


@pytest.mark.skipif(RELEASE < (1, 0), reason="the harness runs its Triton kernel from 1.0 on")
def test_int4_races_sglangs_triton_experts_on_the_same_bytes(race, sglangs_triton, tmp_path):
    folder = write_checkpoint(tmp_path / "model", "qwen", SIZE, INT4)
    # Triton's interpreter has no bf16 product, which SGLang's kernel would ask for.
    write_config(folder, model_config("qwen", SIZE, INT4) | {"torch_dtype": "float16"})
    engine, model, _ = race("experts", MI300X, UP_TO_1, 2, folder)
    assert "SGLang's Triton experts keeps M=2" in engine.why(".experts")
    layer = model.get_submodule(test_formats.MOE)
    assert test_formats.error(layer, folder, dtype=torch.float16) < test_formats.FOUR_BIT_ERROR
