"""Make Triton compile for an AMD GPU that is not there, and send its launches to the emulator."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from rocm_moe_plugin.runtime import device
from rocm_moe_plugin.runtime.device import KNOWN_DEVICES, Device
from rocm_moe_plugin.runtime.libraries import triton_interprets

from .kernel import Buffer, Kernel

if TYPE_CHECKING:  # JAX's tests use the emulator with no torch installed
    import torch

_MODELS = "mi300x", "mi355x", "rx7900xtx", "8060s", "r9700"
GPUS = {KNOWN_DEVICES[name].arch: KNOWN_DEVICES[name] for name in _MODELS}
_decode = functools.lru_cache(maxsize=64)(Kernel)
ORDINARY_RUN = triton.JITFunction.run


class AbsentDriver:
    """As much of a Triton driver as compiling takes."""

    def __init__(self, gpu: Device) -> None:
        self._gpu = gpu

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("hip", self._gpu.arch, self._gpu.wave_size)

    def get_current_device(self) -> str:
        return self._gpu.arch

    def get_current_stream(self, device: object = None) -> int:
        return 0


@dataclass
class EmulatedGpu:
    device: Device
    builds: list[Any] = field(default_factory=list)  # Triton's, one for each launch so far
    edit: Callable[[str], str] = str  # applied to the assembly first, to plant a fault
    seed: int = 0  # of the order in which workgroups run

    def launch(self, function: Any, *args: Any, grid: Any, warmup: bool, **named: Any) -> Any:
        """Stands in for `JITFunction.run`."""
        build = ORDINARY_RUN(function, *args, grid=grid, warmup=True, **named)
        if not warmup:
            bound = {name: p.default for name, p in function.signature.parameters.items()}
            bound |= dict(zip(function.arg_names, args, strict=False)) | named
            kinds = build.src.signature
            self.run(
                build,
                grid(bound) if callable(grid) else grid,
                [value for name in kinds for value in _arguments(name, kinds[name], bound[name])],
            )
        return build

    def run(self, build: Any, grid: Sequence[int], arguments: Sequence[Buffer | float]) -> None:
        self.builds.append(build)
        kernel, facts = _decode(self.edit(build.asm["amdgcn"]), self.device.arch), build.metadata
        kernel.launch(grid, arguments, waves=facts.num_warps, lds=facts.shared, seed=self.seed)


def _arguments(name: str, kind: str | tuple[Any, ...], value: Any) -> Iterator[Buffer | float]:
    """What one of a kernel's parameters passes at run time."""
    if isinstance(kind, tuple):
        for item_kind, item in zip(kind, value, strict=True):
            yield from _arguments(name, item_kind, item)
    elif hasattr(value, "data_ptr"):
        yield Buffer(name, _span(value))
    elif kind != "constexpr":
        yield value


def _span(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's own memory, from its first element to its last."""
    if not tensor.numel():
        return np.empty(0, np.uint8)
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = (ctypes.c_uint8 * ((last + 1) * tensor.itemsize)).from_address(tensor.data_ptr())
    return np.ctypeslib.as_array(memory)


def install(arch: str) -> EmulatedGpu:
    """Treat CPU tensors as this GPU's from now on. Use one process for each target."""
    if arch not in GPUS:
        raise ValueError(f"the emulator has {', '.join(GPUS)}, not {arch!r}")
    if triton_interprets():
        raise RuntimeError("unset TRITON_INTERPRET: the emulator runs compiled kernels")
    gpu = EmulatedGpu(GPUS[arch])
    triton.runtime.driver.set_active(AbsentDriver(gpu.device))
    patch.object(triton.JITFunction, "run", lambda *args, **kw: gpu.launch(*args, **kw)).start()
    patch.object(device, "describe", lambda _: gpu.device).start()
    return gpu
