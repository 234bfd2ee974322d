import pytest
import torch

from rocm_moe_plugin import prepare_weight
from testing.machines import MI250X, MI300X, MI355X
from testing.oracles import DEVICE, FN, FNUZ, dequantized, random_weight


def as_fp8(values, dtype):
    row = torch.zeros(16, 128, dtype=torch.uint8)
    row[0, : len(values)] = torch.tensor(values, dtype=torch.uint8)
    return row.view(dtype)


def test_the_shuffled_layout_is_aiters():
    weight, scale = random_weight(48, 256)
    n, k = torch.arange(48)[:, None], torch.arange(256)
    offset = n // 16 * 16 * 256 + k // 16 * 256 + n % 16 * 16 + k % 16
    data = prepare_weight(weight, scale, layout="bpreshuffle").data
    assert data.shape == weight.shape and data.is_contiguous()
    assert torch.equal(data.view(torch.uint8).flatten()[offset], weight.view(torch.uint8))


@pytest.mark.parametrize("layout", ["plain", "bpreshuffle", None])
@pytest.mark.parametrize("experts", [(), (3,)])
def test_dequantize_is_in_the_logical_order_and_inputs_are_untouched(layout, experts):
    weight = torch.randn(*experts, 144, 512, device=DEVICE).to(FN)[..., 128:384]  # padded rows
    scale = torch.rand(*experts, 2, 2, device=DEVICE)
    before = weight.float(), scale.clone()
    prepared = prepare_weight(weight, scale, layout=layout)
    assert torch.equal(prepared.dequantize(), dequantized(weight, scale, 128).float())
    assert torch.equal(weight.float(), before[0]) and torch.equal(scale, before[1])


@pytest.mark.parametrize(
    "scale",
    [
        torch.ones(1, 1),
        torch.tensor([[127]], dtype=torch.uint8),
        torch.ones(1, 1).to(torch.float8_e8m0fnu),
    ],
    ids=["fp32", "e8m0 bytes", "e8m0"],
)
def test_conversion_to_fnuz(scale, pretend):
    pretend(MI300X)
    weight = as_fp8([0x00, 0x80, 0x38, 0x7E, 0x7F], FN)
    prepared = prepare_weight(weight, scale, layout="plain")
    for _ in range(2):  # a second conversion changes nothing
        assert prepared.data.dtype == FNUZ
        assert prepared.data.view(torch.uint8)[0, :5].tolist() == [0x00, 0x00, 0x38, 0x7E, 0x80]
        assert prepared.scale.tolist() == [[2.0]]
        assert prepared.dequantize()[0, :4].tolist() == [0, 0, 1, 448]
        prepared = prepare_weight(prepared.data, prepared.scale, layout="plain")
    assert weight.view(torch.uint8)[0, 1] == 0x80


@pytest.mark.parametrize(("top", "value"), [(0x7E, 224), (0x7F, 240)])
def test_conversion_from_fnuz(top, value, pretend):
    pretend(MI355X)
    prepared = prepare_weight(as_fp8([0x40, top, 0x80 | top], FNUZ), torch.ones(1, 1))
    assert prepared.data.dtype == FN
    assert prepared.dequantize()[0, :3].tolist() == [1, value, -value]


@pytest.mark.parametrize(
    ("n", "k", "layout"), [(2112, 256, "bpreshuffle"), (24, 256, "plain"), (32, 192, "plain")]
)
def test_the_default_layout_on_cdna(n, k, layout, pretend):
    pretend(MI250X)
    assert prepare_weight(*random_weight(n, k)).layout == layout


def test_a_shuffled_weight_is_not_shuffled_again():
    prepared = prepare_weight(*random_weight(16, 128), layout="bpreshuffle")
    with pytest.raises(ValueError, match="is_shuffled"):
        prepare_weight(prepared.data, prepared.scale)


@pytest.mark.parametrize(
    ("change", "error", "quoted"),
    [
        ({"weight": torch.zeros(24, 256)}, TypeError, "got torch.float32"),
        ({"weight": torch.zeros(24, 256).to(torch.float8_e5m2)}, TypeError, "e5m2"),
        ({"weight": torch.zeros(256).to(FN)}, ValueError, r"\(256,\)"),
        ({"weight": torch.zeros(0, 256).to(FN)}, ValueError, r"\(0, 256\)"),
        ({"scale": torch.ones(24, 1)}, ValueError, r"\(1, 2\); got \(24, 1\)"),
        ({"scale": torch.ones(1, 2).int()}, TypeError, "int32"),
        ({"scale": 1.0}, TypeError, "1.0"),
        ({"layout": "shuffled"}, ValueError, "bpreshuffle; got 'shuffled'"),
        ({"layout": "bpreshuffle"}, ValueError, "N=24 .* Use layout='plain'"),
    ],
)
def test_bad_arguments_are_quoted(change, error, quoted):
    with pytest.raises(error, match=quoted):
        prepare_weight(
            **{"weight": torch.zeros(24, 256).to(FN), "scale": torch.ones(1, 2)} | change
        )
