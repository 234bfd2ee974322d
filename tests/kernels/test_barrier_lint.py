"""The barrier lint, on assembly written by hand."""

import pytest

from rocm_moe_plugin.kernels.barrier_lint import add_missing_waits, unwaited_barriers

WRITE, WAIT = "ds_write_b32 v0, v1", "s_waitcnt lgkmcnt(0)"
CASES = {
    "straight": ([WRITE, "s_barrier"], [2]),
    "a read": (["ds_read_b32 v0, v1", "s_barrier ; comment"], [2]),
    "waited": ([WRITE, "s_waitcnt vmcnt(1) lgkmcnt(0)", "s_barrier"], []),
    "another counter": ([WRITE, "s_waitcnt vmcnt(0)", "s_barrier"], [3]),
    "a loose wait": ([WRITE, "s_waitcnt lgkmcnt(1)", "s_barrier"], [3]),
    "a wait in a comment": ([WRITE, f"; {WAIT}", "s_barrier"], [3]),
    "a back edge": ([WAIT, ".L1:", "s_barrier", WRITE, "s_cbranch_scc1 .L1", "s_endpgm"], [3]),
    "a branch past the wait": ([WRITE, "s_cbranch_execz .L1", WAIT, ".L1:", "s_barrier"], [5]),
    "unreachable": ([WRITE, "s_branch .L1", "s_barrier", ".L1:", "s_endpgm", "s_barrier"], []),
    "a shuffle uses no LDS": (["ds_bpermute_b32 v0, v1, v2", "s_barrier"], []),
    "two": ([WRITE, "s_barrier", WRITE, "s_barrier"], [2, 4]),
    "gfx12": (["ds_store_b32 v0, v1", "s_wait_dscnt 0x1", "s_barrier_signal -1"], [3]),
    "gfx12 waited": (["ds_load_b32 v0, v1", "s_wait_loadcnt_dscnt 0x200", "s_barrier_signal"], []),
}


@pytest.mark.parametrize(("lines", "barriers"), CASES.values(), ids=CASES)
def test_unwaited_barriers_are_found_and_mended(lines, barriers):
    assembly = "\n".join(lines)
    assert unwaited_barriers(assembly) == barriers
    mended = add_missing_waits(assembly)
    assert unwaited_barriers(mended) == []
    assert mended.count("\n") == assembly.count("\n") + len(barriers)
