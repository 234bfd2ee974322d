"""GEMM faults that users of vLLM, SGLang and aiter have hit, on every backend that has a say."""

import pytest
import torch

from rocm_moe_plugin import blockscale_linear, prepare_weight
from testing import oracles
from testing.machines import MI355X, write_table
from testing.oracles import DEVICE, FN, random_input, random_weight, worst_row

layouts = pytest.mark.parametrize("layout", ["plain", "bpreshuffle"])


@pytest.fixture(params=["triton", "torch", "aiter"])
def backend(request, tables):
    if request.param == "aiter":
        write_table(tables["bpreshuffle"], MI355X, [(16, 128), (16, 256)], library="cktile")
        request.getfixturevalue("pretend")(MI355X)
    return request.param


def ones(*shape):
    return torch.ones(shape, device=DEVICE)


@layouts
def test_a_layout_is_read_as_it_was_written(layout, backend):
    rows = torch.arange(16.0, device=DEVICE)
    weight = prepare_weight(rows[:, None].repeat(1, 128).to(FN), ones(1, 1), layout=layout)
    y = blockscale_linear(ones(1, 128).bfloat16(), weight, backend=backend)
    assert y[0].tolist() == (128 * rows).tolist()
    assert weight.dequantize()[:, 77].tolist() == rows.tolist()


@layouts
@pytest.mark.parametrize("m", [2, 3])
@pytest.mark.parametrize("by_column", [False, True])
def test_activation_scales_are_read_by_their_strides(by_column, m, layout, backend):
    x_scale = torch.tensor([[1.0, 2], [4, 8], [16, 32]], device=DEVICE)[:m]
    x_scale = x_scale.T.contiguous().T if by_column else x_scale
    weight = prepare_weight(ones(16, 256).to(FN), ones(1, 2), layout=layout)
    y = blockscale_linear(
        ones(m, 256).to(weight.data.dtype), weight, x_scale=x_scale, backend=backend
    )
    assert y[:, 0].tolist() == [384, 1536, 6144][:m]


@pytest.mark.parametrize("backend", ["triton", "torch"], indirect=True)
def test_a_width_that_cuts_a_scale_block(backend):
    weight = prepare_weight(ones(16, 192).to(FN), torch.tensor([[1.0, 2.0]], device=DEVICE))
    assert blockscale_linear(ones(2, 192).half(), weight, backend=backend).unique().tolist() == [
        256
    ]


@pytest.mark.parametrize("m", [1, 255, 256, 257])
def test_a_narrow_weight_works_at_token_counts_that_aiter_has_no_kernel_for(m, tables, pretend):
    write_table(tables["bpreshuffle"], MI355X, [(32, 4096)], ms=[16, 255], library="cktile")
    aiter = pretend(MI355X)
    weight = prepare_weight(ones(32, 4096).to(FN), ones(1, 32))
    assert weight.layout == "bpreshuffle"
    assert blockscale_linear(ones(m, 4096).bfloat16(), weight).unique().tolist() == [4096]
    assert bool(aiter.calls) == (m < 256)


@layouts
def test_the_last_scale_row_covers_half_a_block(layout, backend):
    scale = torch.arange(1.0, 18, device=DEVICE)[:, None]
    weight = prepare_weight(ones(2112, 128).to(FN), scale, layout=layout)
    y = blockscale_linear(ones(1, 128).bfloat16(), weight, backend=backend)
    assert y[0, -65:].tolist() == [2048] + [2176] * 64


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4, 128, 4096), (4, 7168, 4096), (8192, 512, 4096)])
def test_runs_repeat_bitwise(shape):
    """The interpreter always runs programs in one order. The emulator's tests vary it."""
    m, n, k = shape
    x, weight = random_input(m, k), prepare_weight(*random_weight(n, k))
    first, *rest = (blockscale_linear(x, weight, backend="triton") for _ in range(50))
    assert all(torch.equal(first, y) for y in rest)


@layouts
@pytest.mark.parametrize(
    "shape",
    [
        *[(m, 256, 512) for m in (12, 64)],
        *(
            pytest.param(s, marks=pytest.mark.gpu)
            for s in [(12, 28672, 512), (64, 28672, 512), (4096, 2560, 4096)]
        ),
    ],
)
def test_the_error_does_not_grow_with_m(shape, layout):
    m, n, k = shape
    x, (weight, scale) = random_input(m, k), random_weight(n, k)
    prepared = prepare_weight(weight, scale, layout=layout)
    expected = oracles.linear(x, weight, scale, fp8=prepared.data.dtype)
    assert worst_row(blockscale_linear(x, prepared, backend="triton"), expected) < 0.0025


@pytest.mark.parametrize("lead", [(0,), (2, 0)])
def test_an_empty_batch(lead, backend):
    weight = prepare_weight(ones(2112, 256).to(FN), ones(17, 2))
    y = blockscale_linear(ones(*lead, 256).bfloat16(), weight, backend=backend)
    assert (y.shape, y.dtype) == ((*lead, 2112), torch.bfloat16)
