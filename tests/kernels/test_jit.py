"""A build that lacks a wait before a barrier is mended as it is loaded, if it is one of ours."""

import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import json, torch, triton, triton.language as tl
import emulator
from rocm_moe_plugin.cli.check.kernels import library_faults  # what `rocm-moe check` reports
from rocm_moe_plugin.kernels.jit import jit_kernel

def total(x_ptr):
    tl.store(x_ptr + 512, tl.sum(tl.load(x_ptr + tl.arange(0, 512))))

gpu, results = emulator.install("gfx942"), {}
for owner, kernel in ("ours", jit_kernel()(total)), ("another's", triton.jit(total)):
    x = torch.ones(513)
    try:
        kernel[(1,)](x)
        outcome = x[512].item()
    except emulator.LdsRace:
        outcome = "race"
    results[owner] = outcome, gpu.builds[-1].kernel.hex()
results["findings"] = library_faults()
ours = gpu.builds[0].asm
ours["amdgcn"] = gpu.builds[1].asm["amdgcn"]
results["findings if unmended"] = library_faults()
del ours["amdgcn"]
results["findings with no assembly"] = library_faults()
print(json.dumps(results))
"""


def test_only_our_builds_are_mended_and_the_disk_cache_is_left_alone(tmp_path):
    script, env = tmp_path / "script.py", os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    script.write_text(SCRIPT)
    env |= {"TRITON_INTERPRET": "0"}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), env.get("PYTHONPATH", "")])

    def run():
        return json.loads(subprocess.check_output([sys.executable, script], env=env))

    sound = run()
    assert sound["ours"] == sound["another's"] and sound["ours"][0] == 512

    # Drop the wait for the first LDS write from what the next process will load.
    [cached] = tmp_path.glob("*/*.amdgcn")
    start, write, rest = cached.read_text().partition("\tds_write")
    rest = rest.replace("s_waitcnt lgkmcnt(0)", "s_nop 0", 1)
    cached.write_text(start + write + rest)
    faulty = run()
    assert (faulty["ours"][0], faulty["another's"][0]) == (512, "race")
    assert faulty["ours"][1] != faulty["another's"][1] == sound["ours"][1]
    assert cached.read_text() == start + write + rest

    assert faulty["findings"] == []
    [finding] = faulty["findings if unmended"]
    assert "total (gfx942" in finding and "does not wait for LDS" in finding
    [finding] = faulty["findings with no assembly"]
    assert "TRITON_STORE_BINARY_ONLY" in finding


KEYS = """
import sys
from rocm_moe_plugin.experts.kernels.tiled import down_kernel
from rocm_moe_plugin.gemm.linear.kernels import blockscale_linear_kernel

for kernel in (down_kernel, blockscale_linear_kernel)[:: int(sys.argv[1])]:
    print(kernel.cache_key)
"""


def test_a_kernels_key_does_not_depend_on_which_was_compiled_first():
    def keys(order):
        env, root = os.environ | {"TRITON_INTERPRET": "0"}, Path(__file__).parents[2]
        return subprocess.check_output([sys.executable, "-c", KEYS, order], env=env, cwd=root)

    assert keys("1").split() == keys("-1").split()[::-1]
