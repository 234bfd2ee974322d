"""GPUs as plain data: one record for each architecture, and one for each AMD model."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

E4M3FN = "float8_e4m3fn"
E4M3FNUZ = "float8_e4m3fnuz"
ROCM = (7, 2)  # assumed for a GPU that is not present


@dataclass(frozen=True, kw_only=True)
class Arch:
    wave_size: int = 32
    fp8: str = E4M3FN  # the type that weights are held in
    has_fp8_matmul: bool = True  # if not, our kernels widen FP8 to fp16
    has_aiter: bool = False  # on any other, aiter's compiled kernels crash the process
    has_large_shared_memory: bool = False  # the 227 KiB that deep pipelines take
    xcd_sizes: tuple[int, ...] = ()  # CUs in an XCD (chiplet), in the models that exist
    kpack: int = 2  # Triton's option that feeds each MFMA lane 16 bytes


# The longest prefix of a GPU's architecture name decides.
ARCHS = {
    "": Arch(),
    "gfx": Arch(has_fp8_matmul=False),
    "gfx9": Arch(wave_size=64, has_fp8_matmul=False),
    "gfx94": Arch(wave_size=64, fp8=E4M3FNUZ),
    "gfx942": Arch(wave_size=64, fp8=E4M3FNUZ, has_aiter=True, xcd_sizes=(38, 20)),
    "gfx950": Arch(wave_size=64, has_aiter=True, xcd_sizes=(32,), kpack=1),
    "gfx12": Arch(),
    "sm_7": Arch(has_fp8_matmul=False),
    "sm_8": Arch(has_fp8_matmul=False),
    "sm_89": Arch(),
    "sm_90": Arch(has_large_shared_memory=True),
    "sm_10": Arch(has_large_shared_memory=True),
}
AITER_ARCHS = tuple(name for name, arch in ARCHS.items() if arch.has_aiter)


@dataclass(frozen=True)
class Device:
    """A GPU, present or not. `arch` is "gfx942", "sm_90" or the like, or "cpu"."""

    name: str
    arch: str
    compute_units: int
    rocm: tuple[int, int] | None = None

    @property
    def facts(self) -> Arch:
        return ARCHS[max(filter(self.arch.startswith, ARCHS), key=len)]

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def is_cdna(self) -> bool:
        return self.wave_size == 64

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def is_gpu(self) -> bool:
        return self.is_amd or self.is_nvidia

    @property
    def wave_size(self) -> int:
        return self.facts.wave_size

    @property
    def fp8(self) -> str:
        return self.facts.fp8

    @property
    def num_xcds(self) -> int:
        """The number of XCDs (chiplets). Each has its own L2, so tiles are grouped by XCD."""
        sizes = (size for size in self.facts.xcd_sizes if self.compute_units % size == 0)
        return self.compute_units // next(sizes, self.compute_units)

    def has_fp8_matmul(self, fp8: str) -> bool:
        """Whether the matrix unit multiplies this FP8 type."""
        return self.facts.has_fp8_matmul and fp8 == self.fp8

    def runs_like(self, other: Device) -> bool:
        """Whether both run the same kernels with the same launches, if not as fast."""
        return (self.arch, self.compute_units) == (other.arch, other.compute_units)

    def __str__(self) -> str:
        if not self.is_gpu:
            return self.name
        rocm = ", ROCm {}.{}".format(*self.rocm) if self.rocm else ""
        return f"{self.name} ({self.arch}, {self.compute_units} CUs{rocm})"


# Compute units are as torch counts them: those of one die on an MI250, and pairs on a Radeon.
KNOWN_DEVICES = {
    "mi210": Device("AMD Instinct MI210", "gfx90a", 104, ROCM),
    "mi250": Device("AMD Instinct MI250", "gfx90a", 104, ROCM),
    "mi250x": Device("AMD Instinct MI250X", "gfx90a", 110, ROCM),
    "mi300a": Device("AMD Instinct MI300A", "gfx942", 228, ROCM),
    "mi300x": Device("AMD Instinct MI300X", "gfx942", 304, ROCM),
    "mi308x": Device("AMD Instinct MI308X", "gfx942", 80, ROCM),
    "mi325x": Device("AMD Instinct MI325X", "gfx942", 304, ROCM),
    "mi350x": Device("AMD Instinct MI350X", "gfx950", 256, ROCM),
    "mi355x": Device("AMD Instinct MI355X", "gfx950", 256, ROCM),
    "rx7900xtx": Device("AMD Radeon RX 7900 XTX", "gfx1100", 48, ROCM),
    "r9700": Device("AMD Radeon R9700", "gfx1201", 32, ROCM),
}


@functools.cache
def describe(device: torch.device) -> Device:
    """Return the record of the device that a tensor lives on."""
    import torch

    if device.type != "cuda":
        return Device(device.type.upper(), device.type, 1)
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip is None:
        return Device(card.name, f"sm_{card.major}{card.minor}", card.multi_processor_count)
    major, minor = (getattr(torch.version, "rocm", None) or torch.version.hip).split(".")[:2]
    arch = card.gcnArchName.partition(":")[0]  # "gfx942:sramecc+:xnack-"
    return Device(card.name, arch, card.multi_processor_count, (int(major), int(minor)))
