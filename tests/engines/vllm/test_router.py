"""vLLM's real router classes on the ROCm platform, with aiter's double."""

import functools
import itertools
from contextlib import contextmanager

import pytest
import torch

from rocm_moe_plugin.engines.planner import alone
from rocm_moe_plugin.forecast.policy import ServerFacts
from rocm_moe_plugin.runtime.device import Device
from rocm_moe_plugin.topk.problem import Routing
from testing.launches import launches
from testing.machines import AMD, MI250X, MI300X, MI355X
from testing.oracles import assert_routes
from testing.vllm_layers import (
    AITER,
    DEEPSEEK,
    NO_AITER,
    backend,
    logits,
    make_router,
    plan,
    route,
    said,
)

MI455X = Device("MI455X", "gfx1250", 256, (7, 2))
UNBIASED_SOFTMAX = {"scoring_func": "softmax", "e_score_correction_bias": None}
both_classes = pytest.mark.parametrize("groups", [DEEPSEEK, {}], ids=["grouped", "ungrouped"])


@both_classes
@pytest.mark.parametrize("gpu", AMD.values(), ids=lambda gpu: gpu.name)
def test_what_runs_on_each_gpu(gpu, groups, rocm):
    rocm(gpu, max_num_batched_tokens=8, max_model_len=8)
    router, x = make_router(**groups, routed_scaling_factor=2.5), logits()
    assert_routes(route(router, x), x, router.e_score_correction_bias, 8, **groups, scale=2.5)
    assert backend(router) == ("aiter" if gpu.arch in ("gfx942", "gfx950") else "triton")


@pytest.mark.parametrize(
    ("scoring", "biased", "groups", "cls"),
    [
        ("softmax", False, {}, "FusedTopKRouter"),  # Qwen3, Granite
        ("sigmoid", False, {}, "FusedTopKRouter"),
        ("softmax", False, DEEPSEEK, "GroupedTopKRouter"),  # DeepSeek-V2
        ("softmax", True, {}, "FusedTopKBiasRouter"),
        ("sqrtsoftplus", True, {}, "FusedTopKBiasRouter"),  # DeepSeek-V4
    ],
)
def test_every_scoring_function_is_served(scoring, biased, groups, cls, rocm):
    rocm(MI250X, NO_AITER, max_num_batched_tokens=8, max_model_len=8)
    bias = torch.randn(64, dtype=torch.float32) / 100 if biased else None
    scale = 1.0 if cls == "FusedTopKRouter" else 2.5  # that class has no scale
    router = make_router(
        **groups,
        experts=64,
        global_num_experts=72,  # with redundant experts
        scoring_func=scoring,
        e_score_correction_bias=bias,
        routed_scaling_factor=scale,
    )
    x = logits(experts=64)
    assert_routes(route(router, x), x, bias, 8, **groups, scoring=scoring, scale=scale)
    assert (type(router).__name__, backend(router)) == (cls, "triton")


@pytest.mark.parametrize("env", [AITER, NO_AITER])
@pytest.mark.parametrize("scale", [1.0, 2.5])
def test_the_scale_is_the_routers_own(scale, env, rocm):
    """With aiter's MoE off, DeepSeek gives its router 1.0 and scales the layer's output."""
    rocm(env=env, max_num_batched_tokens=8, max_model_len=8)
    router = make_router(**DEEPSEEK, routed_scaling_factor=scale)
    assert route(router, logits())[0].sum(1).tolist() == pytest.approx([scale] * 5)
    router.routed_scaling_factor = 4.0
    assert route(router, logits())[0].sum(1).tolist() == pytest.approx([4.0] * 5)


@both_classes
def test_the_bias_is_read_at_each_call_and_never_rounded(groups, rocm):
    rocm()
    router, x = make_router(**groups), logits(dtype=torch.bfloat16)
    route(router, x)
    router.e_score_correction_bias.data = bias = 7 + torch.randn(256, dtype=torch.float32) / 20
    assert_routes(route(router, x), x, bias, 8, **groups)


def test_a_bias_that_vllm_has_rounded_is_reported(rocm):
    rocm()
    router = make_router(**DEEPSEEK, e_score_correction_bias=torch.zeros(256, dtype=torch.bfloat16))
    route(router, logits())
    assert "bias to bfloat16" in router.rocm_moe_plan.entry.notes[0]


@both_classes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_more_launches_than_stock(dtype, groups, rocm):
    vllm, x, counts = rocm(plug_in=False), logits(dtype=dtype), []
    for _ in ("stock", "ours"):
        router = make_router(**groups, routed_scaling_factor=2.5)
        with capturing(False):
            route(router, x)
            with launches() as seen:
                route(router, x)
        counts.append(len(seen))
        vllm.plug_in()
    assert counts[0] >= counts[1] == (1 if dtype == torch.float32 else 2)


@contextmanager
def capturing(answer):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: answer)
        yield


def test_vllms_one_token_kernel_is_kept_where_vllm_would_use_it(rocm):
    vllm = rocm()
    pytest.importorskip("vllm.model_executor.layers.fused_moe.router.rocm_sigmoid_bias_flat_topk")
    bias = 7 + torch.randn(256, dtype=torch.float32) / 20
    router, x = make_router(e_score_correction_bias=bias), logits(1, torch.bfloat16)
    for in_a_graph, calls in (False, ["biased_grouped_topk"]), (True, []):
        with capturing(in_a_graph):
            route(router, x)
            vllm.aiter.calls.clear()
            assert_routes(route(router, x), x, bias, 8)
        assert vllm.aiter.calls == calls


@pytest.mark.parametrize(
    ("experts", "options"),
    [(32, UNBIASED_SOFTMAX), (288, {}), (384, {}), (64, {"scoring_func": "sqrtsoftplus"})],
    ids=["softmax", "288 ungrouped", "384 ungrouped", "sqrtsoftplus"],
)
def test_aiters_router_is_not_brought_in_where_vllm_would_call_another(experts, options, rocm):
    vllm = rocm()
    from rocm_moe_plugin.engines.vllm.router import plan_router

    router, where = make_router(experts=experts, **options), torch.device("cpu")
    entry = plan_router(vllm.planner, router, experts, where, vllm.config, alone)
    assert entry.backend == "engine" and "row of NaNs" in dict(entry.passed_over)["aiter"]


def test_it_knows_when_vllm_invents_groups_for_aiter(rocm):
    rocm()
    from vllm.model_executor.layers.fused_moe.router import fused_topk_bias_router as module

    from rocm_moe_plugin.engines.vllm.policy import _invents_groups

    if not (stock := getattr(module, "_aiter_can_use_biased_grouped_topk", None)):
        pytest.skip("this vLLM sends them all there")
    for experts, top_k in itertools.product(range(8, 520, 8), (2, 4, 6, 8)):
        assert _invents_groups(Routing(experts, top_k)) == stock(experts, top_k), (experts, top_k)


@pytest.mark.parametrize(
    ("gpu", "named", "options", "expected"),
    [
        (MI355X, "", {"scoring_func": "sqrtsoftplus"}, "engine"),  # vLLM's Triton kernel
        (MI355X, "triton", {"scoring_func": "sqrtsoftplus"}, "triton"),
        (MI300X, "", {"scoring_func": "sqrtsoftplus"}, "engine"),
        (MI455X, "", DEEPSEEK, "engine"),  # aiter's, which we do not call on that GPU
        (MI300X, "", DEEPSEEK | UNBIASED_SOFTMAX, "engine"),  # aiter's grouped_topk
        (MI300X, "triton", DEEPSEEK | UNBIASED_SOFTMAX, "triton"),
    ],
)
def test_a_specialised_router_stays_unless_a_backend_is_named(gpu, named, options, expected, rocm):
    vllm = rocm(gpu, AITER | {"ROCM_MOE_ROUTER": named}, max_num_batched_tokens=8, max_model_len=8)
    if vllm.is_older and gpu is not MI300X:
        pytest.skip("this vLLM may not run that kernel on this GPU")
    from rocm_moe_plugin.engines.vllm.policy import POLICY
    from rocm_moe_plugin.engines.vllm.router import plan_router

    router, where, engines = make_router(**options), torch.device("cpu"), []
    router.top_k, plan = 6, vllm.planner.plan
    vllm.planner.plan = lambda *arguments: engines.append(arguments[1:3]) or plan(*arguments)
    assert plan_router(vllm.planner, router, 256, where, vllm.config, alone).backend == expected
    ((problem, kernel),) = engines
    host, settings = vllm.planner.host(where), vllm.planner.settings
    server = ServerFacts(host=host, settings=settings, environ=AITER, architecture="")
    assert POLICY.router(problem, server) == kernel


def test_redundant_experts_int64_ids_and_an_idle_rank(rocm):
    rocm()
    router, x = make_router(**DEEPSEEK, global_num_experts=288), logits()
    weights, ids = route(router, x, torch.int64)
    assert ids.dtype == torch.int64
    assert_routes((weights, ids.int()), x, router.e_score_correction_bias, 8, **DEEPSEEK)
    assert [tuple(t.shape) for t in route(router, logits(0))] == [(0, 8), (0, 8)]


@pytest.mark.parametrize(
    ("gpu", "env", "groups", "skip_padding", "masked"),
    [
        (MI250X, AITER, DEEPSEEK, False, True),
        (MI355X, NO_AITER, {}, False, True),
        (MI355X, AITER, DEEPSEEK, True, True),
        (MI355X, AITER, DEEPSEEK, False, False),  # aiter's experts would not take -1
    ],
)
def test_padding_rows(gpu, env, groups, skip_padding, masked, rocm):
    vllm = rocm(gpu, env, max_num_batched_tokens=8, max_model_len=8)
    from vllm.forward_context import get_forward_context, set_forward_context

    router, x = make_router(**groups), logits(3)
    if not hasattr(router, "masks_padding"):
        pytest.skip("this vLLM makes no promise about padding rows")
    router.skip_padding = skip_padding
    x[2] = torch.nan if masked else 0
    with set_forward_context(None, vllm.config):
        get_forward_context().is_padding = torch.tensor([False, False, True, True])
        weights, ids = route(router, x)
        assert (route(router, logits(6))[1] >= 0).all()  # gathered from several ranks: no mask
    assert router.masks_padding == masked
    assert_routes((weights[:2], ids[:2]), x[:2], router.e_score_correction_bias, 8, **groups)
    assert (ids[2].tolist() == [-1] * 8 and weights[2].tolist() == [0] * 8) == masked


def test_four_groups_go_to_triton_where_stock_would_misroute(rocm):
    rocm(max_num_batched_tokens=8, max_model_len=8)
    router, x = make_router(4, 2), logits()
    assert_routes(
        route(router, x), x, router.e_score_correction_bias, 8, num_groups=4, topk_groups=2
    )
    assert backend(router) == "triton"


@pytest.mark.parametrize(
    ("options", "attributes", "reason"),
    [
        ({}, {"_hash_indices_table": torch.zeros(4, 8)}, "table of token ids"),
        ({}, {"bias_vl": torch.zeros(256)}, "image tokens"),
        ({"num_groups": 7, "topk_groups": 2}, {}, "num_groups=7"),
    ],
)
def test_what_is_left_to_the_engine(options, attributes, reason, rocm, monkeypatch):
    vllm, stock_answer = rocm(plug_in=False), object()
    router = make_router(**options)
    vars(router).update(attributes)
    stock = functools.wraps(type(router)._compute_routing)(lambda *_, **__: stock_answer)
    monkeypatch.setattr(type(router), "_compute_routing", stock)
    vllm.plug_in()
    plan(router)
    assert router._compute_routing(None, logits(), None) is stock_answer
    assert backend(router) == "engine" and reason in said(router.rocm_moe_plan.entry)
