"""Asking a child process about this machine: starting a GPU, or importing aiter, may abort."""

from __future__ import annotations

import importlib.util
import sys
from typing import TYPE_CHECKING

from ..planning.selection import Host
from ..runtime import device
from ..runtime.device import Device
from ..runtime.files import InputError
from .child import announce
from .engines import ENGINES

if TYPE_CHECKING:
    import torch


# An engine that is imported only for its kernels has no reason to reach beyond this machine.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
GPU_DRIVERS = ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg")  # without any, torch need not be asked


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def require_torch(command: str) -> None:
    if not has_torch():
        raise InputError(f"{command} runs kernels, and needs torch; use it in the serving image")


def environment(aiter_off: str | None) -> dict[str, str]:
    """Return a child's environment: the engines' aiter flags as in serving, and the plugin off."""
    flags = {engine.aiter_flag: "0" if aiter_off else "1" for engine in ENGINES.values()}
    return OFFLINE | flags | {"ROCM_MOE_PLUGIN": "0"}


def local_device() -> torch.device:
    """Return the first visible GPU, or else the CPU. Call this in a child only."""
    import torch

    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def local_host(aiter_off: str | None = None) -> Host:
    return Host.local(device.describe(local_device()), aiter_off)


def find_device() -> Device:
    announce("looking for a GPU")
    return device.describe(local_device())


def raise_if_the_gpu_faulted() -> None:
    """Raise if the GPU is in an error state, from which only a new process can go on."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
