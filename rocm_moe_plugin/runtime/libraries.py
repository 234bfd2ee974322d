"""The optional libraries of a serving image: imported on first need, and allowed to fail."""

from __future__ import annotations

import ctypes
import functools
import logging
import os
import re
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType

from .. import __version__
from .device import Device
from .files import InputError

logger = logging.getLogger(__name__)

import_failures: dict[str, str] = {}  # libraries that are installed, but raised on import

_DISTRIBUTIONS = {  # each library, and the names that it is published under
    "torch": ("torch",),
    "triton": ("triton", "triton-rocm", "pytorch-triton-rocm"),
    "aiter": ("amd-aiter", "aiter"),
    "sgl_kernel": ("sglang-kernel", "sgl-kernel"),
    "vllm": ("vllm",),
    "sglang": ("sglang",),
}


@functools.cache
def missing(name: str) -> str | None:
    """Return why "library[.module][.function]" or "library>=1.2.3" cannot be used, or None."""
    if ">=" in name:
        return _too_old(*name.split(">="))
    library, *path = name.split(".")
    function, module = path.pop() if path else "", _load(library)
    if path and not isinstance(module, str):
        module = _load(".".join([library, *path]))
    if isinstance(module, str):
        return module
    if library == "sgl_kernel":  # its Python wrappers exist even where the op was not built
        module = import_module("torch").ops.sgl_kernel
    if function and not hasattr(module, function):
        return f"this build of {library} has no {function}"
    return None


def _too_old(library: str, least: str) -> str | None:
    """Return why the installed release is too old, or None.

    An untagged build, such as 0.0.0 or 0.1.dev1, states no release and passes.
    """
    from packaging.version import InvalidVersion, Version

    stated = installed_versions().get(library, "")
    try:
        version = Version(stated)
    except InvalidVersion:
        return None
    is_tagged = len(version.release) >= 3 and any(version.release)
    if is_tagged and version < Version(least):
        return f"{library} {stated} is older than {least}"
    return None


def _share_hip_runtime() -> None:
    """Make the symbols of torch's HIP runtime global, as some of aiter's extensions need."""
    with suppress(OSError):
        mapped = Path("/proc/self/maps").read_bytes()
        for path in set(re.findall(rb" (/.*/libamdhip64\.so[.\d]*)$", mapped, re.MULTILINE)):
            ctypes.CDLL(os.fsdecode(path), mode=os.RTLD_GLOBAL | os.RTLD_NOLOAD)


@functools.cache
def _load(library: str) -> ModuleType | str:
    """Return the imported module, or the reason that it cannot be used."""
    if library == "aiter":
        _share_hip_runtime()
    try:
        module = import_module(library)
    except Exception as error:  # aiter raises RuntimeError when it cannot find ROCm
        if isinstance(error, ModuleNotFoundError) and error.name == library:
            reason = f"{library} is not installed"
        else:
            reason = import_failures[library] = f"importing {library} raised {error!r}"
    else:
        if library != "aiter" or hasattr(module, "dtypes"):
            return module
        reason = "the installed aiter has no HIP kernels (PyPI's aiter is an unrelated package)"
    logger.warning("%s; the next backend takes its place", reason)
    return reason


def triton_interprets() -> bool:
    """Return whether Triton runs kernels in its interpreter, which takes CPU tensors."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def aiter_compute_units(device: Device) -> int:
    """Return the CU count by which aiter picks kernels: `CU_NUM` if set, or else the GPU's."""
    return cu_num() or device.compute_units


def cu_num() -> int:
    """Return aiter's `CU_NUM` variable, or 0 if it is unset."""
    text = os.environ.get("CU_NUM", "").strip() or "0"
    if not re.fullmatch(r"\+?[0-9]{1,6}", text):
        raise InputError(f"CU_NUM must be a number of compute units, or unset; got {text!r:.40}")
    return int(text)


def installed_versions() -> dict[str, str]:
    """Return the version of this package, and of each library that is installed."""
    versions = {"rocm-moe-plugin": __version__}
    for library, names in _DISTRIBUTIONS.items():
        for name in names:
            with suppress(metadata.PackageNotFoundError):
                versions.setdefault(library, metadata.version(name))
    return versions
