"""The aiter and sgl_kernel routers, against their test doubles."""

from contextlib import nullcontext, suppress

import pytest
import torch

from rocm_moe_plugin import BackendUnavailableError, select_experts
from testing.launches import launches
from testing.machines import MI250X, MI355X
from testing.oracles import assert_routes

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
DEEPSEEK = {"num_groups": 8, "topk_groups": 4, "scale": 2.5}


def test_the_double_has_the_quirks_that_the_adapter_must_avoid(pretend):
    aiter = pretend(MI355X, cus=1)
    logits, bias = torch.randn(213, 256), torch.randn(256)

    def call(logits, bias, groups=8, kept=4):
        weights, ids = torch.empty(len(logits), 8), torch.empty(len(logits), 8, dtype=torch.int32)
        aiter.biased_grouped_topk(logits, bias, weights, ids, groups, kept, True, 2.5)
        return weights, ids

    assert_routes(call(logits[:9], bias), logits[:9], bias, 8, **DEEPSEEK)
    assert call(logits, bias)[0].sum(1).max() == pytest.approx(1.0)
    with pytest.raises(AssertionError):
        assert_routes(call(logits[:9].half(), bias), logits[:9].half(), bias, 8, **DEEPSEEK)
    with pytest.raises(AssertionError):
        assert_routes(
            call(logits[:9], bias, 4, 2),
            logits[:9],
            bias,
            8,
            num_groups=4,
            topk_groups=2,
            scale=2.5,
        )
    with pytest.raises(aiter.Abort):
        call(logits, bias, groups=16)


@pytest.mark.parametrize(
    ("logits_dtype", "bias_dtype", "casts"),
    [(F32, F32, 0), (BF16, BF16, 0), (BF16, F32, 1), (F32, BF16, 1), (F16, BF16, 2)],
)
def test_aiter_is_one_launch_and_the_casts_that_it_needs(logits_dtype, bias_dtype, casts, pretend):
    pretend(MI355X)
    logits, bias = torch.randn(9, 256).to(logits_dtype), torch.randn(256).to(bias_dtype)
    with launches() as seen:
        result = select_experts(logits, bias, 8, **DEEPSEEK, backend="aiter")
    assert seen == ["_to_copy"] * casts + ["biased_grouped_topk"]
    assert_routes(result, logits, bias, 8, **DEEPSEEK)


@pytest.mark.parametrize(
    "view", [lambda t: t[:, :64], lambda t: t[:, ::2], lambda t: t.flatten()[1:257].view(4, 64)]
)
@pytest.mark.parametrize("backend", ["aiter", "sgl_kernel"])
def test_strided_and_misaligned_inputs(view, backend, pretend):
    pretend(MI355X)
    logits, bias = view(torch.randn(4, 128)), torch.randn(128)[::2] / 10
    assert_routes(
        select_experts(logits, bias, 4, scale=2.0, backend=backend), logits, bias, 4, scale=2.0
    )


@pytest.mark.parametrize(
    ("experts", "options", "served"),
    [
        (64, {"num_groups": 2}, False),
        (64, {"num_groups": 4, "topk_groups": 2}, False),
        (64, {"num_groups": 4, "topk_groups": 4}, True),  # no group is dropped, so there are none
        (64, {"num_groups": 16, "topk_groups": 2}, False),
        (48, {"num_groups": 8, "topk_groups": 2}, False),
        (33, {}, True),
        (64, {"scoring": "softmax"}, False),
        (32, {"scoring": "softmax"}, True),
        (32, {"scoring": "softmax", "num_groups": 8, "topk_groups": 2}, False),
        (64, {"scoring": "sqrtsoftplus"}, True),
    ],
)
def test_what_aiter_would_get_wrong_is_refused(experts, options, served, pretend):
    aiter = pretend(MI355X)
    logits, bias = torch.randn(5, experts), torch.randn(experts) / 10
    with nullcontext() if served else pytest.raises(BackendUnavailableError):
        result = select_experts(logits, bias, 4, **options, backend="aiter")
        assert_routes(result, logits, bias, 4, **options)
    assert bool(aiter.calls) == served


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("scoring", ["softmax", "sqrtsoftplus"])
@pytest.mark.parametrize(
    ("logits_dtype", "bias_dtype", "casts"),
    [(BF16, None, 0), (BF16, F32, 0), (F32, BF16, 0), (F16, BF16, 1), (F32, F16, 1)],
)
def test_topk_gating_is_one_launch(logits_dtype, bias_dtype, casts, scoring, renormalize, pretend):
    pretend(MI355X)
    logits = torch.randn(9, 512).to(logits_dtype)
    bias = bias_dtype and (torch.randn(512) / 100).to(bias_dtype)
    options = {"scoring": scoring, "renormalize": renormalize, "scale": 1.5}
    with launches() as seen:
        result = select_experts(logits, bias, 10, **options, backend="aiter")
    assert seen == ["_to_copy"] * casts + ["topk_gating_fwd"]
    assert_routes(result, logits, bias, 10, **options)


@pytest.mark.parametrize(
    ("scoring", "experts", "tokens"),
    [
        ("softmax", 128, 1),
        ("softmax", 32, 1024),
        ("softmax", 160, 4096),
        ("sqrtsoftplus", 64, 4096),
    ],
)
def test_tied_experts_are_both_picked_where_topk_gating_would_lose_one(
    scoring, experts, tokens, pretend
):
    aiter = pretend(MI355X)
    logits = torch.linspace(-1, 1, experts).repeat(tokens, 1)
    logits[:, [3, 20]] = 2.0
    weights, ids = select_experts(logits[:1], None, 2, scoring=scoring)
    with suppress(BackendUnavailableError):  # aiter's is right, or refused
        assert (select_experts(logits, None, 2, scoring=scoring, backend="aiter")[1] == ids).all()
    weights, ids = weights.repeat(tokens, 1), ids.repeat(tokens, 1)
    assert (ids == torch.tensor([3, 20])).all()
    aiter.topk_gating(weights, ids, logits, score_func=scoring)
    assert (ids == torch.tensor([3, experts - 1])).all()


def test_an_aiter_whose_softmax_ignores_renormalising_is_refused(pretend, monkeypatch):
    aiter = pretend(MI355X)
    monkeypatch.delattr(aiter, "topk_gating_fwd")  # as before 0.1.20
    with pytest.raises(BackendUnavailableError, match="has no topk_gating_fwd"):
        select_experts(torch.randn(5, 32), None, 4, scoring="softmax", backend="aiter")
    assert not aiter.calls


def test_aiter_is_never_called_on_a_gpu_that_it_would_crash(pretend):
    aiter = pretend(MI250X)
    with pytest.raises(BackendUnavailableError, match="not gfx90a"):
        select_experts(torch.randn(5, 256), torch.randn(256), 8, **DEEPSEEK, backend="aiter")
    assert not aiter.calls


def test_unasked_no_vendors_router_runs_so_a_row_of_nans_gets_valid_ids(pretend):
    aiter = pretend(MI355X)
    logits = torch.randn(3, 256).index_fill(0, torch.tensor(1), torch.nan)
    _, ids = select_experts(logits, torch.randn(256), 8, **DEEPSEEK)
    assert all(len(set(row) & set(range(256))) == 8 for row in ids.tolist())
    assert not aiter.calls


def test_a_wrapper_in_sgl_kernel_does_not_prove_that_its_op_was_built(pretend):
    pretend(MI355X)
    with pytest.raises(BackendUnavailableError, match="has no moe_fused_gate"):
        select_experts(torch.randn(5, 256), torch.randn(256), 8, **DEEPSEEK, backend="sgl_kernel")
