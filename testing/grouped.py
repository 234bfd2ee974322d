"""Holding `grouped_gemm` and its gradients to float64."""

import pytest
import torch

from rocm_moe_plugin import grouped_gemm

from . import oracles
from .formats import FP8, make_weight
from .oracles import DEVICE, ROW_ERROR, random_input, worst_row

backends = pytest.mark.parametrize("backend", ["triton", "torch"])


def assert_right(
    kind, sizes, n, k, rows=None, meant=None, dtype=torch.bfloat16, index=torch.int32, **options
):
    weight, values = make_weight(kind, len(sizes), n, k, dtype)
    x = exact = random_input(sum(sizes) if rows is None else rows, k, dtype=dtype)
    if kind in FP8:
        exact = oracles.dequantized(*oracles.quantized(x, weight.data.dtype))
    on_device = torch.tensor(sizes, dtype=index, device=DEVICE)
    y = grouped_gemm(x, weight, on_device, **{"backend": "triton"} | options)
    assert y.dtype == dtype
    assert worst_row(y, oracles.grouped(exact, values, meant or sizes)) < ROW_ERROR[dtype]


def assert_gradients(
    sizes, rows, n, k, dtype=torch.bfloat16, transposed=False, run=grouped_gemm, **options
):
    x, weight = (
        random_input(rows, k, dtype=dtype),
        make_weight("16-bit", len(sizes), n, k, dtype)[0],
    )
    weight = weight.mT.contiguous().mT if transposed else weight
    dy = random_input(rows, n, dtype=dtype)
    x[sum(sizes) :] = dy[sum(sizes) :] = torch.nan  # rows that belong to no group reach nothing
    operands = x.requires_grad_(), weight.requires_grad_()
    exact = [operand.detach().double().requires_grad_() for operand in operands]
    y = run(*operands, torch.tensor(sizes, dtype=torch.int32, device=DEVICE), **options)
    right = oracles.grouped(*exact, sizes)
    ours = y, *torch.autograd.grad(y, operands, dy)
    for actual, expected in zip(ours, (right, *torch.autograd.grad(right, exact, dy)), strict=True):
        assert actual.dtype == dtype and worst_row(actual, expected) < ROW_ERROR[dtype]
    return weight, ours[2]
