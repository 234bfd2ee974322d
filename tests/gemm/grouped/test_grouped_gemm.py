"""`grouped_gemm` against float64, on every kind of weight."""

import random

import pytest
import torch

from rocm_moe_plugin import grouped_gemm, prepare_fp4_weight, prepare_weight
from testing import oracles
from testing.formats import FOUR_BIT, make_weight
from testing.grouped import assert_right, backends
from testing.machines import AMD
from testing.oracles import DEVICE, random_input

KINDS = ("16-bit", "plain", "bpreshuffle", "nvfp4", "mxfp4", "int4_g32", "fp8_channel")
kinds = pytest.mark.parametrize("kind", KINDS)


@backends
@pytest.mark.parametrize("kind", [*KINDS, "fp8_block64", "fp8_block32"])
@pytest.mark.parametrize("seed", range(4))
def test_random_problems(seed, kind, backend):
    rng = random.Random(f"{seed}{kind}")
    torch.manual_seed(seed)
    sizes = [rng.choice([0, 1, 5, 16, 17, 70]) for _ in range(rng.randint(0, 4))] + [3]
    n, k = rng.choice([48, 128, 144]), rng.choice([128, 384])
    if kind != "bpreshuffle":
        n, k = n + rng.choice([0, 3]), k + rng.choice([0, 32 if kind in FOUR_BIT else 37])
    options = {
        "dtype": [torch.bfloat16, torch.float16][seed % 2],
        "index": [torch.int32, torch.int64][seed // 2],
    }
    assert_right(kind, sizes, n, k, sum(sizes) + rng.choice([0, 21]), backend=backend, **options)


@kinds
@pytest.mark.parametrize("gpu", AMD.values(), ids=lambda gpu: gpu.name)
def test_each_amd_gpus_launches(gpu, kind, pretend):
    pretend(gpu)
    assert_right(kind, [3, 0, 9], 64, 128)


@backends
@kinds
@pytest.mark.parametrize(
    ("sizes", "meant"),
    [
        ([4, -9, 7], [4, 0, 7]),
        ([15, 30, 2], [15, 5, 0]),
        ([2**31 - 1] * 3, [20, 0, 0]),
        ([-1] * 3, [0] * 3),
    ],
)
def test_sizes_that_do_not_fit_stay_inside_the_tensors(sizes, meant, kind, backend):
    assert_right(kind, sizes, 32, 128, rows=20, meant=meant, backend=backend)


def test_sizes_past_32_bits():
    assert_right(
        "16-bit", [-(2**63), 2**32 + 1, 2**63 - 1], 32, 64, 9, [0, 9, 0], index=torch.int64
    )


def test_more_than_512_groups():
    sizes = [(i % 101 == 3) * (i % 7 + 1) for i in range(700)]
    assert_right("16-bit", sizes, 16, 32)


def test_a_group_taller_than_a_band_of_tiles():
    assert_right("16-bit", [1, 700, 2], 272, 16)


@kinds
@pytest.mark.parametrize("num_cu", [1, 3, 10_000])
def test_num_cu_changes_no_result(num_cu, kind):
    assert_right(kind, [20, 0, 3], 144, 128, rows=30, num_cu=num_cu)


def test_num_cu_caps_the_programs_of_all_three_products(monkeypatch):
    from rocm_moe_plugin.gemm.grouped.triton_backend import grouped_gemm_kernel as kernel

    grids, launch = [], type(kernel).__getitem__
    monkeypatch.setattr(
        type(kernel), "__getitem__", lambda k, grid: grids.append(grid) or launch(k, grid)
    )
    x, weight = (
        random_input(40, 32).requires_grad_(),
        make_weight("16-bit", 4, 32, 32)[0].requires_grad_(),
    )
    sizes = torch.full((4,), 10, device=DEVICE)
    grouped_gemm(x, weight, sizes, num_cu=2, backend="triton").sum().backward()
    assert grids == [(2,)] * 3


@backends
@kinds
def test_no_rows(kind, backend):
    sizes = torch.zeros(2, dtype=torch.int32, device=DEVICE)
    y = grouped_gemm(random_input(0, 128), make_weight(kind, 2, 32, 128)[0], sizes, backend=backend)
    assert y.shape == (0, 32)


@kinds
def test_it_compiles_as_one_graph(kind):
    weight, x = make_weight(kind, 2, 32, 128)[0], random_input(9, 256)[:, ::2]
    arguments = x, weight, torch.tensor([4, 5], device=DEVICE)
    compiled = torch.compile(grouped_gemm, fullgraph=True, backend="aot_eager")
    assert torch.equal(
        compiled(*arguments, backend="triton"), grouped_gemm(*arguments, backend="triton")
    )


@backends
@pytest.mark.parametrize("kind", ["16-bit", "plain", "bpreshuffle", "nvfp4"])
def test_the_tail_of_a_384_wide_expert_is_not_dropped(kind, backend):
    x = torch.ones(2, 384, dtype=torch.bfloat16, device=DEVICE)
    weight = x.new_ones(1, 16, 384)
    if kind == "nvfp4":
        packed = torch.full((1, 16, 192), 0x22, dtype=torch.uint8, device=DEVICE)
        weight = prepare_fp4_weight(packed, weight[..., :24].to(oracles.FN), format=kind)
    elif kind != "16-bit":
        weight = prepare_weight(weight.to(oracles.FN), x.new_ones(1, 1, 3), layout=kind)
    assert (grouped_gemm(x, weight, torch.tensor([2], device=DEVICE), backend=backend) == 384).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": lambda x: x[:, :16]}, ValueError, r"\(M, 32\).*got \(5, 16\)"),
        ({"x": lambda x: x.half()}, TypeError, "torch.bfloat16; got torch.float16"),
        ({"weight": lambda w: w.float()}, TypeError, "got torch.float32"),
        ({"weight": lambda w: w.to(oracles.FN)}, TypeError, "prepare_weight"),
        ({"weight": lambda w: w[0]}, ValueError, r"\(G, N, K\).*got \(16, 32\)"),
        ({"group_sizes": lambda s: s[:1]}, ValueError, r"\(2,\); got \(1,\)"),
        ({"group_sizes": lambda s: s.float()}, TypeError, "got torch.float32"),
        ({"group_sizes": lambda s: s.tolist()}, TypeError, r"list \[2, 3\]"),
        ({"group_sizes": lambda s: s.to("meta")}, ValueError, "group_sizes is on meta"),
        ({"num_cu": lambda _: 0}, ValueError, "at least 1; got 0"),
        ({"num_cu": lambda _: 1.5}, TypeError, "got 1.5"),
        ({"backend": lambda _: "aiter"}, ValueError, "has no grouped_gemm"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {
        "x": random_input(5, 32),
        "weight": make_weight("16-bit", 2, 16, 32)[0],
        "group_sizes": torch.tensor([2, 3], device=DEVICE),
    }
    with pytest.raises(error, match=message):
        grouped_gemm(**arguments | {name: f(arguments.get(name)) for name, f in change.items()})
