"""Making jax-triton build our kernels for AMD GPUs as Triton builds them for torch.

It runs the compiler's stages itself, so it skips the barrier repair of `kernels/jit.py`. It also
never says that an array is small enough for buffer loads, and before 0.4 drops AMD's options. So
its AMD compiler is wrapped. The wrapper knows our kernels by name, and passes any other through.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any

import triton
from jax_triton import triton_lib

from ..kernels.barrier_lint import add_missing_waits

Options = tuple[tuple[str, int], ...]
_builds: dict[str, tuple[Options, tuple[bool, ...]]] = {}


@functools.cache
def amd_kernel(function: Callable[..., None], options: Options, small: tuple[bool, ...]) -> Any:
    """Return a Triton kernel to be built with these options. `small` arrays are under 2 GiB."""
    _wrap_compiler()
    name = f"rocm_moe_{function.__name__}_{zlib.crc32(repr((options, small)).encode()):08x}"
    _builds[name] = options, small
    return triton.jit(function, repr=lambda _: name)


@functools.cache
def _wrap_compiler() -> None:
    compile_ttir = triton_lib.compile_ttir_to_hsaco_inplace

    @functools.wraps(compile_ttir)
    def wrapper(ttir: Any, backend: Any, options: Any, *rest: Any) -> Any:
        if (name := ttir.get_entry_func_name()) in _builds:
            ours, small = _builds[name]
            for index in (index for index, is_small in enumerate(small) if is_small):
                ttir.get_function(name).set_arg_attr(index, "tt.pointer_range", 32)
            backend, options = _mending(backend), dataclasses.replace(options, **dict(ours))
        return compile_ttir(ttir, backend, options, *rest)

    triton_lib.compile_ttir_to_hsaco_inplace = wrapper


def _mending(backend: Any) -> Any:
    """Return a copy of a Triton backend whose assembly waits for LDS before every barrier."""

    def make_llir(source: Any, metadata: dict[str, Any], options: Any) -> Any:
        metadata["num_ctas"] = options.num_ctas  # Triton 3.8 reads it, and jax-triton omits it
        return backend.make_llir(source, metadata, options)

    mending = copy.copy(backend)
    mending.make_llir = make_llir
    mending.make_amdgcn = lambda *stage: add_missing_waits(backend.make_amdgcn(*stage))
    return mending
