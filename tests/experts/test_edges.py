"""The experts and the grouped GEMM at the API's edges: odd strides, NaN, no rows, bad weights."""

import dataclasses

import pytest
import torch

from rocm_moe_plugin import grouped_gemm, prepare_channel_weight, prepare_int4_weight
from rocm_moe_plugin.formats.weight import unflatten
from testing.formats import Layer, make_weight
from testing.launches import launches
from testing.machines import MI300X
from testing.oracles import DEVICE, FN

kinds = pytest.mark.parametrize("kind", ["int4_g32", "mxfp4", "fp8_channel_shuffled"])


def spread(tensor, dim, stride):
    """The same values with a huge stride along `dim`. The gaps are never touched, and cost none."""
    rest = tensor.movedim(dim, 0)
    memory = tensor.new_empty((len(rest) - 1) * stride + rest[0].numel())
    view = memory.as_strided(rest.shape, (stride, *rest[0].contiguous().stride()))
    return view.copy_(rest).movedim(0, dim)


def grouped(weight):
    x = torch.linspace(-1, 1, 3 * weight.shape[2], device=DEVICE).view(3, -1).bfloat16()
    return grouped_gemm(x, weight, torch.tensor([1, 0, 2], device=DEVICE), backend="triton")


@pytest.mark.parametrize("kind", ["mxfp4", "fp8_channel_shuffled"])
def test_an_expert_that_lies_past_32_bit_offsets(kind):
    layer = Layer(kind, 3, 64, 32)
    x, weights, ids = layer.inputs(2, top_k=3)
    right = layer(x, weights, ids), grouped(layer.w13)
    layer.w13 = dataclasses.replace(layer.w13, data=spread(layer.w13.data, 0, 1 << 30))
    assert torch.equal(layer(x, weights, ids), right[0])
    assert torch.equal(grouped(layer.w13), right[1])


def test_scales_that_lie_past_32_bit_offsets():
    weight = make_weight("mxfp4", 3, 16, 96)[0]
    far = dataclasses.replace(weight, scale=spread(weight.scale, 2, 1 << 30))
    assert torch.equal(grouped(far), grouped(weight))


@kinds
def test_hand_built_weights_with_any_strides(kind):
    weight = make_weight(kind, 3, 32, 64)[0]
    tensors, options = weight.flatten()
    for dim, stride in (1, 3 * 64 + 1), (2, 3 * 32):
        others = [spread(tensor, 0, 2 * tensor[0].numel()) for tensor in tensors[1:]]
        odd = unflatten(weight.spec.name, [spread(weight.data, dim, stride), *others], options)
        assert torch.equal(grouped(odd), grouped(weight))


@pytest.mark.parametrize("kind", ["int4_g32", "fp8_channel"])
@pytest.mark.parametrize("name", ["w13", "w2"])
def test_a_nan_scale_reaches_the_tokens_that_pick_its_expert(kind, name):
    layer = Layer(kind, 2, 64, 32)
    getattr(layer, name).scale[1, 5] = torch.nan
    x, weights, ids = layer.inputs(2, top_k=1)
    ids[:, 0] = torch.tensor([0, 1])
    y = layer(x, weights, ids)
    assert y[0].isfinite().all() and y[1, 5].isnan()
    assert torch.equal(y.isnan(), layer(x, weights, ids, backend="torch").isnan())


@kinds
def test_an_empty_batch_launches_nothing_and_reads_nothing_on_the_host(kind, pretend):
    pretend(MI300X)
    layer = Layer(kind, 2, 64, 32)
    inputs, sizes = layer.inputs(0), torch.zeros(2, dtype=torch.int32)
    with launches() as seen:
        assert layer(*inputs).shape == grouped_gemm(inputs[0], layer.w13, sizes).shape == (0, 64)
    assert set(seen) <= {"new_zeros"}


def test_the_grouped_gemm_compiles_with_a_parameter_in_its_weight():
    weight = make_weight("int4_g32", 3, 16, 64)[0]
    held = dataclasses.replace(weight, scale=torch.nn.Parameter(weight.scale))
    compiled = torch.compile(grouped, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(held), grouped(weight))


@kinds
def test_a_weight_survives_saving_and_moving(kind, tmp_path):
    weight = make_weight(kind, 3, 16, 64)[0]
    torch.save(weight.to("cpu").state_dict(), tmp_path / "weight.pt")
    loaded = type(weight)(**torch.load(tmp_path / "weight.pt")).to(DEVICE)
    assert torch.equal(grouped(loaded), grouped(weight))


PACKED, FP8 = torch.zeros(2, 4, 32, dtype=torch.int32), torch.zeros(2, 4, 32).to(FN)
NAN = torch.full((2, 4, 32), torch.nan).to(FN)
SHUFFLED = FP8.clone()
SHUFFLED.is_shuffled = True


@pytest.mark.parametrize(
    ("prepare", "values", "scale", "error", "message"),
    [
        (prepare_int4_weight, PACKED, (2, 4, 16), ValueError, "means groups of 16"),
        (prepare_int4_weight, PACKED, (2, 4, 1), ValueError, "means groups of 256"),
        (prepare_int4_weight, PACKED, (2, 8, 4), ValueError, r"got \(2, 8, 4\)"),
        (prepare_int4_weight, PACKED.byte(), (2, 4, 8), TypeError, "got torch.uint8"),
        (prepare_channel_weight, FP8, (2, 1, 4), ValueError, r"got \(2, 1, 4\)"),
        (prepare_channel_weight, PACKED, (2, 4), TypeError, "got torch.int32"),
        (prepare_channel_weight, NAN, (2, 4), ValueError, r"NaN .* at \[0, 0, 0\]"),
        (prepare_channel_weight, SHUFFLED, (2, 4), ValueError, "is_shuffled is True"),
    ],
)
def test_what_cannot_be_prepared_is_refused_with_the_value(prepare, values, scale, error, message):
    with pytest.raises(error, match=message):
        prepare(values, torch.ones(scale))
