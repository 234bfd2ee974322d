"""What preparing zero points, MXFP8 and per-tensor FP8 keeps, converts and refuses."""

import pytest
import torch

from rocm_moe_plugin import (
    Mxfp8Weight,
    grouped_gemm,
    prepare_channel_weight,
    prepare_int4_weight,
    prepare_mxfp8_weight,
)
from testing.formats import make_weight
from testing.machines import MI300X
from testing.oracles import DEVICE, FN, FNUZ

PACKED, SCALE = torch.zeros(2, 8, 8, dtype=torch.int32), torch.ones(2, 8, 2)
VALUES, EXPONENTS = torch.ones(2, 8, 64).to(FN), torch.full((2, 8, 2), 127, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("zero", "error", "message"),
    [
        (torch.full((2, 8, 2), 16), ValueError, r"from 0 to 15; got 16 at \[0, 0, 0\]"),
        (torch.full((2, 8, 2), -1, dtype=torch.int8), ValueError, "from 0 to 15; got -1"),
        (torch.full((2, 8, 2), 256), ValueError, "got 256"),
        (torch.zeros(2, 4, 2, dtype=torch.uint8), ValueError, r"\(2, 8, 2\); got \(2, 4, 2\)"),
        (torch.zeros(2, 8, 2), TypeError, "zero.dtype .*got torch.float32"),
        (8, TypeError, "zero must be a torch.Tensor; got int 8"),
    ],
)
def test_bad_zero_points(zero, error, message):
    with pytest.raises(error, match=message):
        prepare_int4_weight(PACKED, SCALE, zero=zero)


@pytest.mark.parametrize(
    ("values", "scale", "error", "message"),
    [
        (VALUES[..., :48], EXPONENTS, ValueError, "multiple of 32; got 48"),
        (VALUES, EXPONENTS[:, :4], ValueError, r"\(2, 8, 2\); got \(2, 4, 2\)"),
        (VALUES, SCALE, TypeError, "scale.dtype .*got torch.float32"),
        (VALUES.half(), EXPONENTS, TypeError, "weight.dtype .*got torch.float16"),
    ],
)
def test_bad_mxfp8(values, scale, error, message):
    with pytest.raises(error, match=message):
        prepare_mxfp8_weight(values, scale)


def test_a_scale_for_neither_each_matrix_nor_each_row():
    with pytest.raises(ValueError, match=r"\(2,\), \(2, 8\) or \(2, 8, 1\); got \(8,\)"):
        prepare_channel_weight(VALUES, torch.ones(8))


def test_mxfp8_is_shared_where_it_can_be_and_keeps_its_values_as_fnuz(pretend):
    values = torch.randn(2, 8, 64).to(FN)
    weight = prepare_mxfp8_weight(values, EXPONENTS.view(torch.float8_e8m0fnu))
    assert weight.data.data_ptr() == values.data_ptr()
    assert weight.scale.data_ptr() == EXPONENTS.data_ptr()
    pretend(MI300X)
    converted = prepare_mxfp8_weight(values, EXPONENTS)
    assert converted.data.dtype == FNUZ and torch.equal(converted.dequantize(), values.float())


def test_a_nan_scale_of_mxfp8_spoils_only_its_own_output():
    scale = EXPONENTS.clone()
    scale[0, 3, 1] = 255
    weight, x = Mxfp8Weight(VALUES, scale).to(DEVICE), torch.ones(1, 64, device=DEVICE)
    y = grouped_gemm(x, weight, torch.tensor([1, 0], device=DEVICE), backend="triton")
    assert y[0].isnan().tolist() == [row == 3 for row in range(8)]


@pytest.mark.parametrize("kind", ["int4_g32_zero", "mxfp8"])
def test_a_weight_is_rebuilt_from_its_state_and_gives_single_matrices(kind):
    weight, values = make_weight(kind, 2, 12, 64)
    again = type(weight)(**weight.state_dict())
    assert torch.equal(again.expert(1).dequantize().double(), values[1])
