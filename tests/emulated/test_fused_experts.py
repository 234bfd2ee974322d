"""The FP8 experts as AMD code, against float64."""

import pytest
import torch

from harness import oracles
from harness.emulated import emulated
from rocm_moe_plugin import fused_experts, prepare_weight


def choose(values, *shape):
    return torch.tensor(values)[torch.randint(len(values), shape)]


def assert_right(tokens, experts, hidden, width, layout="plain", expert_map=None):
    """Inputs have few bits, so gate and up are exact, and round to FP8 as the oracle's do."""
    w13 = choose([-1.5, -1, -0.5, 0, 0.5, 1, 1.5], experts, 2 * width, hidden).to(oracles.FN)
    scale = choose([1 / 8, 1 / 16, 1 / 32], experts, 2 * width // 128, hidden // 128)
    raw = (w13, scale), oracles.random_weights(experts, hidden, width, device="cpu")
    prepared = [prepare_weight(*pair, layout=layout) for pair in raw]
    x = choose([-1.75, -0.875, 0.875, 1.75], tokens, hidden).bfloat16()
    known = experts if expert_map is None else len(expert_map)
    weights, ids = oracles.random_picks(tokens, known, 2, device="cpu")
    ids[-1, -1] = -1

    y = fused_experts(x, *prepared, weights, ids, expert_map=expert_map, backend="triton")
    if expert_map is not None:
        ids = torch.where(ids < 0, -1, expert_map[ids])
    problem = x, *raw, weights, ids, prepared[0].data.dtype
    low, high = (oracles.experts(*problem, nudge) for nudge in (-5e-7, 5e-7))  # FP8 ties
    excess = (y - low).norm(dim=1) - 0.006 * low.norm(dim=1) - (high - low).norm(dim=1)
    assert (excess <= 0).all(), excess


@emulated("gate_up", "down", "sum_picks")
@pytest.mark.parametrize(
    ("hidden", "width", "layout"), [(896, 128, "plain"), (256, 256, "bpreshuffle")]
)
def test_decode_with_split_k_and_no_sort(gpu, hidden, width, layout):
    assert_right(2, 3, hidden, width, layout)


@emulated("prepare", "gate_up", "down", "sum_picks")
@pytest.mark.parametrize(
    ("tokens", "hidden", "width"), [(16, 384, 128), (16, 256, 128), (40, 384, 384)]
)
def test_sorted_tiles_with_odd_and_even_k_steps(gpu, tokens, hidden, width):
    assert_right(tokens, 2, hidden, width)


@emulated("prepare", "gate_up", "down", "sum_picks")
def test_an_expert_map(gpu):
    assert_right(16, 2, 256, 128, expert_map=torch.tensor([1, -1, 0], dtype=torch.int32))
