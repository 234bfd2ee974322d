"""The vLLM plugin. vLLM calls `register` in each of its processes, wanted or not."""

import os
import sys

from ...settings import Settings, plugin_switch


def register() -> None:
    """The `vllm.general_plugins` entry point. Off, it imports and changes nothing."""
    switch = plugin_switch(os.environ)
    aiter = os.environ.get("VLLM_ROCM_USE_AITER", "").lower() in ("1", "true")  # as vLLM reads it
    if switch or (switch is None and aiter and _on_rocm()):
        settings = Settings.read(os.environ)
        from .install import install

        install(settings)


def _on_rocm() -> bool:
    """Return whether this is ROCm, without resolving vLLM's platform, which can start the GPU."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.version.hip is not None:
        return True
    platform = getattr(sys.modules.get("vllm.platforms"), "_current_platform", None)
    return platform is not None and platform.is_rocm()
