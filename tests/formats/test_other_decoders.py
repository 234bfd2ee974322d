"""Our kernels read checkpoints' bytes as compressed-tensors and transformers do, to the bit."""

import pytest
import torch

from rocm_moe_plugin import grouped_gemm, prepare_fp4_weight, prepare_int4_weight
from testing.grouped import backends
from testing.oracles import DEVICE

N, K = 24, 256


def as_multiplied(weight, backend, dtype=torch.bfloat16):
    """The weight's values [N, K], by multiplying the identity."""
    identity, sizes = torch.eye(K, dtype=dtype, device=DEVICE), torch.tensor([K], device=DEVICE)
    return grouped_gemm(identity, weight.to(DEVICE), sizes, backend=backend).T.cpu()


def dequantize(values, scale, type, strategy, global_scale=None):
    from compressed_tensors import quantization

    size = K // scale.shape[1]
    args = quantization.QuantizationArgs(num_bits=4, type=type, strategy=strategy, group_size=size)
    return quantization.dequantize(values, scale, args=args, global_scale=global_scale)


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
