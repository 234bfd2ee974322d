"""Routers with fused shared experts, against vLLM's own, on ROCm with aiter's double."""

from dataclasses import replace

import pytest
import torch

from rocm_moe_plugin.engines.planner import alone
from testing.launches import launches, triton_launches
from testing.machines import MI300X
from testing.oracles import assert_routes
from testing.racing import set_speeds
from testing.vllm_layers import (
    FUSED_SHARED,
    NO_AITER,
    backend,
    logits,
    make_experts,
    make_router,
    plan,
    route,
    said,
)

EXPERTS = 32
TOKENS = {"max_num_batched_tokens": 8, "max_model_len": 8}
GROUPED = {"use_grouped_topk": True, "num_expert_group": 8, "topk_group": 4}
both_classes = pytest.mark.parametrize("groups", [GROUPED, {}], ids=["grouped", "biased"])


@pytest.fixture
def start(rocm, shared_buffer, monkeypatch):
    """Return a function that gives `vllm` and the router of a real layer, with no plugin yet."""

    def run(groups, named="triton", shared=1, scales_output=False, **parallel):
        env = FUSED_SHARED | {"ROCM_MOE_ROUTER": named}
        vllm = rocm(MI300X, env, plug_in=False, **TOKENS, **parallel)
        from vllm.model_executor.layers.fused_moe import config

        shared_buffer()
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        options = {"n_shared_experts": shared, "routed_scaling_factor": 2.5, **groups}
        if vllm.release >= (0, 30):
            options["fuse_shared_experts"] = True
        if scales_output and hasattr(config, "RoutedScaleMode"):
            options["routed_scale_mode"] = config.RoutedScaleMode.OUTPUT
        elif scales_output:
            options["apply_routed_scale_to_output"] = True
        bias = torch.randn(EXPERTS, dtype=torch.float32) / 10
        options |= {"scoring_func": "sigmoid", "e_score_correction_bias": bias}
        return vllm, make_experts(vllm, EXPERTS, **options).router

    return run


def stock_and_ours(vllm, router, x):
    stock = [each.clone() for each in route(router, x)]  # vLLM may return its buffer
    vllm.plug_in()
    return stock, route(router, x)


def assert_same_picks(ours, stock, top_k=2):
    """The routed picks may come in any order. The shared columns must be equal to the bit."""
    for actual, expected in zip(ours, stock, strict=True):
        assert actual.dtype == expected.dtype
        assert torch.equal(actual[:, top_k:], expected[:, top_k:])
    actual, expected = (
        (weights.gather(1, ids.argsort(1)), ids.sort(1).values) for weights, ids in (ours, stock)
    )
    torch.testing.assert_close(actual, expected)


@both_classes
@pytest.mark.parametrize("named", ["triton", "aiter"])
@pytest.mark.parametrize(("shared", "scales_output"), [(1, False), (2, False), (1, True)])
def test_ids_and_weights_equal_vllms(shared, scales_output, named, groups, start):
    vllm, router = start(groups, named, shared, scales_output)
    stock, ours = stock_and_ours(vllm, router, logits(experts=EXPERTS))
    assert backend(router) == named and ours[1].shape == (5, 2 + shared)
    assert_same_picks(ours, stock)
    # Only the biased router makes up for the scale that the runner applies.
    assert ours[0][0, -1].item() == pytest.approx(0.4 if scales_output and not groups else 1)


@pytest.mark.parametrize("wrong", [{"shared_weight": 1.0}, {"shared_experts": 0}], ids=str)
def test_the_comparison_notices_a_wrong_shared_column(wrong, start, monkeypatch):
    vllm, router = start({}, scales_output=True)
    from rocm_moe_plugin.engines.vllm import router as hook

    right = hook.routing_of
    monkeypatch.setattr(hook, "routing_of", lambda *facts: replace(right(*facts), **wrong))
    stock, ours = stock_and_ours(vllm, router, logits(experts=EXPERTS))
    with pytest.raises(AssertionError):
        assert_same_picks(ours, stock)


@both_classes
def test_one_launch_writes_every_column(groups, start):
    (vllm, router), x = start(groups), logits(experts=EXPERTS)
    stock_and_ours(vllm, router, x)
    with triton_launches() as kernels, launches() as others:
        route(router, x)
    assert len(kernels) == 1 and set(others) <= {"set_", "copy_"}  # the interpreter's own


@pytest.mark.parametrize(
    ("groups", "skip_padding"), [(GROUPED, True), (GROUPED, False), ({}, False)], ids=str
)
def test_padding_rows_equal_vllms(groups, skip_padding, start):
    vllm, router = start(groups)
    if not hasattr(router, "masks_padding"):
        pytest.skip("this vLLM makes no promise about padding rows")
    from vllm.forward_context import get_forward_context, set_forward_context

    router.skip_padding = skip_padding
    with set_forward_context(None, vllm.config):
        get_forward_context().is_padding = torch.tensor([False, False, True])
        stock, ours = stock_and_ours(vllm, router, logits(3, experts=EXPERTS))
    assert_same_picks(ours, stock)
    assert (backend(router), ours[1][2, -1]) == ("triton", -1 if skip_padding else EXPERTS)


@both_classes
def test_vllms_router_stays_until_a_race_shows_ours_to_be_faster(groups, start, monkeypatch):
    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda tokens: 6 * tokens})
    (vllm, router), x = start(groups, named=""), logits(3, experts=EXPERTS)
    from rocm_moe_plugin.engines.vllm.router import plan_router

    stock = [each.clone() for each in route(router, x)]
    planner, race = vllm.plug_in().planner, ("router", torch.float32)
    assert plan_router(planner, router, EXPERTS, x.device, vllm.config, alone, race).backend == (
        "engine"
    )
    planner.race()
    for tokens, calls in (1, []), (3, ["biased_grouped_topk"]):
        vllm.aiter.calls.clear()
        assert_same_picks(route(router, x[:tokens]), [each[:tokens] for each in stock])
        assert vllm.aiter.calls == calls


def test_groups_that_aiter_would_misroute_go_to_triton_with_no_race(start):
    vllm, router = start(GROUPED | {"num_expert_group": 4, "topk_group": 2}, named="")
    vllm.plug_in()
    x, groups = logits(experts=EXPERTS), {"num_groups": 4, "topk_groups": 2}
    routed = [each[:, :2].contiguous() for each in route(router, x)]
    assert_routes(routed, x, router.e_score_correction_bias, 2, **groups, scale=2.5)
    assert backend(router) == "triton"


def test_under_expert_parallelism_vllm_deals_out_the_shared_expert(start):
    vllm, router = start(GROUPED, tp=2, rank=1, enable_expert_parallel=True)
    stock, ours = stock_and_ours(vllm, router, logits(2, experts=EXPERTS))
    assert_same_picks(ours, stock)
    assert ours[1][:, 2:].tolist() == [[33, 33], [32, 33]]  # 33 is no rank's
    assert backend(router) == "engine" and "expert parallelism" in said(router.rocm_moe_plan.entry)


def test_a_buffer_that_holds_other_weights_is_left_to_vllm(start):
    vllm, router = start(GROUPED)
    from vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe import aiter_topK_meta_data

    aiter_topK_meta_data[0][:, -1] = 0.5
    stock, ours = stock_and_ours(vllm, router, logits(experts=EXPERTS))
    assert_same_picks(ours, stock)
    assert backend(router) == "engine" and "buffer" in said(router.rocm_moe_plan.entry)


@pytest.mark.parametrize(
    ("env", "options", "reason"),
    [
        (NO_AITER, {}, "aiter's MoE is off"),
        (FUSED_SHARED, {"global_num_experts": 264}, "redundant"),
    ],
)
def test_other_columns_are_left_to_vllm(env, options, reason, rocm):
    rocm(MI300X, env)
    entry = plan(make_router(num_fused_shared_experts=1, **options))
    assert entry.backend == "engine" and reason in said(entry)
