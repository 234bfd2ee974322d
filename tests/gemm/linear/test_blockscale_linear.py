import random
from dataclasses import replace

import pytest
import torch

from rocm_moe_plugin import BackendUnavailableError, blockscale_linear, prepare_weight, quantize
from rocm_moe_plugin.gemm.linear import triton_backend
from rocm_moe_plugin.kernels.launch import Launch
from testing import oracles
from testing.machines import AMD
from testing.oracles import DEVICE, FN, FNUZ, ROW_ERROR, random_input, random_weight, worst_row

both = pytest.mark.parametrize("backend", ["triton", "torch"])


def assert_linear(y, x, weight, scale, prepared, bias=None, x_scale=None):
    expected = oracles.linear(x, weight, scale, bias, x_scale, fp8=prepared.data.dtype)
    assert worst_row(y, expected) < ROW_ERROR[y.dtype]


@both
@pytest.mark.parametrize("seed", range(32))
def test_random_problems_match_float64(seed, backend):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layout = rng.choice(["plain", "bpreshuffle"])
    n, k = 16 * rng.randint(1, 20), 128 * rng.randint(1, 7)
    if layout == "plain" and rng.random() < 0.7:
        n, k = rng.randint(8, 300), rng.randint(1, 700)
    dtype = rng.choice([torch.bfloat16, torch.float16])
    weight, scale = random_weight(n, k, rng.choice([FN, FNUZ]))
    prepared = prepare_weight(weight, scale, layout=layout)
    x, x_scale = random_input(rng.choice([1, 2, 7, 16, 17, 50, 65, 140]), k, dtype=dtype), None
    if rng.random() < 0.5:
        x, x_scale = oracles.quantized(x, prepared.data.dtype)
        x_scale = rng.choice([x_scale, x_scale.T.contiguous().T])
    bias = torch.randn(n, device=DEVICE).to(dtype) if rng.random() < 0.5 else None
    y = blockscale_linear(x, prepared, bias, x_scale=x_scale, out_dtype=dtype, backend=backend)
    assert y.dtype == dtype and y.is_contiguous()
    assert_linear(y, x, weight, scale, prepared, bias, x_scale)


@pytest.mark.parametrize("gpu", AMD.values(), ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("m", [3, 40, 300])
def test_each_amd_gpus_launch_settings_and_fp8_handling(gpu, m, pretend):
    pretend(gpu)
    weight, scale = random_weight(272, 1152 if m < 100 else 256)
    prepared, x = prepare_weight(weight, scale), random_input(m, weight.shape[1])
    assert_linear(blockscale_linear(x, prepared, backend="triton"), x, weight, scale, prepared)


@pytest.mark.parametrize("splits", [2, 3, 7])
@pytest.mark.parametrize("weight_left", [False, True])
def test_uneven_k_splits(splits, weight_left):
    weight, scale = random_weight(100, 850)
    prepared, x, bias = prepare_weight(weight, scale), random_input(19, 850), random_input(100)
    launch = Launch(16, 64, splits, weight_left=weight_left, quantizes=True)
    runs = [
        triton_backend.blockscale_linear(x, None, prepared, bias, torch.float32, launch)
        for _ in range(1 if DEVICE == "cpu" else 2)  # only a GPU varies the programs' order
    ]
    assert all(torch.equal(runs[0], run) for run in runs[1:])
    assert_linear(runs[0], x, weight, scale, prepared, bias)


@pytest.mark.parametrize("layout", ["plain", "bpreshuffle"])
@pytest.mark.parametrize("quantizes", [False, True])
@pytest.mark.parametrize(
    "launch",
    [
        Launch(8, 64, 2, stages=1, block_k=512),
        Launch(16, 64, 3, block_k=256, sums_apart=True),
        Launch(8, 64, 3, weight_left=True, gemv=True),
    ],
    ids=["long steps", "summed by a second launch", "GEMV"],
)
def test_decode_launches(launch, quantizes, layout):
    """K is no whole number of steps, and N none of tiles."""
    weight, scale = random_weight(144, 9 * 128)
    prepared = prepare_weight(weight, scale, layout=layout)
    x, bias, launch = (
        random_input(3, 9 * 128),
        random_input(144),
        replace(launch, quantizes=quantizes),
    )
    y = triton_backend.blockscale_linear(x, None, prepared, bias, torch.float32, launch)
    assert_linear(y, x, weight, scale, prepared, bias)

    x[1, -1] = torch.nan  # it must reach its own token's outputs, and no other's
    spoilt = triton_backend.blockscale_linear(x, None, prepared, bias, torch.float32, launch)
    assert spoilt[1].isnan().all() and torch.equal(spoilt[::2], y[::2])


@pytest.mark.parametrize("fp8", [FN, FNUZ])
@pytest.mark.parametrize("name", ["MI250X", "Radeon RX 7900 XTX"])
def test_widening_keeps_every_fp8_value(fp8, name, pretend):
    from rocm_moe_plugin import BlockScaleWeight

    pretend(AMD[name])
    values = torch.arange(256, dtype=torch.uint8).view(fp8).float().nan_to_num(0).view(2, 128)
    weight = BlockScaleWeight(torch.eye(128).to(fp8), torch.ones(1, 1), "plain")
    options = {"x_scale": torch.ones(2, 1), "out_dtype": torch.float32, "backend": "triton"}
    assert torch.equal(blockscale_linear(values.to(fp8), weight, **options), values)


@both
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[0, 0, :256],
        lambda t: t[..., 1:257],
        lambda t: t[..., ::2].transpose(0, 1),
        lambda t: t.view(256, 12).T,
        lambda t: t[0, :1, :256].expand(4, 256),
    ],
    ids=["vector", "misaligned", "stepped", "transposed", "expanded"],
)
def test_any_leading_shape_and_strides(view, backend):
    weight, scale = random_weight(48, 256)
    prepared, x, bias = (
        prepare_weight(weight, scale),
        view(random_input(2, 3, 512)),
        random_input(96)[::2],
    )
    y = blockscale_linear(x, prepared, bias, backend=backend)
    assert y.shape == (*x.shape[:-1], 48)
    assert_linear(y.view(-1, 48), x.reshape(-1, 256), weight, scale, prepared, bias)
    q, x_scale = quantize(x)
    from_fp8 = blockscale_linear(q, prepared, bias, x_scale=x_scale, backend=backend)
    assert_linear(from_fp8.view(-1, 48), x.reshape(-1, 256), weight, scale, prepared, bias)
    if DEVICE == "cpu":  # a GPU gives the two forms different tiles, whose sums round differently
        assert torch.equal(from_fp8, y)


@both
def test_e8m0_scales(backend):
    weight, _ = random_weight(144, 256)
    scale, x_scale = (
        torch.randint(-9, -3, (rows, 2), device=DEVICE).float().exp2() for rows in (2, 5)
    )
    prepared = prepare_weight(weight, scale.to(torch.float8_e8m0fnu))
    x = random_input(5, 256).to(prepared.data.dtype)
    y = blockscale_linear(x, prepared, x_scale=x_scale.to(torch.float8_e8m0fnu), backend=backend)
    assert_linear(y, x, weight, scale, prepared, x_scale=x_scale)


def test_a_row_offset_past_2_to_the_31():
    """Only the rows' own pages are ever touched, so this is cheap on a CPU too."""
    weight, scale = random_weight(16, 128)
    prepared, stride = prepare_weight(weight, scale), (1 << 22) - 128
    x = torch.empty(530 * stride, dtype=prepared.data.dtype, device=DEVICE).as_strided(
        (530, 128), (stride, 1)
    )
    values, x_scale = oracles.quantized(random_input(530, 128), x.dtype)
    x.copy_(values)
    y = blockscale_linear(x, prepared, x_scale=x_scale, backend="triton")
    assert_linear(y, values, weight, scale, prepared, x_scale=x_scale)


@both
def test_a_nan_stays_in_its_row(backend):
    prepared, x = prepare_weight(*random_weight(32, 256)), random_input(3, 256)
    x[1, 5] = torch.nan
    assert blockscale_linear(x, prepared, backend=backend).isnan().sum(1).tolist() == [0, 32, 0]


def test_compiles_as_one_graph():
    prepared, x = prepare_weight(*random_weight(32, 256)), random_input(2, 3, 256)
    compiled = torch.compile(blockscale_linear, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, prepared), blockscale_linear(x, prepared))


def test_triton_takes_cpu_tensors_only_in_its_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    prepared = prepare_weight(*random_weight(1, 129, device="cpu"))
    with pytest.raises(BackendUnavailableError, match="TRITON_INTERPRET=1"):
        blockscale_linear(torch.zeros(1, 129), prepared, backend="triton")


FP8_X = torch.zeros(2, 256).to(FN)


@pytest.mark.parametrize(
    ("change", "error", "quoted"),
    [
        ({"x": torch.zeros(2, 128)}, ValueError, r"\(2, 128\)"),
        ({"x": torch.zeros(2, 256).int()}, TypeError, "int32"),
        ({"x": torch.zeros(2, 256, device="meta")}, ValueError, "meta"),
        ({"x": FP8_X}, ValueError, "x_scale is None"),
        ({"x": FP8_X.view(FNUZ), "x_scale": torch.ones(2, 2)}, TypeError, "use quantize"),
        ({"x": FP8_X, "x_scale": torch.ones(2, 1)}, ValueError, r"\(2, 2\); got \(2, 1\)"),
        ({"x_scale": torch.ones(2, 2)}, TypeError, "leave x_scale out"),
        ({"weight": FP8_X}, TypeError, "prepare_weight"),
        ({"bias": torch.zeros(15)}, ValueError, r"\(15,\)"),
        ({"out_dtype": torch.int8}, TypeError, "int8"),
        ({"backend": "ck"}, ValueError, "'ck'"),
        ({"backend": "sgl_kernel"}, BackendUnavailableError, "sgl_kernel"),
    ],
)
def test_bad_arguments_are_quoted(change, error, quoted):
    arguments = {
        "x": torch.zeros(2, 256),
        "weight": prepare_weight(*random_weight(16, 256, device="cpu")),
    }
    with pytest.raises(error, match=quoted):
        blockscale_linear(**arguments | change)
