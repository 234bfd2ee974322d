"""The linear, the quantiser and the router on inputs at the edges of their contracts."""

import pytest
import torch
from torch.nn import Parameter

from rocm_moe_plugin import (
    BackendUnavailableError,
    BlockScaleWeight,
    blockscale_linear,
    prepare_weight,
    quantize,
    select_experts,
)
from testing import oracles
from testing.machines import MI250X, MI300X, MI355X, RX7900, write_table
from testing.oracles import DEVICE, FN, FNUZ, random_input, random_weight, worst_row

both = pytest.mark.parametrize("backend", ["triton", "torch"])
layouts = pytest.mark.parametrize("layout", ["plain", "bpreshuffle"])
NANS = pytest.mark.parametrize(("fp8", "byte"), [(FN, 0x7F), (FN, 0xFF), (FNUZ, 0x80)], ids=str)


def with_nan(values, byte):
    values.view(torch.uint8)[1, 130] = byte
    return values


def layer(x, bias, data, scale):
    weight = BlockScaleWeight(data, scale, "plain")
    q, x_scale = quantize(x, dtype=data.dtype)
    y = blockscale_linear(x, weight, bias)
    from_fp8 = blockscale_linear(q, weight, x_scale=x_scale * scale.sum())
    return x_scale, y, from_fp8, *select_experts(x[0, :, :32], bias, 4)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_parameters_may_be_inputs_under_torch_compile(mode):
    weight = prepare_weight(*random_weight(32, 256), layout="plain")
    inputs = random_input(2, 3, 256), random_input(32), weight.data, weight.scale
    parameters = [Parameter(tensor) for tensor in inputs]
    with mode():
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(*parameters)
        for results in compiled, layer(*parameters):
            assert all(map(torch.equal, results, layer(*inputs)))
            assert all(
                result.requires_grad == (mode is torch.enable_grad) for result in results[:4]
            )


def test_a_bias_added_after_aiters_gemm_gets_no_gradient(tables, pretend):
    write_table(tables["plain"], MI355X, [(16, 128)])
    pretend(MI355X)
    weight, bias = prepare_weight(*random_weight(16, 128), layout="plain"), random_input(16)
    y = blockscale_linear(random_input(2, 128), weight, Parameter(bias), backend="aiter")
    with pytest.raises(RuntimeError, match="blockscale_linear has no gradient"):
        y.sum().backward()


@NANS
@pytest.mark.parametrize("gpu", [None, MI250X, RX7900], ids=str)
def test_a_nan_weight_is_refused_where_it_would_be_read_as_a_number(gpu, fp8, byte, pretend):
    if gpu:
        pretend(gpu)
    weight, scale = random_weight(16, 256, fp8)
    with_nan(weight, byte)
    with pytest.raises(ValueError, match=r"NaN .* at \[1, 130\]"):
        prepare_weight(weight, scale)
    with pytest.raises(ValueError, match="NaN"):
        BlockScaleWeight(weight, scale, "plain").to("cpu")


@both
@NANS
def test_a_nan_in_fp8_input_fills_its_row(fp8, byte, backend):
    weight = BlockScaleWeight(*random_weight(32, 256, fp8), "plain")
    x, x_scale = oracles.quantized(random_input(3, 256), fp8)
    y = blockscale_linear(with_nan(x, byte), weight, x_scale=x_scale, backend=backend)
    assert y.isnan().sum(1).tolist() == [0, 32, 0]


@both
@pytest.mark.parametrize(("one", "nan"), [(1.0, torch.nan), (127, 255)], ids=["fp32", "e8m0"])
def test_a_nan_scale_reaches_the_outputs_that_it_scales(one, nan, backend):
    def scales(*rows):
        dtype = torch.uint8 if nan == 255 else torch.float32
        return torch.tensor(rows, dtype=dtype, device=DEVICE)

    weight = prepare_weight(random_weight(144, 256)[0], scales([one, one], [one, nan]))
    x, x_scale = random_input(2, 256).to(weight.data.dtype), scales([one, one], [nan, one])
    y = blockscale_linear(x, weight, x_scale=x_scale, backend=backend)
    assert y.isnan().tolist() == [[False] * 128 + [True] * 16, [True] * 144]


@both
@layouts
@pytest.mark.parametrize(
    "restride",
    [lambda t: t.T.contiguous().T, lambda t: t.repeat(1, 2)[:, : t.shape[1]]],
    ids=["column-major", "padded"],
)
def test_a_hand_built_weight_may_have_any_strides(restride, layout, backend):
    weight, x = prepare_weight(*random_weight(144, 256), layout=layout), random_input(3, 256)
    strided = BlockScaleWeight(restride(weight.data), restride(weight.scale), layout)
    assert torch.equal(*(blockscale_linear(x, w, backend=backend) for w in (strided, weight)))


def zeros(n, k, *, marked=False):
    data = torch.zeros(n, k).to(FN)
    data.is_shuffled = marked
    return data


@pytest.mark.parametrize(
    ("fields", "error", "quoted"),
    [
        ((zeros(16, 256), torch.ones(1, 2), "shuffled"), ValueError, "'shuffled'"),
        ((zeros(16, 256, marked=True), torch.ones(1, 2), "plain"), ValueError, "is_shuffled"),
        ((zeros(24, 256), torch.ones(1, 2), "bpreshuffle"), ValueError, r"\(24, 256\)"),
        ((zeros(16, 256), torch.ones(16, 1), "plain"), ValueError, r"\(1, 2\); got \(16, 1\)"),
        ((zeros(16, 256), torch.ones(1, 4), "plain", 64), ValueError, "must be 128.* got 64"),
        ((zeros(16, 256), torch.ones(1, 2).to(torch.uint8), "plain"), TypeError, "uint8"),
        ((zeros(16, 256), torch.ones(1, 2, device="meta"), "plain"), ValueError, "meta"),
        ((zeros(16, 256).bfloat16(), torch.ones(1, 2), "plain"), TypeError, "bfloat16"),
    ],
)
def test_a_hand_built_weight_whose_fields_do_not_fit_is_refused(fields, error, quoted):
    with pytest.raises(error, match=quoted):
        blockscale_linear(torch.zeros(2, 256), BlockScaleWeight(*fields))


@pytest.mark.parametrize("backend", [None, "aiter", "triton", "torch"])
def test_an_empty_batch_reads_nothing_on_the_host(backend, tables, pretend):
    """Meta tensors have no values, so a host read or a launch would raise."""
    write_table(tables["bpreshuffle"], MI300X, [(16, 256)])
    aiter, x = pretend(MI300X), torch.empty(0, 256, dtype=torch.bfloat16, device="meta")
    weight = prepare_weight(zeros(16, 256).to("meta"), torch.ones(1, 2, device="meta"))
    q, x_scale = quantize(x)
    assert (q.shape, x_scale.shape) == ((0, 256), (0, 2))
    assert blockscale_linear(x, weight, backend=backend).shape == (0, 16)
    assert blockscale_linear(q, weight, x_scale=x_scale, backend=backend).shape == (0, 16)
    routes = select_experts(x, x.new_empty(256), 8, backend=backend)
    assert [route.shape for route in routes] == [(0, 8)] * 2 and aiter.calls == []


def far_apart(values, dim):
    """The same matrix, with a stride of 2^30. On a CPU only the pages that it uses are touched."""
    strides = (1 << 30, 1) if dim == 0 else (1, 1 << 30)
    memory = values.new_empty((values.shape[dim] - 1 << 30) + values.shape[1 - dim])
    return memory.as_strided(values.shape, strides).copy_(values)


@pytest.mark.parametrize("dim", [0, 1])
def test_scales_with_offsets_past_2_to_the_31(dim, request):
    if DEVICE == "cpu":  # where the scales go to the kernel as they are
        request.getfixturevalue("pretend")(MI355X)
    raw = random_weight(16, 384)
    weight = prepare_weight(*raw)
    x, x_scale = oracles.quantized(random_input(3, 384), weight.data.dtype)
    y = blockscale_linear(x, weight, x_scale=far_apart(x_scale, dim), backend="triton")
    assert worst_row(y, oracles.linear(x, *raw, x_scale=x_scale)) < oracles.ROW_ERROR[y.dtype]


def test_rows_with_offsets_past_2_to_the_31():
    x, weight = random_input(3, 128), prepare_weight(*random_weight(16, 128))
    for call in (
        lambda x: blockscale_linear(x, weight, backend="triton"),
        lambda x: select_experts(x, None, 4, backend="triton")[0],
        lambda x: quantize(x)[1],
    ):
        assert torch.equal(call(far_apart(x, 0)), call(x))


@pytest.mark.parametrize(("n", "k"), [(1 << 23, 128), (16, 1 << 22)])
def test_triton_refuses_a_weight_whose_tile_would_overflow_32_bits(n, k, pretend):
    pretend(MI355X)
    data, scale = torch.empty(n, k, dtype=FN, device="meta"), (-(-n // 128), k // 128)
    weight = BlockScaleWeight(data, torch.empty(scale, device="meta"), "plain")
    with pytest.raises(BackendUnavailableError, match=f"not {max(n, k)}"):
        blockscale_linear(torch.empty(1, k, device="meta"), weight, backend="triton")
