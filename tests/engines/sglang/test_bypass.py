"""In a pass whose batch is SGLang's, its real layers run none of our code between the two ends."""

import functools
from dataclasses import replace

import pytest
import torch

from testing.launches import our_functions, triton_runs
from testing.machines import MI300X
from testing.oracles import random_input
from testing.racing import set_speeds
from testing.sglang.runner import RELEASE

from .test_race import SIZE, TOO_CLOSE, UP_TO_1, picks

BYPASSED = [True, False, False, True]
pytestmark = pytest.mark.skipif(RELEASE < (1, 0), reason="older ones share fewer weights with us")


@pytest.fixture
def load(start, checkpoint, monkeypatch):
    def run(operators, path, speeds=UP_TO_1, family="minimax", **switches):
        set_speeds(monkeypatch, speeds)
        options = {"chunked_prefill_size": 2}
        engine = start(*operators, gpu=MI300X, options=options, ROCM_MOE_STRICT="1", **switches)
        model = engine.load(checkpoint(family, size=replace(SIZE, layers=4)))
        return [layer.get_submodule(path) for layer in model.model.layers]

    return run


def one_pass(layers, call, tokens):
    """Return, by layer, the functions of ours that ran, and whether a kernel of ours did."""
    ran = []
    for layer in layers:
        with our_functions() as functions, triton_runs() as kernels:
            call(layer, tokens)
        ran.append((functions, bool(kernels)))
    return ran


def assert_bypassed(layers, call):
    for tokens, looks_up in (1, [True] * 4), (2, BYPASSED), (1, [True] * 4):
        ran = [(bool(functions), ours) for functions, ours in one_pass(layers, call, tokens)]
        assert ran == [(each, tokens == 1) for each in looks_up]


def route(layer, tokens):
    layer(random_input(tokens, 256), torch.randn(tokens, 8))


@pytest.mark.parametrize(
    "release", [{}, {"ROCM_MOE_ENGINE_VERSION": "9.9"}], ids=["known", "guest"]
)
def test_linears(release, load, engine, monkeypatch):
    for hook in engine.hooks("linear") if release else ():  # a guest has none
        monkeypatch.setattr(hook, "active", False)
    layers = load(["linear"], "self_attn.o_proj", **release)
    assert_bypassed(layers, lambda layer, tokens: layer(random_input(tokens, 256)))


def test_experts(load):
    def call(layer, tokens):
        layer.run_moe_core(layer.dispatcher.dispatch(random_input(tokens, 256), picks(tokens)))

    assert_bypassed(load(["experts"], "block_sparse_moe.experts"), call)


def test_routers(load):
    assert_bypassed(load(["router"], "block_sparse_moe.topk"), route)


def test_another_plugins_wrapper_round_a_gate_stays(load, monkeypatch):
    from sglang.srt.layers.moe import topk

    load(["router"], "block_sparse_moe.topk")  # so that the gates are hooked
    gate, calls = topk.fused_topk_native, []
    theirs = functools.wraps(gate)(lambda **call: calls.append(call) or gate(**call))
    monkeypatch.setattr(topk, "fused_topk_native", theirs)
    layers = load(["router"], "block_sparse_moe.topk")
    calls.clear()
    one_pass(layers, route, 2)
    assert len(calls) == 4


def test_routers_that_lose_every_batch_have_no_hook_until_a_later_model_wins(load):
    lost = load(["router"], "block_sparse_moe.topk", TOO_CLOSE)
    assert one_pass(lost, route, 1) == [([], False)] * 4
    assert_bypassed(load(["router"], "block_sparse_moe.topk"), route)


def test_blocks(load):
    layers = load(["router", "experts", "block"], "block_sparse_moe")
    x = random_input(2, 256)
    for tokens in 1, 2, 1:
        ran = one_pass(layers, lambda layer, m: layer(x[:m].clone()), tokens)
        assert [ours for _, ours in ran] == [tokens == 1] * 4
        if tokens == 2:  # what is left reads no plan
            assert [functions for functions, _ in ran[1:3]] == [["_experts"]] * 2
