"""Routing faults that users of vLLM, SGLang and aiter have hit, on every backend that has a say."""

import dataclasses

import pytest
import torch

from rocm_moe_plugin import BackendUnavailableError, select_experts
from testing.machines import MI300X, MI355X
from testing.oracles import DEVICE

ours = pytest.mark.parametrize("backend", ["triton", "torch"], indirect=True)


@pytest.fixture(params=["triton", "torch", "aiter"])
def backend(request, monkeypatch):
    if request.param == "aiter":
        request.getfixturevalue("pretend")(MI355X)
    return request.param


def by_id(weights, ids):
    return dict(zip(ids.tolist(), weights.tolist(), strict=True))


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


@ours
def test_a_nan_row_gets_distinct_ids_and_disturbs_no_other(backend):
    logits = torch.randn(8, 256, device=DEVICE).bfloat16()
    logits[7] = torch.nan
    weights, ids = select_experts(logits, zeros(256), 8, backend=backend)
    assert ids[7].tolist() == list(range(8)) and weights[7].isfinite().all()
    clean_weights, clean_ids = select_experts(logits[:7], zeros(256), 8, backend=backend)
    assert torch.equal(weights[:7], clean_weights) and torch.equal(ids[:7], clean_ids)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_bias_is_never_rounded(dtype, backend):
    bias = 7 + 0.001 * torch.arange(8, device=DEVICE)
    weights, ids = select_experts(zeros(1, 8, dtype=dtype), bias, 2, backend=backend)
    assert by_id(weights[0], ids[0]) == {6: 0.5, 7: 0.5}


@ours
@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_ties_go_to_the_lower_id(tokens, backend):
    logits = torch.tensor([1.0, 3, 2, 2, 2, 0, 0, 0], device=DEVICE).repeat(tokens, 1)
    weights, ids = select_experts(logits, zeros(8), 3, backend=backend)
    assert ids.tolist() == [[1, 2, 3]] * tokens
    assert weights[-1].tolist() == pytest.approx([0.35096, 0.32452, 0.32452], abs=1e-5)


@ours
def test_underflow_is_not_zero_over_zero(backend):
    bias = torch.arange(8.0, device=DEVICE)
    weights, ids = select_experts(zeros(1, 8) - 200, bias, 2, backend=backend)
    assert by_id(weights[0], ids[0]) == {6: 0, 7: 0}
    weights, _ = select_experts(zeros(1, 8) - 50, bias, 8, backend=backend)
    assert weights.sum().item() == pytest.approx(0.1337, abs=1e-4)


@pytest.mark.parametrize("experts", [160, 256, 384])
@pytest.mark.parametrize("tokens", [1, 66, 54_273, 64_449])
def test_long_prompts_route_like_short_ones(experts, tokens, backend):
    if backend == "triton" and DEVICE == "cpu" and tokens > 66:
        pytest.skip("needs a GPU; in the interpreter, programs already loop at 66 tokens")
    logits = zeros(tokens, experts) - 4
    logits[:, -8:] = torch.arange(8, device=DEVICE) / 4
    weights, ids = select_experts(logits, zeros(experts), 8, scale=2.827, backend=backend)
    assert (ids.sort(1).values == torch.arange(experts - 8, experts, device=DEVICE)).all()
    assert (weights.sum(1) - 2.827).abs().max() < 1e-5
    assert by_id(weights[-1], ids[-1])[experts - 1] == pytest.approx(0.43461, abs=1e-5)


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("tokens", [1, 212 * 4, 212 * 4 + 1, 2000])
def test_aiter_applies_the_scale_once_whichever_kernel_it_would_pick(tokens, renormalize, pretend):
    pretend(dataclasses.replace(MI300X, compute_units=4))
    options = {"num_groups": 8, "topk_groups": 4, "scale": 2.5, "renormalize": renormalize}
    weights, _ = select_experts(zeros(tokens, 256), zeros(256), 8, **options, backend="aiter")
    assert weights.unique().tolist() == [0.3125 if renormalize else 1.25]


@pytest.mark.parametrize("backend", ["triton", "torch", "aiter"], indirect=True)
def test_four_groups_are_scored_from_all_their_experts(backend):
    bias = zeros(64)
    bias[0], bias[21], bias[25] = 0.9, 0.6, 0.5
    if backend == "aiter":
        with pytest.raises(BackendUnavailableError, match="1 or 8 groups correctly, not 4"):
            select_experts(zeros(1, 64), bias, 2, num_groups=4, backend=backend)
        backend = None
    assert select_experts(zeros(1, 64), bias, 2, num_groups=4, backend=backend)[1].tolist() == [
        [21, 25]
    ]


def test_every_id_is_written(backend):
    logits = torch.randn(32, 64, device=DEVICE)
    _, ids = select_experts(logits, zeros(64), 6, backend=backend)
    assert ids.dtype == torch.int32
    assert torch.equal(ids.long().sort().values, logits.topk(6).indices.sort().values)


def test_the_scale_is_applied_once(backend):
    options = {"num_groups": 8, "topk_groups": 4, "scale": 2.5, "backend": backend}
    weights, _ = select_experts(zeros(2, 256), zeros(256), 8, **options)
    assert weights.sum(1).tolist() == [2.5, 2.5]


def test_an_empty_batch(backend):
    weights, ids = select_experts(zeros(0, 256), zeros(256), 8, backend=backend)
    assert (weights.shape, weights.dtype) == ((0, 8), torch.float32)
    assert (ids.shape, ids.dtype) == ((0, 8), torch.int32)
