"""The SGLang plugin. SGLang calls `register` in each of its processes, wanted or not."""

import os
import sys
import traceback

from ...settings import Settings, is_on, plugin_switch


def register() -> None:
    """The `sglang.srt.plugins` entry point. Off, it imports and changes nothing."""
    switch = plugin_switch(os.environ)
    if switch or (switch is None and is_on(os.environ, "SGLANG_USE_AITER") and _on_rocm()):
        try:
            settings = Settings.read(os.environ)
            from .install import install

            install(settings)
        except Exception as error:  # SGLang would log it, and serve as if nothing were asked for
            if not isinstance(error, ValueError | RuntimeError):  # no bad switch, so a bug
                traceback.print_exc()
            raise SystemExit(f"rocm-moe-plugin: {error}") from error


def _on_rocm() -> bool:
    """Return whether the torch that SGLang has imported is a ROCm build."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.version.hip is not None
