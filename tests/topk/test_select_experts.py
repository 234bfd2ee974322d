import random

import pytest
import torch

from rocm_moe_plugin import BackendUnavailableError, select_experts
from testing.oracles import DEVICE, assert_routes

both = pytest.mark.parametrize("backend", ["triton", "torch"])
NAN, INF = float("nan"), float("inf")


def tensor(values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


@both
@pytest.mark.parametrize("seed", range(40))
def test_random_problems_match_float64(seed, backend):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    groups = rng.choice([1, 1, 2, 3, 4, 5, 8, 16, 33, 64])
    size = rng.choice([s for s in (1, 2, 7, 20, 32, 48, 125, 160, 384, 1024) if s * groups <= 1024])
    options = {
        "num_groups": groups,
        "topk_groups": rng.randint(1, groups),
        "renormalize": rng.random() < 0.7,
        "scale": rng.choice([1.0, 2.5]),
        "scoring": rng.choice(["sigmoid", "sigmoid", "softmax", "sqrtsoftplus"]),
    }
    top_k = rng.randint(1, min(32, size * options["topk_groups"]))
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    logits = (torch.randn(6, groups * size, device=DEVICE) * rng.choice([1, 2])).to(dtype)
    bias = torch.randn(groups * size, device=DEVICE) / 10 + rng.choice([0, 0, 3, -1])
    bias = bias if rng.random() < 0.8 else None
    result = select_experts(logits, bias, top_k, **options, backend=backend)
    assert_routes(result, logits, bias, top_k, **options)


@both
@pytest.mark.parametrize(
    ("experts", "top_k", "groups", "kept"),
    [
        (256, 8, 8, 4),
        (256, 8, 1, 1),
        (384, 8, 1, 1),
        (160, 8, 1, 1),
        (1024, 32, 8, 3),
        (1, 1, 1, 1),
    ],
)
def test_model_shapes(experts, top_k, groups, kept, backend):
    logits, bias = torch.randn(8, experts, device=DEVICE), torch.randn(experts, device=DEVICE) / 10
    options = {"num_groups": groups, "topk_groups": kept, "scale": 2.5}
    result = select_experts(logits, bias, top_k, **options, backend=backend)
    assert_routes(result, logits, bias, top_k, **options)


@both
@pytest.mark.parametrize("spread", [1e-6, 1.0, 1e6])
def test_choices_one_ulp_apart_are_told_apart(spread, backend):
    """Near the best choice the kernel packs ids beside keys; far from it, it must not."""
    step = torch.arange(256, device=DEVICE, dtype=torch.int32)
    bias = (tensor(1.0).view(torch.int32) + step).view(torch.float32)
    bias[0] = bias[-1] + spread
    _, ids = select_experts(tensor([[-200.0] * 256]), bias, 4, backend=backend)
    assert ids.tolist() == [[0, 255, 254, 253]]


@both
def test_a_dropped_group_never_wins_even_against_nan_or_minus_infinity(backend):
    logits = tensor([[0, 0, 0, 0, 5, 5, NAN, 0]])
    bias = tensor([0, 0, 0, 0, 0, 0, 0, -INF])
    weights, ids = select_experts(logits, bias, 4, num_groups=2, backend=backend)
    assert ids.tolist() == [[4, 5, 7, 6]]
    assert weights[0, 3] == 0


@both
def test_negative_choices_and_tied_groups(backend):
    bias = tensor([-3, -3, -2, -2, -2, -2, -3, -3])
    _, ids = select_experts(tensor([[0] * 8]), bias, 2, num_groups=4, backend=backend)
    assert ids.tolist() == [[2, 3]]


@both
@pytest.mark.parametrize("scoring", ["sigmoid", "softmax", "sqrtsoftplus"])
@pytest.mark.parametrize("groups", [1, 2])
def test_infinite_and_nan_logits_give_distinct_ids_and_finite_weights(scoring, groups, backend):
    logits = tensor([[NAN] * 6, [-INF] * 6, [INF] * 6, [NAN, -INF, INF, 0, NAN, NAN]])
    options = {"scoring": scoring, "num_groups": groups, "backend": backend}
    weights, ids = select_experts(logits, None, 3, **options)
    assert ids[:3].tolist() == [[0, 1, 2]] * 3
    assert ids[3, 0] == 2 and len(set(ids[3].tolist())) == 3
    assert weights.isfinite().all()
    assert weights[0].tolist() == [0, 0, 0]


@both
def test_sqrtsoftplus_keeps_small_scores(backend):
    logits, options = tensor([[-30, -18, -17, -40]]), {"scoring": "sqrtsoftplus"}
    assert_routes(
        select_experts(logits, None, 3, **options, backend=backend), logits, None, 3, **options
    )


@both
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[:4, 1:65],
        lambda t: t[::2, ::2],
        lambda t: t.view(128, 8).T[:, :64],
        lambda t: t[0, :64].expand(3, 64),
    ],
    ids=["sliced", "stepped", "transposed", "expanded"],
)
def test_any_strides(view, backend):
    logits, bias = view(torch.randn(8, 128, device=DEVICE)), torch.randn(128, device=DEVICE)[::2]
    assert_routes(select_experts(logits, bias, 5, backend=backend), logits, bias, 5)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_padding_rows_get_no_expert(backend):
    from rocm_moe_plugin.topk.dispatch import run_router
    from rocm_moe_plugin.topk.problem import Routing

    logits, bias = torch.randn(70, 16, device=DEVICE), torch.randn(16, device=DEVICE)
    padding = (
        torch.arange(70, device=DEVICE) % 3 == 0
    )  # more rows than the interpreter has programs
    logits[padding] = NAN
    weights, ids = run_router(backend, logits, bias, Routing(16, 2), padding)
    assert (ids[padding] == -1).all() and (weights[padding] == 0).all()
    assert_routes((weights[~padding], ids[~padding]), logits[~padding], bias, 2)


def test_compiles_as_one_graph():
    logits, bias = torch.randn(5, 32, device=DEVICE), torch.randn(32, device=DEVICE)
    compiled = torch.compile(select_experts, fullgraph=True, backend="aot_eager")
    assert_routes(compiled(logits, bias, 4, scale=2.0), logits, bias, 4, scale=2.0)


@pytest.mark.parametrize(
    ("change", "error", "quoted"),
    [
        ({"logits": [[1.0]]}, TypeError, "list"),
        ({"logits": torch.zeros(8)}, ValueError, r"\(8,\)"),
        ({"logits": torch.zeros(2, 8).long()}, TypeError, "int64"),
        ({"bias": torch.zeros(7)}, ValueError, r"\(7,\)"),
        ({"bias": torch.zeros(8, device="meta")}, ValueError, "meta"),
        ({"top_k": 0}, ValueError, "got 0"),
        ({"top_k": 2.0}, TypeError, "2.0"),
        ({"top_k": True}, TypeError, "True"),
        ({"top_k": [2]}, TypeError, r"\[2\]"),
        ({"top_k": 9}, ValueError, "top_k=9"),
        ({"num_groups": 3}, ValueError, "num_groups=3"),
        ({"num_groups": 2, "topk_groups": 3}, ValueError, "topk_groups=3"),
        ({"num_groups": 8}, ValueError, "top_k=2"),
        ({"scale": NAN}, ValueError, "nan"),
        ({"scale": "2.5"}, TypeError, "'2.5'"),
        ({"renormalize": "no"}, TypeError, "'no'"),
        ({"scoring": "tanh"}, ValueError, "sqrtsoftplus; got 'tanh'"),
        ({"backend": "cuda"}, ValueError, "torch; got 'cuda'"),
        ({"backend": "primus_turbo"}, BackendUnavailableError, "has no select_experts"),
        ({"backend": "aiter"}, BackendUnavailableError, "gfx942 or gfx950, not cpu"),
    ],
)
def test_bad_arguments_are_quoted(change, error, quoted):
    with pytest.raises(error, match=quoted):
        select_experts(**{"logits": torch.zeros(2, 8), "bias": torch.zeros(8), "top_k": 2} | change)


def test_beyond_the_kernel_limits_the_reference_routes():
    logits = torch.randn(2, 1025, device=DEVICE)
    assert_routes(select_experts(logits, None, 33), logits, None, 33)
    with pytest.raises(BackendUnavailableError, match="at most 1024 experts, not 1025"):
        select_experts(logits, None, 8, backend="triton")
