"""Giving our kernels the same keys in Triton's disk cache in every process."""

from __future__ import annotations

import functools
from importlib import import_module
from pathlib import Path

from . import libraries


@functools.cache
def prime_triton_hashes() -> None:
    """Hash all our kernels in one fixed order, so that a server finds what `rocm-moe` compiled.

    In Triton 3.6, a kernel's key depends on which of its helpers were hashed before it.
    """
    if libraries.triton_interprets() or libraries.missing("triton"):
        return
    package = Path(__file__).parent
    for path in sorted(package.rglob("triton_*kernel.py")):
        name = ".".join(path.relative_to(package).with_suffix("").parts)
        for value in vars(import_module(f".{name}", __package__)).values():
            if isinstance(getattr(type(value), "cache_key", None), property):
                _ = value.cache_key
