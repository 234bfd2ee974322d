import pytest
import torch

from rocm_moe_plugin import quantize
from rocm_moe_plugin.gemm.linear import torch_backend, triton_backend
from testing import oracles
from testing.machines import MI300X
from testing.oracles import DEVICE, FN, FNUZ, random_input

both = pytest.mark.parametrize("backend", [triton_backend, torch_backend], ids=["triton", "torch"])
fp8_types = pytest.mark.parametrize("fp8", [FN, FNUZ], ids=["fn", "fnuz"])


def assert_quantizes(result, x, fp8):
    values, scale = oracles.quantized(x, fp8)
    assert result[0].dtype == fp8
    assert torch.equal(result[1], scale)
    assert torch.equal(result[0].float(), values.float())


@both
@fp8_types
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 128), (37, 640), (3, 1), (18, 200)])
def test_values_and_scales_are_exact(shape, dtype, fp8, backend):
    x = random_input(*shape, dtype=dtype)
    assert_quantizes(backend.quantize(x, fp8), x, fp8)


@fp8_types
def test_every_fp8_value_and_every_midpoint_rounds_as_torch_does(fp8):
    limit = 448 if fp8 == FN else 224
    grid = torch.arange(127, dtype=torch.uint8).view(fp8).float()
    middle = (grid[1:] + grid[:-1]) / 2
    rows = [grid[:-1], middle, middle.nextafter(grid[1:]), middle.nextafter(grid[:-1])]
    x = torch.nn.functional.pad(torch.stack(rows), (0, 2), value=limit).to(DEVICE)
    x = torch.cat([x, -x])
    assert_quantizes(triton_backend.quantize(x, fp8), x, fp8)


@both
def test_a_tiny_negative_does_not_become_the_fnuz_nan(backend):
    x = torch.zeros(1, 128, device=DEVICE)
    x[0, 0], x[0, 1] = 1.0, -1e-9
    assert backend.quantize(x, FNUZ)[0].view(torch.uint8)[0, :3].tolist() == [0x7E, 0, 0]


@both
@fp8_types
def test_zeros_stay_zeros_and_nan_is_not_hidden(fp8, backend):
    x = torch.zeros(2, 256, device=DEVICE)
    x[1, 200] = torch.nan
    values, scale = backend.quantize(x, fp8)
    assert not values[0].float().any() and (scale[0] > 0).all()
    assert scale.isnan().tolist() == [[False, False], [False, True]]


def test_column_major_scales_have_truthful_strides():
    x = random_input(5, 384)
    result = triton_backend.quantize(x, FN, column_major=True)
    assert result[1].stride() == (1, 5)
    assert_quantizes(result, x, FN)


def test_gated():
    x = random_input(5, 512)
    expected = torch.nn.functional.silu(x[:, :256].double()) * x[:, 256:]
    values, scale = triton_backend.quantize(x, FN, gated=True)
    assert torch.allclose(scale, oracles.quantized(expected, FN)[1], rtol=1e-5, atol=0)
    assert oracles.worst_row(oracles.dequantized(values, scale), expected) < 2**-4


@pytest.mark.parametrize("shape", [(256,), (0, 256), (2, 3, 200)])
def test_any_leading_shape(shape):
    x = random_input(*shape)
    assert_quantizes(quantize(x, dtype=FN), x, FN)
    compiled = torch.compile(quantize, fullgraph=True, backend="aot_eager")
    assert_quantizes(compiled(x), x, quantize(x)[0].dtype)


def test_the_default_type_is_the_devices(pretend):
    pretend(MI300X)
    x = random_input(4, 512)[:, ::2]
    assert_quantizes(quantize(x), x, FNUZ)


def test_bad_arguments_are_quoted():
    with pytest.raises(TypeError, match="int32"):
        quantize(torch.zeros(2, 128).int())
    with pytest.raises(TypeError, match="e5m2"):
        quantize(torch.zeros(2, 128), dtype=torch.float8_e5m2)
    with pytest.raises(ValueError, match="scalar"):
        quantize(torch.tensor(1.0))
