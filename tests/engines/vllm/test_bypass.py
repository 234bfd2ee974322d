"""In a pass whose batch is vLLM's, its real layers run none of our code between the two ends."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from rocm_moe_plugin.engines import bypass
from testing.checkpoints import TINY, model_config
from testing.launches import our_functions, triton_runs
from testing.machines import MI300X
from testing.oracles import random_input, random_picks
from testing.racing import set_speeds
from testing.vllm_layers import AITER, assert_answers, load_experts, logits, make_experts

from .test_race import OURS_FOR_ONE_TOKEN, TOKENS, finish_start_up

MODEL = model_config("deepseek", replace(TINY, layers=4))
BYPASSED = [True, False, False, True]
guests = pytest.mark.parametrize(
    "release", [{}, {"ROCM_MOE_ENGINE_VERSION": "0.99"}], ids=["known", "guest"]
)


@pytest.fixture
def start(rocm, workspace, aiter_experts, monkeypatch):
    def run(switches, build):
        set_speeds(monkeypatch, OURS_FOR_ONE_TOKEN)
        vllm = rocm(MI300X, AITER | switches, model=MODEL, **TOKENS)
        if "ROCM_MOE_ENGINE_VERSION" in switches and vllm.release < (0, 36):
            pytest.skip("a guest lacks the workarounds for this vLLM")
        workspace()
        aiter_experts()
        layers = [build(vllm, number) for number in range(4)]
        finish_start_up(vllm, *layers)
        bypass.link(torch.nn.ModuleDict({"layers": torch.nn.ModuleList(layers)}))
        return layers

    return run


def assert_bypassed(layers, call):
    for tokens, looks_up in (1, [True] * 4), (3, BYPASSED), (1, [True] * 4):
        ran = []
        for layer in layers:
            with our_functions() as functions, triton_runs() as kernels:
                call(layer, tokens)
            ran.append((bool(functions), bool(kernels)))
        assert ran == [(each, tokens == 1) for each in looks_up]


def loaded_experts(vllm, _):
    load_experts(layer := make_experts(vllm))
    return layer


@guests
def test_linears(release, start):
    layers = start(release, lambda vllm, i: vllm.linear(f"model.layers.{i}.self_attn.o_proj"))
    assert_bypassed(layers, lambda layer, tokens: layer(random_input(tokens, 384)))
    for layer in layers:
        assert_answers(layer, 3)


@guests
def test_experts(release, start):
    def call(layer, tokens):
        layer.routed_experts.forward_modular(random_input(tokens, 256), *random_picks(tokens, 4, 2))

    assert_bypassed(start(release | {"ROCM_MOE_ROUTER": "off"}, loaded_experts), call)


def test_routers(start, monkeypatch):
    def fused_topk(gating_output, topk, renormalize, **_):
        weights, ids = gating_output.softmax(-1).topk(topk)
        return weights / weights.sum(-1, keepdim=True), ids.int(), None

    def call(layer, tokens):
        layer.router.select_experts(random_input(tokens, 256), logits(tokens, experts=4))

    module = "vllm.model_executor.layers.fused_moe.router.fused_topk_router"
    monkeypatch.setattr(f"{module}.fused_topk", mock.Mock(side_effect=fused_topk))
    assert_bypassed(start({"ROCM_MOE_EXPERTS": "off"}, loaded_experts), call)
