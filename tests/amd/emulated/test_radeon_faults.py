"""Each detector fires on a fault that is planted in RDNA code which otherwise runs clean."""

import re

import pytest

from emulator import (
    Fault,
    LdsRace,
    MissingWait,
    OutOfBounds,
    UnequalHalves,
    UnfencedStore,
    UnknownInstruction,
)
from testing.emulated import emulated

from .test_blockscale_linear import assert_right

pytestmark = pytest.mark.slow
BOTH = {  # what is replaced in the assembly, by what, and the outcome
    "no barrier": (r"\ts_barrier.*", "", LdsRace, "another wave's"),
    "past the LDS": (r"(\tds_load_b\d+ \S+ v\d+).*", r"\1 offset:65520", OutOfBounds, "of LDS"),
    "past a tensor": (r"(\tbuffer_load_b128 .* offen).*", r"\1 offset:4080", OutOfBounds, "_ptr"),
    "an opcode in a pair": (r":: v_dual_\w+", ":: v_dual_new_f32", UnknownInstruction, "new_f32"),
}
GFX11 = BOTH | {
    "no vmcnt": (r"vmcnt\(\d+\)", "vmcnt(63)", MissingWait, r"v\d+ is used"),
    "no lgkmcnt": (r"lgkmcnt\([1-9]\d*\)", "lgkmcnt(63)", MissingWait, r"v\d+ is used"),
    "vmcnt for stores": (r"s_waitcnt_vscnt .*", "s_waitcnt vmcnt(0)", UnfencedStore, "stores"),
    "an operand's halves differ": (
        r"\tv_wmma\w+ \S+ v\[(\d+)",
        r"\tv_mbcnt_lo_u32_b32 v\1, -1, 0\n\g<0>",
        UnequalHalves,
        "lanes 16 to 31",
    ),
}
GFX12 = BOTH | {
    "no loadcnt": (r"s_wait_loadcnt .*", "s_nop 0", MissingWait, r"v\d+ is used"),
    "no dscnt": (r"s_wait_dscnt 0x[1-9].*", "s_nop 0", MissingWait, r"v\d+ is used"),
    "dscnt for arguments": ("s_wait_kmcnt", "s_wait_dscnt", MissingWait, r"s\d+ is used"),
    "loadcnt for stores": ("s_wait_storecnt", "s_wait_loadcnt", UnfencedStore, "stores"),
    "a signal before the wait for LDS": (
        r"(\ts_wait_dscnt 0x0\n)(\ts_barrier_signal -1\n)",
        r"\2\1",
        LdsRace,
        "another wave's",
    ),
    "no wait at a barrier": (r"s_barrier_wait -1", "", LdsRace, "between a barrier's signal"),
    "no signal at a barrier": (r"s_barrier_signal -1", "", Fault, "do not alternate"),
}


def assert_caught(gpu, pattern, replacement, fault, message):
    gpu.edit = lambda text: re.sub(pattern, replacement, text) if "v_wmma" in text else text
    with pytest.raises(fault, match=message):
        assert_right(8, 80, 13 * 128, "plain", has_bias=True)


@emulated("blockscale_linear", archs=["gfx1100"])
@pytest.mark.parametrize("name", GFX11)
def test_a_fault_planted_in_gfx11_code(gpu, name):
    assert_caught(gpu, *GFX11[name])


@emulated("blockscale_linear", archs=["gfx1201"])
@pytest.mark.parametrize("name", GFX12)
def test_a_fault_planted_in_gfx12_code(gpu, name):
    assert_caught(gpu, *GFX12[name])
