"""Triton's real AMD driver and launchers, on a HIP runtime that has no GPU behind it.

`install` takes launches at `JITFunction.run`, and so never sees a bound call. This takes them
where they leave the process: as a function, a grid and the bytes of each argument.
"""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.amd.driver import HIPDriver

from rocm_moe_plugin.kernels.jit import amd_builds
from rocm_moe_plugin.runtime.device import Device

from .driver import ORDINARY_RUN, AbsentDriver, EmulatedGpu
from .kernel import Buffer

_SCALARS = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}
_OnLaunch = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, *[ctypes.c_uint] * 3, ctypes.POINTER(ctypes.c_void_p)
)


class Launched(NamedTuple):
    build: str  # its hash
    grid: tuple[int, int, int]
    scalars: list[float]


@functools.cache
def _runtime() -> tuple[ctypes.CDLL, Any]:
    """Return the library, and the folder that holds it for as long as the process lives."""
    folder = tempfile.TemporaryDirectory()
    path = os.environ["TRITON_LIBHIP_PATH"] = f"{folder.name}/libamdhip64.so"
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", source, "-o", path], check=True)
    return ctypes.CDLL(path), folder


@functools.cache
def _driver(gpu: Device) -> HIPDriver:
    _runtime()
    driver = HIPDriver()
    driver.get_current_target = AbsentDriver(gpu).get_current_target
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
    driver.utils.get_device_properties = lambda device: {"max_shared_mem": 160 << 10}
    return driver


@contextmanager
def stubbed_launches(gpu: Device) -> Iterator[None]:
    """Send launches through Triton's AMD back end, and then nowhere."""
    before = triton.runtime.driver.active
    triton.runtime.driver.set_active(_driver(gpu))
    try:
        with patch.object(triton.JITFunction, "run", ORDINARY_RUN):
            yield
    finally:
        triton.runtime.driver.set_active(before)


@contextmanager
def through_hip(gpu: EmulatedGpu) -> Iterator[list[Launched]]:
    """Send launches through Triton's AMD back end to the emulator, and list them."""
    launched: list[Launched] = []
    faults: list[Exception] = []  # none can pass through the launcher's C
    storages: list[range] = []  # the addresses of each that has been looked at, oldest first

    def data_ptr(tensor: torch.Tensor) -> int:
        start = (storage := tensor.untyped_storage()).data_ptr()
        storages.append(range(start, start + storage.nbytes()))
        return torch._C.TensorBase.data_ptr(tensor)

    def read(kind: str, slot: int) -> Buffer | float:
        if kind in _SCALARS:
            return _SCALARS[kind].from_address(slot).value
        address = ctypes.c_uint64.from_address(slot).value
        end = next(storage.stop for storage in reversed(storages) if address in storage)
        memory = (ctypes.c_uint8 * (end - address)).from_address(address)
        return Buffer(kind, np.ctypeslib.as_array(memory))

    def on_launch(function: int, x: int, y: int, z: int, slots: Any) -> None:
        try:
            build = next(each for each in amd_builds() if each.function == function)
            kinds = _passed(tuple(build.src.signature.values()))
            arguments = [read(kind, slots[at]) for at, kind in enumerate(kinds)]
            scalars = [each for each in arguments if not isinstance(each, Buffer)]
            launched.append(Launched(build.hash, (x, y, z), scalars))
            gpu.run(build, (x, y, z), arguments)
        except Exception as fault:
            faults.append(fault)

    hook, callback = ctypes.c_void_p.in_dll(_runtime()[0], "on_launch"), _OnLaunch(on_launch)
    with ExitStack() as stack:
        stack.enter_context(stubbed_launches(gpu.device))
        stack.enter_context(patch.object(torch.Tensor, "data_ptr", data_ptr))
        stack.callback(setattr, hook, "value", None)
        hook.value = ctypes.cast(callback, ctypes.c_void_p).value
        yield launched
    if faults:
        raise faults[0]


def _passed(kind: str | tuple[Any, ...]) -> list[str]:
    """Return the types of what a parameter passes at run time."""
    if isinstance(kind, tuple):
        return [each for item in kind for each in _passed(item)]
    return [] if kind == "constexpr" else [kind]
