"""Our kernels read checkpoints' bytes as compressed-tensors and transformers do, to the bit."""

import pytest
import torch

from rocm_moe_plugin import (
    grouped_gemm,
    prepare_fp4_weight,
    prepare_int4_weight,
    prepare_mxfp8_weight,
)
from testing.grouped import backends
from testing.oracles import DEVICE

N, K = 24, 256


def as_multiplied(weight, backend, dtype=torch.bfloat16):
    """The last matrix's values [N, K], by multiplying the identity."""
    identity = torch.eye(K, dtype=dtype, device=DEVICE)
    sizes = torch.tensor([0] * (weight.shape[0] - 1) + [K], device=DEVICE)
    return grouped_gemm(identity, weight.to(DEVICE), sizes, backend=backend).T.cpu()


def dequantize(values, scale, type, strategy, global_scale=None, zero=None, bits=4):
    from compressed_tensors import quantization

    size = K // scale.shape[1]
    args = quantization.QuantizationArgs(
        num_bits=bits, type=type, strategy=strategy, group_size=size
    )
    return quantization.dequantize(values, scale, zero, args=args, global_scale=global_scale)


@backends
@pytest.mark.parametrize(
    ("group", "dtype"), [(32, torch.bfloat16), (64, torch.float16), (128, torch.bfloat16)]
)
def test_int4(group, dtype, backend):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    codes = torch.randint(-8, 8, (N, K), dtype=torch.int8)
    scale = (torch.randn(N, K // group) / 50).to(dtype)
    weight = prepare_int4_weight(compressors.pack_to_int32(codes, 4)[None], scale[None])
    right = dequantize(codes, scale, "int", "group")
    assert torch.equal(as_multiplied(weight, backend, dtype), right)


@backends
@pytest.mark.parametrize(
    ("rows", "group", "dtype"), [(N, 32, torch.bfloat16), (13, 128, torch.float16)]
)
def test_int4_with_zero_points(rows, group, dtype, backend):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    codes, zero = (torch.randint(-8, 8, (2, rows, k), dtype=torch.int8) for k in (K, K // group))
    scale = (torch.randn(zero.shape) / 50).to(dtype)
    packed = torch.stack([compressors.pack_to_int32(matrix, 4) for matrix in codes])
    weight = prepare_int4_weight(packed, scale, zero=zero + 8)
    right = dequantize(codes[1], scale[1], "int", "group", zero=zero[1])
    assert torch.equal(as_multiplied(weight, backend, dtype), right)


@backends
def test_mxfp8(backend):
    mx = pytest.importorskip("compressed_tensors.compressors.mx_utils")
    values = torch.randn(N, K).mul(50).to(torch.float8_e4m3fn)
    scale = torch.randint(110, 140, (N, K // 32), dtype=torch.uint8)
    right = dequantize(values, mx.decompress_mx_scale(scale), "float", "group", bits=8)
    weight = prepare_mxfp8_weight(values[None], scale[None])
    assert torch.equal(as_multiplied(weight, backend), right)


@backends
def test_nvfp4(backend):
    helpers = pytest.importorskip("compressed_tensors.compressors.nvfp4.helpers")
    packed = torch.randint(256, (N, K // 2), dtype=torch.uint8)
    scale = (torch.rand(N, K // 16) * 448).to(torch.float8_e4m3fn)
    values = helpers.unpack_fp4_from_uint8(packed, N, K, torch.float32)
    right = dequantize(values, scale.float(), "float", "tensor_group", torch.tensor([4096.0]))
    weight = prepare_fp4_weight(packed[None], scale[None], format="nvfp4", global_scale=1 / 4096)
    assert torch.equal(as_multiplied(weight, backend).float(), right)


@backends
@pytest.mark.parametrize("stored_as", [torch.uint8, torch.int8, torch.float4_e2m1fn_x2], ids=str)
def test_mxfp4_in_gpt_oss_blocks(stored_as, backend):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")

    blocks = torch.randint(256, (1, N, K // 32, 16), dtype=torch.uint8)
    scales = torch.randint(110, 140, (1, N, K // 32), dtype=torch.uint8)
    right = mxfp4.convert_moe_packed_tensors(blocks, scales)[0].T.cpu()
    weight = prepare_fp4_weight(blocks.view(stored_as), scales, format="mxfp4")
    assert torch.equal(as_multiplied(weight, backend), right)
