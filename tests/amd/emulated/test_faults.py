"""Each detector fires on a fault that is planted in a kernel which otherwise runs clean."""

import re

import pytest
import torch
import triton
import triton.language as tl

from emulator import LdsRace, MissingWait, OutOfBounds, UnfencedStore, UnknownInstruction
from emulator.kernel import Buffer, Kernel
from rocm_moe_plugin import blockscale_linear, prepare_weight
from testing import oracles
from testing.emulated import emulated

FAULTS = {  # what is replaced in the assembly, by what, and the outcome
    "no vmcnt": (r"vmcnt\(\d+\)", "vmcnt(63)", MissingWait, r"v\d+ is used"),
    "no wait for arguments": (
        r"(s_load.*\n\ts_waitcnt) .*",
        r"\1 lgkmcnt(1)",
        MissingWait,
        r"s\d+ ",
    ),
    "no barrier": (r"\ts_barrier", "", LdsRace, "another wave's"),
    "a write after the wait": (
        r"(\tds_write.*\n)((?:(?!\tds_|\ts_c?branch).*\n)*?)(\ts_barrier)",
        r"\2\1\3",
        LdsRace,
        "another wave's write",
    ),
    "no wait for stores": (r"(ASMSTART\s+)s_waitcnt vmcnt\(0\)", r"\1", UnfencedStore, "stores"),
    "past the LDS": (r"(\tds_read_b\d+ \S+ v\d+).*", r"\1 offset:65520", OutOfBounds, "of LDS"),
    "an opcode": (r"\ts_endpgm", "\ts_endpgm\n\tv_new_f32 v0, v1", UnknownInstruction, "v_new_f32"),
    "a modifier": (r"(\tv_mul_f32.*)", r"\1 mul:2", UnknownInstruction, "modifier mul"),
}


def split_k_linear():
    weight = prepare_weight(
        *oracles.random_weight(80, 13 * 128, device="cpu"), layout="bpreshuffle"
    )
    x, bias = torch.randn(8, 13 * 128).bfloat16(), torch.randn(80).bfloat16()
    blockscale_linear(x, weight, bias, backend="triton")


@emulated("blockscale_linear")
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_planted_in_the_linear(gpu, name):
    pattern, replacement, fault, message = FAULTS[name]
    gpu.edit = lambda assembly: re.sub(pattern, replacement, assembly)
    with pytest.raises(fault, match=message):
        split_k_linear()


@triton.jit
def copy(source_ptr, target_ptr, shift):
    tl.store(target_ptr + tl.arange(0, 256), tl.load(source_ptr + shift + tl.arange(0, 256)))


@emulated()
def test_an_access_one_element_outside_a_tensor(gpu):
    """The tensors are views, so the memory beside them is there to be read."""
    memory = torch.arange(1024.0)
    copy[(1,)](memory[256:515], memory[:256], 3)
    assert torch.equal(memory[:256], memory[259:515])
    with pytest.raises(OutOfBounds, match="source_ptr"):
        copy[(1,)](memory[256:514], memory[:256], 3)
    with pytest.raises(OutOfBounds, match=r"source_ptr|negative buffer offset"):
        copy[(1,)](memory[256:515], memory[:256], -1)
    with pytest.raises(OutOfBounds, match="target_ptr"):
        copy[(1,)](memory[256:515], memory[:255], 3)


# Two waves each load a row straight into LDS, read both rows, and load theirs again.
EXCHANGE = """
    s_load_dwordx2 s[4:5], s[0:1], 0x0
    v_readfirstlane_b32 s8, v0
    s_lshl_b32 m0, s8, 2
    v_lshlrev_b32_e32 v1, 2, v0
    v_xor_b32_e32 v2, 0x100, v1
    s_waitcnt lgkmcnt(0)
    global_load_lds_dword v1, s[4:5]
    s_waitcnt vmcnt(0) ; loaded
    ds_read_b32 v3, v1
    ds_read_b32 v4, v1
    s_waitcnt lgkmcnt(1)
    v_mov_b32_e32 v5, v3
    s_waitcnt lgkmcnt(0)
    s_barrier ; published
    ds_read_b32 v3, v2
    s_waitcnt lgkmcnt(0) ; read
    s_barrier ; released
    global_load_lds_dword v1, s[4:5]
    s_endpgm
    .amdhsa_kernel exchange
    .amdhsa_kernarg_size 8
    .amdhsa_user_sgpr_count 2
    .amdhsa_user_sgpr_dispatch_ptr 0
    .amdhsa_user_sgpr_queue_ptr 0
    .amdhsa_system_sgpr_workgroup_id_x 1
    .amdhsa_system_sgpr_workgroup_id_y 0
    .amdhsa_system_sgpr_workgroup_id_z 0
    .amdgpu_metadata
    .offset: 0 .size: 8 .value_kind: global_buffer
"""


def exchange(assembly):
    rows = Buffer("rows", torch.arange(128).int().view(torch.uint8).numpy())
    Kernel(assembly, "gfx950").launch([1], [rows], waves=2, lds=512)


def test_a_wait_that_is_one_too_loose():
    exchange(EXCHANGE)
    with pytest.raises(MissingWait, match="v3 is used"):
        exchange(EXCHANGE.replace("lgkmcnt(1)", "lgkmcnt(2)"))


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        ("loaded", "a read .* races with a direct load"),
        ("published", "a direct load .* races with another wave's read"),
        ("read", "a direct load .* races with another wave's read"),
        ("released", "a read .* races with another wave's write"),
    ],
)
def test_each_wait_and_barrier_around_a_direct_load_is_needed(dropped, message):
    with pytest.raises(LdsRace, match=message):
        exchange(re.sub(f".*; {dropped}\n", "", EXCHANGE))
