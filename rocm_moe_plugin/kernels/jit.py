"""`triton.jit` for the kernels that we launch, with the barrier lint applied to their AMD builds.

No line of Triton source can put a wait between a pipelined loop's LDS write and its barrier, since
the compiler makes both. So a build that lacks one gets it in its assembly, and is assembled again
before it is loaded. Other libraries' kernels, and Triton's disk cache, are left as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import triton
import triton.language as tl
from triton._C.libtriton import llvm

from ..runtime.libraries import triton_interprets
from .barrier_lint import add_missing_waits, unwaited_barriers

_kernels: list[Kernel] = []


class Kernel(triton.JITFunction):
    """A Triton kernel whose AMD builds wait for LDS before every barrier."""

    @property
    def cache_key(self) -> str:
        if not self.hash:
            _hash_helpers(self)
        return super().cache_key

    def _do_compile(
        self, key: str, signature: Any, device: Any, constants: dict[Any, Any], *rest: Any
    ) -> Any:
        constants = {path: _with_constant_fields(value) for path, value in constants.items()}
        build = super()._do_compile(key, signature, device, constants, *rest)
        if build is not None and (assembly := build.asm.get("amdgcn")):
            mended = add_missing_waits(assembly)
            if mended != assembly:
                llvm.init_targets()  # nothing has, if the build came from the disk cache
                backend = triton.compiler.make_backend(build.metadata.target)
                build.kernel = backend.make_hsaco(mended, {}, build.metadata)
                build.asm.update(amdgcn=mended, hsaco=build.kernel)
        return build


def jit_kernel(**options: Any) -> Callable[[Callable[..., None]], Any]:
    """Decorate a kernel that the host launches. `options` are those of `triton.jit`."""

    def decorate(function: Callable[..., None]) -> Any:
        if triton_interprets():
            return triton.jit(function, **options)
        _kernels.append(Kernel(function, **options))
        return _kernels[-1]

    return decorate


def amd_builds() -> Iterator[Any]:
    """Yield every build of our kernels that this process has compiled or loaded for an AMD GPU."""
    for kernel in _kernels:
        for builds, *_ in kernel.device_caches.values():
            yield from (b for b in builds.values() if b.metadata.target.backend == "hip")


def lint_amd_builds() -> list[str]:
    """A message for each of `amd_builds` that has a barrier with no wait, or cannot be read."""
    findings = []
    for build in amd_builds():
        name = f"{build.name} ({build.metadata.target.arch}, build {build.hash[:8]})"
        if "amdgcn" not in build.asm:
            findings.append(f"{name} has no assembly to check: unset TRITON_STORE_BINARY_ONLY")
        elif lines := unwaited_barriers(build.asm["amdgcn"]):
            findings.append(f"{name} does not wait for LDS before the barrier on line {lines[0]}")
    return findings


def _hash_helpers(function: Any) -> None:
    """Hash the functions that one calls, innermost first. Retired by Triton 3.7.

    In 3.6, a kernel's key depends on which of its helpers were hashed before it, so a server would
    not find in the disk cache what `rocm-moe` has compiled.
    """
    for name in function.fn.__code__.co_names:
        helper = function.fn.__globals__.get(name)
        if isinstance(helper, triton.JITFunction) and helper is not function and not helper.hash:
            _hash_helpers(helper)
            _ = helper.cache_key


def _with_constant_fields(value: Any) -> Any:
    """Return a record with each field a constexpr, as Triton 3.8 reads it. Retired by that."""
    return value._make(map(tl.constexpr, value)) if hasattr(value, "_make") else value
