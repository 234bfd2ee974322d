"""The grouped GEMMs as AMD code, against float64, with and without a cap on compute units."""

import pytest
import torch

from rocm_moe_plugin import grouped_gemm, prepare_fp4_weight, prepare_weight
from testing import oracles
from testing.emulated import emulated

SIZES, ROWS, N = [19, 0, 11], 33, 80
caps = pytest.mark.parametrize("num_cu", [None, 2], ids=["uncapped", "capped"])


def assert_close(actual, expected):
    error = oracles.worst_row(actual, expected)
    assert error < oracles.ROW_ERROR[actual.dtype], (expected.shape, error)


def run(x, weight, num_cu):
    return grouped_gemm(x, weight, torch.tensor(SIZES), num_cu=num_cu, backend="triton")


@emulated("grouped_gemm", "weight_grad")
@caps
def test_bf16_and_its_gradients(gpu, num_cu):
    for k in 256, 384:
        leaves = oracles.random_input(ROWS, k, device="cpu"), torch.randn(3, N, k).bfloat16()
        exact = [leaf.requires_grad_().double() for leaf in leaves]
        y, right = run(*leaves, num_cu), oracles.grouped(*exact, SIZES)
        assert_close(y, right)
        dy = torch.randn_like(y)
        gradients = (
            torch.autograd.grad(y, leaves, dy),
            torch.autograd.grad(right, exact, dy.double()),
        )
        for pair in zip(*gradients, strict=True):
            assert_close(*pair)


@emulated("weight_grad")
def test_weight_gradient_with_one_to_four_steps_a_group(gpu):
    sizes, x = [70, 5, 100, 33], oracles.random_input(208, 144, device="cpu")
    weight, dy = torch.randn(4, N, 144).bfloat16().requires_grad_(), torch.randn(208, N).bfloat16()
    y = grouped_gemm(x, weight, torch.tensor(sizes), num_cu=1, backend="triton")
    right = [
        a.double().T @ b.double() for a, b in zip(dy.split(sizes), x.split(sizes), strict=True)
    ]
    assert_close(torch.autograd.grad(y, weight, dy)[0], torch.stack(right))


@emulated("grouped_gemm_quantized")
@caps
@pytest.mark.parametrize("layout", ["plain", "bpreshuffle"])
def test_fp8(gpu, layout, num_cu):
    for k in 256, 384:
        raw, x = oracles.random_weights(3, N, k, device="cpu"), torch.randn(ROWS, k).bfloat16()
        weight = prepare_weight(*raw, layout=layout)
        exact = oracles.dequantized(*oracles.quantized(x, weight.data.dtype))
        right = oracles.grouped(exact, oracles.dequantized(*raw, 128), SIZES)
        assert_close(run(x, weight, num_cu), right)


@emulated("grouped_gemm_quantized")
@pytest.mark.parametrize(
    ("kind", "k", "num_cu", "dtype"),
    [
        ("nvfp4", 384, 2, torch.bfloat16),
        ("mxfp4", 384, 2, torch.bfloat16),
        ("mxfp4", 224, None, torch.float16),
    ],
    ids=str,
)
def test_fp4(gpu, kind, k, num_cu, dtype):
    group, low, high = (16, 1, 127) if kind == "nvfp4" else (32, 120, 131)
    packed = torch.randint(256, (3, N, k // 2), dtype=torch.uint8)
    scale = torch.randint(low, high, (3, N, k // group), dtype=torch.uint8)
    weight = prepare_fp4_weight(packed, scale, format=kind, global_scale=torch.rand(3) / 100 + 0.01)
    x = oracles.random_input(ROWS, k, dtype=dtype, device="cpu")
    assert_close(run(x, weight, num_cu), oracles.grouped(x, weight.dequantize(), SIZES))
