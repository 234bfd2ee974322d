"""The quantiser and the linear as AMD code, against float64."""

import pytest
import torch

from rocm_moe_plugin import blockscale_linear, prepare_weight
from rocm_moe_plugin.kernels.launch import Launch
from testing import oracles
from testing.emulated import emulated


def assert_right(m, n, k, layout, *, dtype=torch.bfloat16, has_bias=False, launch=None):
    from rocm_moe_plugin.gemm.linear import triton_backend

    raw, x = oracles.random_weight(n, k, device="cpu"), oracles.random_input(m, k, device="cpu")
    weight, x = prepare_weight(*raw, layout=layout), x.to(dtype)
    bias = torch.randn(n, dtype=dtype) if has_bias else None
    if launch:
        y = triton_backend.blockscale_linear(x, None, weight, bias, dtype, launch)
    else:
        y = blockscale_linear(x, weight, bias, backend="triton")
    error = oracles.worst_row(y, oracles.linear(x, *raw, bias, fp8=weight.data.dtype))
    assert error < oracles.ROW_ERROR[dtype], (k, error)


@emulated("quantize")
@pytest.mark.parametrize(("dtype", "k"), [(torch.bfloat16, 256), (torch.float16, 165)], ids=str)
def test_quantize_is_exact(gpu, dtype, k):
    from rocm_moe_plugin.gemm.linear import triton_backend

    x, fp8 = oracles.random_input(19, k, dtype=dtype, device="cpu"), getattr(torch, gpu.device.fp8)
    x[3] = 0
    (q, scale), (right, right_scale) = triton_backend.quantize(x, fp8), oracles.quantized(x, fp8)
    assert torch.equal(q.view(torch.uint8), right.view(torch.uint8))
    assert torch.equal(scale, right_scale)


@emulated("blockscale_linear")
@pytest.mark.parametrize("layout", ["plain", "bpreshuffle"])
@pytest.mark.parametrize("m", [3, 12, 40], ids=["folded", "decode", "batch"])
def test_one_to_four_k_steps(gpu, m, layout):
    for k in 128, 256, 384, 512:
        assert_right(m, 80, k, layout)


@emulated("blockscale_linear")
@pytest.mark.parametrize("m", [1, 17])
def test_split_k_with_odd_and_even_steps(gpu, m):
    assert_right(m, 80, 13 * 128, "bpreshuffle", has_bias=True)


@emulated("blockscale_linear")
def test_split_k_gives_the_same_bits_in_any_order_of_workgroups(gpu):
    from rocm_moe_plugin.gemm.linear import triton_backend

    weight, runs = prepare_weight(*oracles.random_weight(16, 512, device="cpu")), []
    x, launch = oracles.random_input(16, 512, device="cpu"), Launch(16, 64, 4, quantizes=True)
    for gpu.seed in range(4):
        runs.append(triton_backend.blockscale_linear(x, None, weight, None, torch.float32, launch))
    assert all(torch.equal(runs[0], run) for run in runs[1:])


@emulated("blockscale_linear")
@pytest.mark.parametrize(
    "launch",
    [
        Launch(8, 64, 2, stages=1, quantizes=True, block_k=256, sums_apart=True),
        Launch(16, 16, warps=1, stages=1, block_k=512),
        Launch(16, 64, stages=3, block_k=256, waves_per_eu=2),
    ],
    ids=["summed by a second launch", "one wave", "three stages"],
)
def test_launches_that_only_tuning_selects(gpu, launch):
    for k in 768, 896:
        assert_right(7, 80, k, "bpreshuffle", has_bias=True, launch=launch)


@emulated("linear_gemv")
@pytest.mark.parametrize("layout", ["plain", "bpreshuffle"])
def test_the_gemv_with_odd_and_even_k_steps(gpu, layout):
    launch = Launch(16, 128, 3, weight_left=True, quantizes=layout == "plain", gemv=True)
    for k in 768, 1152:
        assert_right(2, 80, k, layout, has_bias=True, launch=launch)


@emulated("blockscale_linear")
def test_ragged_edges_in_fp16(gpu):
    for k in 165, 293:
        assert_right(5, 67, k, "plain", dtype=torch.float16, has_bias=True)


@emulated("blockscale_linear")
@pytest.mark.parametrize(
    "launch",
    [Launch(128, 128, warps=8), Launch(64, 128, splits=2, stages=3)],
    ids=["the rule's", "three stages"],
)
def test_prefill_tiles(gpu, launch):
    """The rules keep these tiles for problems too large to emulate."""
    for k in 384, 512:
        assert_right(130, 144, k, "bpreshuffle", launch=launch)
