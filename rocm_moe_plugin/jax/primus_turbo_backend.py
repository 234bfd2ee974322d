"""Primus-Turbo's grouped GEMM for JAX. It trusts its sizes, and takes them only as int64."""

from __future__ import annotations

from importlib import import_module

import jax
import jax.numpy as jnp

from .choice import PRIMUS_TURBO_KERNELS
from .xla_backend import group_ends


def _groups(sizes: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """Return the int64 lengths [G] and offsets [G + 1] of groups that fit. It needs x64 on."""
    offsets = jnp.pad(group_ends(sizes, rows), (1, 0))
    return jnp.diff(offsets).astype(jnp.int64), offsets.astype(jnp.int64)


def product(
    x: jax.Array, w: jax.Array, sizes: jax.Array, transposed: bool, num_cu: int | None
) -> jax.Array:
    import_module("primus_turbo.jax").initialize()
    with jax.enable_x64(True):
        y = import_module("primus_turbo.jax.lax").grouped_gemm(
            x, w, *_groups(sizes, len(x)), transB=transposed, num_cu=num_cu or -1
        )
    is_written = jnp.arange(len(x)) < group_ends(sizes, len(x))[-1]
    return jnp.where(is_written[:, None], y, 0)


def weight_grad(a: jax.Array, b: jax.Array, sizes: jax.Array, num_cu: int | None) -> jax.Array:
    """Call the kernel itself: Primus-Turbo's own gradient fails under `shard_map`'s checks."""
    import_module("primus_turbo.jax").initialize()
    with jax.enable_x64(True):
        grad, _workspace = import_module(PRIMUS_TURBO_KERNELS).ck_grouped_gemm_variable_k_p.bind(
            a, b, *_groups(sizes, len(a)), transA=True, transB=False, num_cu=num_cu or -1
        )
    return grad
