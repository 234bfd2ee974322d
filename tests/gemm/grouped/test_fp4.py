"""4-bit weights: every code and scale, and what `prepare_fp4_weight` takes."""

import pytest
import torch

from rocm_moe_plugin import Fp4Weight, grouped_gemm, prepare_fp4_weight
from testing.formats import fp4_values
from testing.grouped import backends
from testing.oracles import DEVICE

BYTES = torch.arange(256, dtype=torch.uint8)


@backends
@pytest.mark.parametrize(
    ("kind", "scales"),
    [
        ("nvfp4", BYTES[BYTES % 128 != 127]),
        *(("mxfp4", BYTES[start:end]) for start, end in [(4, 129), (63, 160), (63, 162), (4, 250)]),
    ],
)
def test_every_code_times_every_scale_is_exact(kind, scales, backend):
    packed = (BYTES[:16] | BYTES[:16].flip(0) << 4).expand(1, len(scales), 16).to(DEVICE)
    scale = scales[None, :, None].expand(-1, -1, 2 if kind == "nvfp4" else 1).to(DEVICE)
    weight, values = prepare_fp4_weight(packed, scale, format=kind), fp4_values(packed, scale, kind)
    identity = torch.eye(32, dtype=torch.bfloat16, device=DEVICE)
    y = grouped_gemm(identity, weight, torch.tensor([32], device=DEVICE), backend=backend)
    assert torch.equal(y.double().T, values[0]) and torch.equal(
        weight.dequantize().double(), values
    )


@pytest.mark.parametrize(
    ("scales", "small"), [([0, 63, 159], True), ([62, 127], False), ([127, 160], False)]
)
def test_which_scales_are_small(scales, small):
    scale = torch.tensor(scales, dtype=torch.uint8).view(1, -1, 1)
    assert prepare_fp4_weight(scale.expand(-1, -1, 16), scale, format="mxfp4").small_scales == small


def test_a_huge_scale_that_is_called_small_gives_no_finite_number():
    packed = torch.full((1, 16, 16), 0x22, dtype=torch.uint8, device=DEVICE)
    weight = Fp4Weight(packed, packed[..., :1] * 0 + 250, None, "mxfp4", small_scales=True)
    x = torch.full((1, 32), 2.0**-20, dtype=torch.bfloat16, device=DEVICE)
    y = grouped_gemm(x, weight, torch.tensor([1], device=DEVICE), backend="triton")
    assert not y.isfinite().any()


def test_the_earlier_value_is_in_the_low_bits():
    packed = torch.full((1, 1, 16), 0xF1, dtype=torch.uint8)
    weight = prepare_fp4_weight(packed, BYTES[128].view(1, 1, 1), format="mxfp4")
    assert weight.dequantize()[0, 0, :2].tolist() == [1.0, -12.0]


def test_a_scale_below_fp16s_range_is_kept_with_fp16_input():
    packed = torch.full((1, 16, 16), 0x22, dtype=torch.uint8, device=DEVICE)
    weight = prepare_fp4_weight(packed, packed[..., :1] * 0 + (127 - 30), format="mxfp4")
    x = torch.full((1, 32), 2047 * 16, dtype=torch.float16, device=DEVICE)
    y = grouped_gemm(x, weight, torch.tensor([1], device=DEVICE), backend="triton")
    assert (y == 2047 * 16 * 32 * 2.0**-30).all()


PACKED, SCALE = (
    torch.full((2, 4, 16), 0x22, dtype=torch.uint8),
    torch.ones(2, 4, 2).to(torch.float8_e4m3fn),
)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (None, [1, 1]),
        (0.5, [0.5, 0.5]),
        (torch.tensor(3.0), [3, 3]),
        (torch.tensor([[2.0], [5.0]]), [2, 5]),
    ],
)
def test_the_global_scale_multiplies(given, meant):
    packed = PACKED.view(torch.float4_e2m1fn_x2)
    weight = prepare_fp4_weight(packed, SCALE, format="nvfp4", global_scale=given)
    assert weight.dequantize()[:, 0, 0].tolist() == meant
    assert weight.data.data_ptr() == PACKED.data_ptr()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format": "int4"}, ValueError, "nvfp4, mxfp4; got 'int4'"),
        ({"format": "mxfp4"}, TypeError, "float8_e8m0fnu.*got torch.float8_e4m3fn"),
        ({"packed": PACKED.int()}, TypeError, "got torch.int32"),
        ({"packed": PACKED[0]}, ValueError, r"got \(4, 16\)"),
        ({"packed": PACKED[..., :4]}, ValueError, "K a multiple of 16"),
        ({"scale": SCALE[..., :1]}, ValueError, r"\(2, 4, 2\); got \(2, 4, 1\)"),
        (
            {"global_scale": torch.ones(2, 2)},
            ValueError,
            r"each of the 2 groups; got shape \(2, 2\)",
        ),
        ({"global_scale": float("inf")}, ValueError, "finite; got inf"),
        ({"global_scale": torch.tensor([1, torch.inf])}, ValueError, "finite; got inf"),
        ({"scale": SCALE.view(torch.uint8) | 0xFF}, ValueError, r"NaN .* at \[0, 0, 0\]"),
        (
            {"format": "mxfp4", "scale": BYTES[248:].view(2, 4, 1)},
            ValueError,
            r"NaN \(byte 0xff\) at \[1, 3, 0\]",
        ),
        ({"global_scale": "1"}, TypeError, "global_scale"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        prepare_fp4_weight(**{"packed": PACKED, "scale": SCALE, "format": "nvfp4"} | change)
