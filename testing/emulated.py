"""Running a test's body in a process whose Triton launches go to the emulator.

It takes another process, since this one's kernels are bound to the interpreter or to a real GPU.
"""

import functools
import multiprocessing
import os
import pkgutil
import re
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import rocm_moe_plugin

ARCHS = ("gfx942", "gfx950")
RADEONS = ("gfx1100", "gfx1151", "gfx1201")


def package_kernels():
    """The name of every kernel that the package launches, without its `_kernel`."""
    sources = Path(rocm_moe_plugin.__file__).parent.rglob("*.py")
    return {
        name for path in sources for name in re.findall(r"\)\ndef (\w+)_kernel\(", path.read_text())
    }


def emulated(*kernels, archs=ARCHS):
    """Run the test on each target. It takes `gpu`, an `EmulatedGpu`, and must launch `kernels`.

    On a Radeon, whose registers are few, no build may spill.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(gpu, **parameters):
            name = f"{body.__module__}:{body.__name__}"
            if failure := _process(gpu).submit(_run, name, gpu, parameters).result():
                pytest.fail(failure, pytrace=False)

        test.kernels, test.archs = set(kernels), archs
        targets = [pytest.param(arch, marks=pytest.mark.xdist_group(arch)) for arch in archs]
        return pytest.mark.parametrize("gpu", targets)(test)

    return decorate


@functools.cache
def _process(arch):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@functools.cache
def _install(arch):
    os.environ.pop("TRITON_INTERPRET", None)
    import emulator

    return emulator.install(arch)


def _run(name, arch, parameters):
    """The test's traceback, or None if it passes."""
    gpu = _install(arch)
    import torch

    gpu.builds, gpu.edit, gpu.seed = [], str, 0
    torch.manual_seed(0)
    test = pkgutil.resolve_name(name)
    try:
        test.__wrapped__(gpu=gpu, **parameters)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    spilled = {build.name for build in gpu.builds if "\tscratch_" in build.asm["amdgcn"]}
    if spilled and arch in RADEONS:
        return f"{sorted(spilled)} spilled"
    missing = test.kernels - {build.name.removesuffix("_kernel") for build in gpu.builds}
    return f"{sorted(missing)} did not run" if missing else None
