"""The FP8 experts as AMD code, against float64."""

from dataclasses import replace

import pytest
import torch

from rocm_moe_plugin import fused_experts, prepare_weight
from rocm_moe_plugin.experts.dispatch import run_experts
from rocm_moe_plugin.experts.launch import ExpertsLaunch
from rocm_moe_plugin.kernels.launch import Launch
from testing import oracles
from testing.emulated import emulated


def choose(values, *shape):
    return torch.tensor(values)[torch.randint(len(values), shape)]


def assert_right(tokens, experts, hidden, width, layout="plain", expert_map=None, launch=None):
    """Inputs have few bits, so gate and up are exact, and round to FP8 as the oracle's do."""
    w13 = choose([-1.5, -1, -0.5, 0, 0.5, 1, 1.5], experts, 2 * width, hidden).to(oracles.FN)
    scale = choose([1 / 8, 1 / 16, 1 / 32], experts, 2 * width // 128, hidden // 128)
    raw = (w13, scale), oracles.random_weights(experts, hidden, width, device="cpu")
    prepared = [prepare_weight(*pair, layout=layout) for pair in raw]
    x = choose([-1.75, -0.875, 0.875, 1.75], tokens, hidden).bfloat16()
    known = experts if expert_map is None else len(expert_map)
    weights, ids = oracles.random_picks(tokens, known, 2, device="cpu")
    ids[-1, -1] = -1

    if launch:
        y = run_experts("triton", x, None, *prepared, weights, ids, expert_map, launch=launch)
    else:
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


@emulated("prepare", "gate_up", "down", "sum_picks")
def test_a_sort_in_two_launches_and_tiles_of_128_rows(gpu):
    tile = Launch(128, 128, warps=8)
    assert_right(270, 3, 128, 128, launch=ExpertsLaunch(replace(tile, splits=0), tile))
    assert [build.name for build in gpu.builds].count("prepare_kernel") == 2


@emulated("gate_up", "down", "sum_picks")
def test_split_k_summed_by_a_second_launch(gpu):
    down = Launch(8, 128, stages=1, block_k=256)
    gate_up = replace(down, splits=2, quantizes=True, sums_apart=True)
    assert_right(2, 3, 640, 384, launch=ExpertsLaunch(gate_up, down, search=16))
    assert not any("atomic" in build.asm["amdgcn"] for build in gpu.builds)
