"""The aiter linear, against its test double."""

import pytest
import torch

from rocm_moe_plugin import BackendUnavailableError, blockscale_linear, prepare_weight
from testing import oracles
from testing.launches import launches
from testing.machines import MI308X, MI355X, write_table
from testing.oracles import random_input, random_weight, worst_row

SHUFFLED = "gemm_a8w8_blockscale_bpreshuffle"


@pytest.fixture(params=[MI355X, MI308X], ids=lambda gpu: gpu.arch)
def aiter(request, tables, pretend):
    write_table(tables["bpreshuffle"], request.param, [(192, 384)], ms=[16])
    write_table(tables["bpreshuffle"], request.param, [(192, 384)], ms=[32], library="asm")
    return pretend(request.param)


def test_the_double_is_wrong_on_untransposed_scales(aiter):
    weight, x = prepare_weight(*random_weight(192, 384)), random_input(5, 384)
    q, scale = oracles.quantized(x, weight.data.dtype)
    y = aiter.gemm_a8w8_blockscale_bpreshuffle(q, weight.data, scale, weight.scale)
    assert worst_row(y, oracles.dequantized(q, scale) @ weight.dequantize().double().T) > 0.2


@pytest.mark.parametrize(
    ("by_column", "expected"), [(True, [SHUFFLED]), (False, ["clone", SHUFFLED])]
)
def test_scales_are_copied_only_if_their_producer_did_not_transpose(by_column, expected, aiter):
    plain = random_weight(192, 384)
    weight = prepare_weight(*plain)
    q, scale = oracles.quantized(random_input(5, 384), weight.data.dtype)
    scale = scale.T.contiguous().T if by_column else scale
    with launches() as seen:
        y = blockscale_linear(q, weight, x_scale=scale)
    assert seen == expected
    assert worst_row(y, oracles.linear(q, *plain, x_scale=scale)) < 4e-3


@pytest.mark.parametrize(
    ("layout", "gemm"), [("bpreshuffle", SHUFFLED), ("plain", "gemm_a8w8_blockscale")]
)
def test_unquantised_input_with_a_bias(layout, gemm, aiter):
    weight, bias = prepare_weight(*random_weight(192, 384), layout=layout), random_input(192)
    x = random_input(5, 768)[:, :384]
    y = blockscale_linear(x, weight, bias, backend="aiter")
    assert aiter.calls == ["per_group_quant_hip", gemm]
    # Against the unquantised product, since aiter's quantiser rounds in its own way.
    assert worst_row(y, x.double() @ weight.dequantize().double().T + bias) < 0.05


@pytest.mark.parametrize(
    ("m", "dtype", "served"),
    [
        (16, torch.float16, True),
        (17, torch.bfloat16, True),
        (17, torch.float16, False),
        (33, torch.bfloat16, False),
    ],
)
def test_a_call_that_aiter_cannot_serve_goes_to_triton_on_the_same_bytes(m, dtype, served, aiter):
    plain = random_weight(192, 384)
    weight = prepare_weight(*plain)
    q, scale = oracles.quantized(random_input(m, 384), weight.data.dtype)
    y = blockscale_linear(q, weight, x_scale=scale, out_dtype=dtype)
    assert aiter.calls == [SHUFFLED] * served
    assert worst_row(y, oracles.linear(q, *plain, x_scale=scale)) < 4e-3


def test_named_aiter_runs_or_raises(aiter):
    def call(m, n, dtype):
        weight = prepare_weight(*random_weight(n, 384), layout="bpreshuffle")
        return blockscale_linear(random_input(m, 384, dtype=dtype), weight, backend="aiter")

    assert call(4, 64, torch.bfloat16).shape == (4, 64)  # untuned, but its default tile fits
    with pytest.raises(BackendUnavailableError, match="M=4, N=48"):
        call(4, 48, torch.bfloat16)
    with pytest.raises(BackendUnavailableError, match="float16"):
        call(17, 192, torch.float16)
