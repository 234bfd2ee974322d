"""Each GPU's decoding of four-bit weights, to the bit: every code in each place of a word."""

import pytest
import torch
import triton
import triton.language as tl

from rocm_moe_plugin.formats.spec import FORMATS
from rocm_moe_plugin.kernels.cdna_convert import link_options
from rocm_moe_plugin.kernels.launch import Launch
from testing.emulated import ARCHS, RADEONS, emulated
from testing.formats import fp4_values, int4_values

BF16, FP16 = torch.bfloat16, torch.float16


def words(firsts):
    """Words whose codes count up from these."""
    return ((firsts + torch.arange(8)) % 16 << torch.arange(0, 32, 4)).sum(1, keepdim=True).int()


def decoded(gpu, name, word, scale, zero, dtype, small_scales=False):
    from rocm_moe_plugin.kernels.loops.four_bit_values import decode
    from rocm_moe_plugin.kernels.product import WeightKind, tile_constants

    @triton.jit
    def run(
        word_ptr, scale_ptr, zero_ptr, y_ptr,
        DECODER: tl.constexpr, FORMAT: tl.constexpr, SMALL: tl.constexpr, DECODE: tl.constexpr,
    ):  # fmt: skip
        at = tl.program_id(0) * 256 + tl.arange(0, 256)[:, None]
        word, scale = tl.load(word_ptr + at), tl.load(scale_ptr + at)
        zero = None if zero_ptr is None else tl.load(zero_ptr + at)
        values = DECODER(word, scale, zero, y_ptr.dtype.element_ty, FORMAT, SMALL, DECODE)
        tl.store(y_ptr + at * 8 + tl.arange(0, 8), values.permute(0, 1, 4, 2, 3).reshape(256, 8))

    tile = tile_constants(gpu.device, Launch(16, 64), WeightKind(FORMATS[name], "uint8", "plain"))
    y = torch.empty(len(word), 8, dtype=dtype)
    constants = decode, tile.FORMAT, small_scales, tile.DECODE
    run[(len(word) // 256,)](word, scale, zero, y, *constants, **link_options(tile))
    return y


@emulated(archs=ARCHS + RADEONS)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_int4_less_any_zero_point_times_any_scale_is_rounded_once(gpu, dtype):
    firsts, zero, index = torch.cartesian_prod(*map(torch.arange, (16, 16, 32))).T[..., None]
    word, scale = words(firsts), (torch.randn(32) * 2.0 ** torch.arange(-22, 10)).to(dtype)[index]
    y = decoded(gpu, "int4_g32_zero", word, scale, zero.int().contiguous(), dtype)
    assert torch.equal(y, int4_values(word, scale, zero).to(dtype))
    y = decoded(gpu, "int4_g32", word, scale, None, dtype)
    assert torch.equal(y, int4_values(word, scale, torch.full_like(zero, 8)).to(dtype))


@emulated(archs=ARCHS + RADEONS)
@pytest.mark.parametrize(
    ("name", "scales", "small"),
    [
        ("mxfp4", range(2, 253), False),
        ("mxfp4", range(127 - 64, 127 + 33), True),
        ("nvfp4", range(127), False),
    ],
    ids=["MXFP4", "small MXFP4", "NVFP4"],
)
def test_fp4_times_any_scale_is_exact(gpu, name, scales, small):
    firsts, index = torch.cartesian_prod(torch.arange(16), torch.arange(256)).T[..., None]
    word, scale = words(firsts), (scales.start + index % len(scales)).to(torch.uint8)
    group = word.repeat(1, FORMATS[name].group // 8).view(torch.uint8)
    y = decoded(gpu, name, word, scale, None, BF16, small)
    assert torch.equal(y.double(), fp4_values(group[None], scale[None], name)[0, :, :8])
