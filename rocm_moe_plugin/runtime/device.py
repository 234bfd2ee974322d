"""GPUs as plain data: one record for each architecture, and one for each AMD model."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

E4M3FN = "float8_e4m3fn"
E4M3FNUZ = "float8_e4m3fnuz"
ROCM = (7, 2)  # assumed for a GPU that is not present


@dataclass(frozen=True, kw_only=True)
class Arch:
    wave_size: int = 32
    has_mfma: bool = False  # CDNA's matrix instructions; RDNA 3 and later have WMMA
    fp8: str = E4M3FN  # the type that weights are held in
    has_fp8_matmul: bool = True  # if not, our kernels widen FP8 to fp16
    has_aiter: bool = False  # on any other, aiter's compiled kernels crash the process
    shared_memory_kib: int = 64  # the LDS that a program can count on
    cache_mib: int = 256  # at least any model's last-level cache, which torch omits on AMD
    xcd_sizes: tuple[int, ...] = ()  # CUs in an XCD (chiplet), in the models that exist
    kpack: int = 2  # Triton's option that feeds each MFMA lane 16 bytes

    @property
    def has_large_shared_memory(self) -> bool:
        """Whether deep pipelines fit."""
        return self.shared_memory_kib >= 227


_CDNA = Arch(wave_size=64, has_mfma=True)
# The longest prefix of a GPU's architecture name decides.
ARCHS = {
    "": Arch(),
    "gfx": Arch(has_fp8_matmul=False),
    "gfx9": Arch(wave_size=64, has_fp8_matmul=False),
    "gfx908": replace(_CDNA, has_fp8_matmul=False),
    "gfx90a": replace(_CDNA, has_fp8_matmul=False),
    "gfx94": replace(_CDNA, fp8=E4M3FNUZ),
    "gfx942": replace(_CDNA, fp8=E4M3FNUZ, has_aiter=True, xcd_sizes=(38, 20)),
    "gfx950": replace(_CDNA, has_aiter=True, shared_memory_kib=160, xcd_sizes=(32,), kpack=1),
    "gfx10": Arch(has_fp8_matmul=False, cache_mib=128),
    "gfx11": Arch(has_fp8_matmul=False, cache_mib=96),
    "gfx115": Arch(has_fp8_matmul=False, cache_mib=32),
    "gfx117": Arch(cache_mib=128),
    "gfx12": Arch(),
    "gfx120": Arch(cache_mib=64),
    "gfx125": Arch(shared_memory_kib=320),
    "gfx1250-strict": Arch(shared_memory_kib=320, has_fp8_matmul=False),
    "sm_7": Arch(has_fp8_matmul=False),
    "sm_8": Arch(has_fp8_matmul=False),
    "sm_89": Arch(),
    "sm_90": Arch(shared_memory_kib=227),
    "sm_10": Arch(shared_memory_kib=227),
}
AITER_ARCHS = tuple(name for name, arch in ARCHS.items() if arch.has_aiter)


@dataclass(frozen=True)
class Device:
    """A GPU, present or not. `arch` is "gfx942", "sm_90" or the like, or "cpu"."""

    name: str
    arch: str
    compute_units: int  # 0 for an architecture of which no model is known
    rocm: tuple[int, int] | None = None

    @property
    def facts(self) -> Arch:
        return ARCHS[max(filter(self.arch.startswith, ARCHS), key=len)]

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def is_cdna(self) -> bool:
        return self.facts.has_mfma

    @property
    def is_rdna(self) -> bool:
        """Whether it is a Radeon's architecture. gfx125 has waves of 32 too, but is not one."""
        return self.arch.startswith(("gfx10", "gfx11", "gfx120"))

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
        return next((self.compute_units // size for size in sizes), 1)

    def has_fp8_matmul(self, fp8: str) -> bool:
        """Return whether the matrix unit multiplies this FP8 type."""
        return self.facts.has_fp8_matmul and fp8 == self.fp8

    def runs_like(self, other: Device) -> bool:
        """Return whether both run the same kernels with the same launches, if not as fast."""
        return (self.arch, self.compute_units) == (other.arch, other.compute_units)

    def __str__(self) -> str:
        if not self.is_gpu:
            return self.name
        units = f", {self.compute_units} CUs" if self.compute_units else ""
        rocm = ", ROCm {}.{}".format(*self.rocm) if self.rocm else ""
        return f"{self.name} ({self.arch}{units}{rocm})"


# Every AMD architecture that Triton 3.6 to 3.9 targets, with its models and their compute units.
# Those are as torch counts them: the CUs of one die on an MI250, and pairs of CUs on RDNA.
# An architecture's name stands for its first model.
MODELS: dict[str, dict[str, int]] = {
    "gfx906": {"MI50": 60, "MI60": 64, "VII": 60},
    "gfx908": {"MI100": 120},
    "gfx90a": {"MI250X": 110, "MI250": 104, "MI210": 104},
    "gfx942": {"MI300X": 304, "MI300A": 228, "MI308X": 80, "MI325X": 304},
    "gfx950": {"MI355X": 256, "MI350X": 256, "MI350P": 128},
    "gfx1010": {"RX 5700 XT": 20, "RX 5700": 18, "RX 5600 XT": 18, "W5700": 18},
    "gfx1011": {"V520": 18},
    "gfx1012": {"RX 5500 XT": 11, "W5500": 11},
    "gfx1013": {},
    "gfx1030": {
        "RX 6900 XT": 40, "RX 6950 XT": 40, "RX 6800 XT": 36, "RX 6800": 30, "W6800": 30,
        "V620": 36,
    },
    "gfx1031": {"RX 6700 XT": 20, "RX 6750 XT": 20, "RX 6700": 18, "RX 6800M": 20, "RX 6700M": 18},
    "gfx1032": {"RX 6600 XT": 16, "RX 6650 XT": 16, "RX 6600": 14, "RX 6600M": 14, "W6600": 14},
    "gfx1033": {},
    "gfx1034": {"RX 6500 XT": 8, "RX 6400": 6, "W6400": 6},
    "gfx1035": {"680M": 6, "660M": 3},
    "gfx1036": {"610M": 1},
    "gfx1100": {
        "RX 7900 XTX": 48, "RX 7900 XT": 42, "RX 7900 GRE": 40, "RX 7900M": 36, "W7900": 48,
        "W7800": 35,
    },
    "gfx1101": {"RX 7800 XT": 30, "RX 7700 XT": 27, "RX 7700": 20, "W7700": 24, "V710": 27},
    "gfx1102": {
        "RX 7600": 16, "RX 7600 XT": 16, "RX 7700S": 16, "RX 7600M XT": 16, "RX 7600M": 14,
        "RX 7600S": 14, "W7600": 16, "W7500": 14,
    },
    "gfx1103": {"780M": 6, "760M": 4, "740M": 2},
    "gfx1150": {"890M": 8, "880M": 6},
    "gfx1151": {"8060S": 20, "8050S": 16, "8040S": 8},
    "gfx1152": {"860M": 4, "840M": 2},
    "gfx1153": {"820M": 1},
    "gfx1154": {},
    "gfx1170": {},
    "gfx1171": {},
    "gfx1172": {},
    "gfx1200": {"RX 9060 XT": 16, "RX 9060": 14},
    "gfx1201": {"R9700": 32, "RX 9070 XT": 32, "RX 9070": 28, "RX 9070 GRE": 24, "R9600D": 24},
    "gfx1250": {"MI455X": 256},
    "gfx1250-strict": {},
    "gfx1251": {},
}  # fmt: skip
KNOWN_DEVICES = {
    model.lower().replace(" ", ""): Device(
        f"AMD {'Instinct' if model.startswith('MI') else 'Radeon'} {model}", arch, units, ROCM
    )
    for arch, models in MODELS.items()
    for model, units in models.items()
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
