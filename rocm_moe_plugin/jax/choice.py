"""JAX's GPU, and which backend serves a call on it."""

from __future__ import annotations

import functools
import logging
import os
from typing import Final

import jax

from ..formats.spec import PLAIN, UNQUANTIZED
from ..gemm.grouped.problem import BACKENDS, PRIMUS_TURBO_ARCHS, GroupedProblem
from ..planning.selection import Host, first_usable
from ..runtime import libraries
from ..runtime.device import Device

logger = logging.getLogger(__name__)

XLA: Final = "xla"  # as a backend: `jax.lax.ragged_dot`
PRIMUS_TURBO_KERNELS = "primus_turbo.jax.primitive.grouped_gemm.grouped_gemm"
PRIMUS_TURBO_STEP = 64  # its kernels do not mask their last step along K


def default_device() -> Device:
    """Return the record of this process's first device, for which jax-triton compiles."""
    first = jax.local_devices()[0]
    if first.platform != "gpu":
        return Device(first.platform.upper(), first.platform, 1)
    arch = str(first.compute_capability).partition(":")[0]  # "gfx942", or "9.0"
    if not arch.startswith("gfx"):
        arch = f"sm_{arch.replace('.', '')}"
    return Device(first.device_kind, arch, getattr(first, "core_count", 0))


def _primus_turbo_refusal(problem: GroupedProblem, host: Host) -> str | None:
    if host.device.arch not in PRIMUS_TURBO_ARCHS:
        return f"needs {' or '.join(PRIMUS_TURBO_ARCHS)}, not {host.device.arch}"
    if problem.n % PRIMUS_TURBO_STEP or problem.k % PRIMUS_TURBO_STEP:
        return f"needs N and K to be multiples of {PRIMUS_TURBO_STEP}"
    weight_grad = f"{PRIMUS_TURBO_KERNELS}.ck_grouped_gemm_variable_k_p"
    return host.missing("primus_turbo.jax.lax.grouped_gemm") or host.missing(weight_grad)


def _triton_refusal(problem: GroupedProblem, host: Host) -> str | None:
    if not host.device.is_gpu:
        return f"JAX has no GPU, and runs on {host.device}"
    if host.device.is_amd and host.device.wave_size != 64:
        return f"jax-triton assumes waves of 64 lanes, and {host.device.arch} has 32"
    if host.interpreter:
        return "jax-triton cannot interpret kernels: unset TRITON_INTERPRET"
    return BACKENDS.refusal("triton", problem, PLAIN, host) or _jax_triton_refusal(host)


def _jax_triton_refusal(host: Host) -> str | None:
    """Return why jax-triton cannot be used. Importing it clobbers Triton's choice of cache."""
    cache = os.environ.get("TRITON_CACHE_DIR")
    reason = host.missing("jax_triton.triton_call")
    os.environ.pop("TRITON_CACHE_DIR", None)
    if cache is not None:
        os.environ["TRITON_CACHE_DIR"] = cache
    if reason or not host.device.is_amd:
        return reason
    return host.missing("jax_triton.triton_lib.compile_ttir_to_hsaco_inplace")  # see amd_build.py


_GUARDS = {"primus_turbo": _primus_turbo_refusal, "triton": _triton_refusal}


@functools.cache
def choose(groups: int, n: int, k: int, dtype: str) -> str:
    """Return the first backend whose guard holds, and log why."""
    host = Host(default_device(), libraries.missing, libraries.triton_interprets())
    problem = GroupedProblem(groups=groups, n=n, k=k, format=UNQUANTIZED, dtype=dtype)
    plan = first_usable(_GUARDS, lambda name: _GUARDS[name](problem, host), XLA)
    if plan.backend == XLA:
        _warn_of_fallback(dict(plan.passed_over)["triton"])
    else:
        logger.info("ragged_dot, %s on %s: %s", problem, host.device, plan)
    return plan.backend


@functools.cache
def _warn_of_fallback(reason: str) -> None:
    logger.warning("ragged_dot falls back to jax.lax.ragged_dot: %s", reason)
