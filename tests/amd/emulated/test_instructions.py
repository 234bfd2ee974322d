"""The emulator's number formats and scaled products, against torch, and RDNA's own forms."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from emulator import GPUS
from emulator.assembly import FIRST_VGPR, parse
from emulator.isa import decode, formats
from emulator.lds import Lds
from emulator.memory import GlobalMemory
from emulator.wave import Wave, Workgroup
from testing.emulated import ARCHS, emulated

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.mark.parametrize("arch", [*ARCHS, "gfx1201"])
def test_fp8_conversions(arch):
    fp8 = getattr(torch, GPUS[arch].fp8)
    codes = torch.arange(256, dtype=torch.uint8)
    np.testing.assert_array_equal(formats.FP8[arch], codes.view(fp8).float().numpy())

    every_half = torch.arange(1 << 16).short().view(torch.float16).float()
    values = every_half[every_half.isfinite()]
    right = values.clamp(torch.finfo(fp8).min, torch.finfo(fp8).max).to(fp8).view(torch.uint8)
    np.testing.assert_array_equal(formats.to_fp8(values.numpy(), arch, saturate=True), right)
    too_large = formats.to_fp8(np.float32([500, -500, np.inf, np.nan]), arch, saturate=False)
    assert np.isnan(formats.FP8[arch][too_large]).all()


def test_bf16_rounds_to_nearest_even():
    values = torch.randn(4096).half().float()  # an eighth of them are ties
    rounded = formats.from_bf16(formats.to_bf16(values.numpy()))
    np.testing.assert_array_equal(rounded, values.bfloat16().float())


A, B = 0x1111_2222, 0x3333_4444


@pytest.mark.parametrize(
    ("code", "v1", "v2"),
    [
        ("v_dual_mov_b32 v1, v2 :: v_dual_mov_b32 v2, v1", B, A),
        ("v_mov_b16_e32 v1.h, v2.l", 0x4444_2222, B),
        ("v_add_nc_u16 v1, v1, v2 op_sel:[1,0,0]", 0x1111_5555, B),
        ("v_cmpx_eq_u32_e32 v1, v2\nv_mov_b32_e32 v1, 0", A, B),
        ("s_mov_b32 s1, 7\nv_cmp_ne_u32_e64 s0, v1, v2\nv_add_nc_u32_e64 v1, s0, s1", 6, B),
        ("scratch_store_b32 off, v2, off offset:4\nscratch_load_b64 v[0:1], off, off", B, B),
    ],
    ids=["dual issue", "true16", "a kept half", "cmpx", "a mask of one register", "a spill"],
)
def test_an_rdna_instruction(code, v1, v2):
    wave = Wave(Workgroup(GlobalMemory(), Lds(0), lanes=32), 0)
    wave.vgprs[FIRST_VGPR + 1], wave.vgprs[FIRST_VGPR + 2] = A, B
    for instruction in parse(f"{code}\n.amdhsa_kernel k", "gfx1201").instructions:
        decode(instruction)(wave)
    assert ([v1, v2] == wave.vgprs[FIRST_VGPR + 1 : FIRST_VGPR + 3, :32].T).all()


@triton.jit
def scaled_product(x_ptr, x_scale_ptr, w_ptr, w_scale_ptr, y_ptr, X_FORMAT: tl.constexpr):
    row = tl.arange(0, 64)[:, None]
    x = tl.load(x_ptr + row * 256 + tl.arange(0, 256)[None, :])
    w = tl.load(w_ptr + row * 128 + tl.arange(0, 128)[None, :])
    groups = row * 8 + tl.arange(0, 8)[None, :]
    x_scale = None if x_scale_ptr is None else tl.load(x_scale_ptr + groups)
    y = tl.dot_scaled(x, x_scale, X_FORMAT, w.T, tl.load(w_scale_ptr + groups), "e2m1")
    tl.store(y_ptr + row * 64 + row.T, y)


@emulated(archs=["gfx950"])
@pytest.mark.parametrize("tile", [16, 32])
@pytest.mark.parametrize(
    ("x_format", "opcode"), [("bf16", "v_cvt_scalef32_pk_bf16_fp4"), ("e4m3", "v_mfma_scale")]
)
def test_dot_scaled(gpu, x_format, opcode, tile):
    w, y = torch.randint(256, (64, 128), dtype=torch.uint8), torch.empty(64, 64)
    x_scale, w_scale = torch.randint(124, 130, (2, 64, 8), dtype=torch.uint8)
    x = torch.randn(64, 256).to(torch.bfloat16 if x_format == "bf16" else torch.float8_e4m3fn)
    x_scale = None if x_format == "bf16" else x_scale
    scaled_product[(1,)](x, x_scale, w, w_scale, y, x_format, matrix_instr_nonkdim=tile)
    assert opcode in gpu.builds[0].asm["amdgcn"]

    def scaled(values, scale):
        return values if scale is None else values * 2 ** (scale - 127.0).repeat_interleave(32, 1)

    weights = E2M1[torch.stack([w & 15, w >> 4], -1).flatten(1).long()]
    right = scaled(x.double(), x_scale) @ scaled(weights.double(), w_scale).T
    torch.testing.assert_close(y, right.float())
