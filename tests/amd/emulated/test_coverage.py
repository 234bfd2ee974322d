"""No kernel goes without a run in the emulator."""

import pkgutil
from importlib import import_module
from pathlib import Path

import pytest

from testing.emulated import ARCHS, RADEONS, package_kernels


@pytest.mark.parametrize("arch", ARCHS + RADEONS)
def test_every_kernel_is_named_by_an_emulated_test(arch):
    """Each of those fails unless the kernels that it names ran."""
    named = set()
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        for test in vars(import_module(f".{module.name}", __package__)).values():
            if arch in getattr(test, "archs", ()):
                named |= test.kernels
    assert named == package_kernels()
