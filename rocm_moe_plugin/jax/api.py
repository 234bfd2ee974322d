"""The public `ragged_dot`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from ..gemm.grouped.problem import checked_num_cu
from .ops import product, varying_over

_HALVES = jnp.bfloat16, jnp.float16


def ragged_dot(
    lhs: jax.Array, rhs: jax.Array, group_sizes: jax.Array, *, num_cu: int | None = None
) -> jax.Array:
    """Return each run of `group_sizes[g]` rows of `lhs` [M, K] times `rhs[g]` [K, N], as [M, N].

    This is `jax.lax.ragged_dot` for bfloat16 or float16, with reverse-mode gradients. Rows past the
    sum of the sizes come out as zero; a negative size counts as 0, and groups are cut off at the
    last row. `num_cu`, a Python int, caps the compute units that the kernels use.
    """
    _check(lhs, rhs, group_sizes)
    return _ragged_dot(lhs, rhs, group_sizes, checked_num_cu(num_cu))


def _check(lhs: Any, rhs: Any, group_sizes: Any) -> None:
    for name, value in ("lhs", lhs), ("rhs", rhs), ("group_sizes", group_sizes):
        if not hasattr(getattr(value, "dtype", None), "kind"):  # a NumPy type, as JAX's are
            raise TypeError(f"{name} must be an array; got {type(value).__name__} {value!r:.60}")
    if lhs.dtype not in _HALVES:
        raise TypeError(f"lhs.dtype must be bfloat16 or float16; got {lhs.dtype}")
    if rhs.dtype != lhs.dtype:
        raise TypeError(f"rhs.dtype must be {lhs.dtype}, as lhs is; got {rhs.dtype}")
    if not jnp.issubdtype(group_sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes.dtype must be an integer type; got {group_sizes.dtype}")
    if rhs.ndim != 3 or 0 in rhs.shape:
        raise ValueError(f"rhs must have shape (G, K, N), none of them 0; got {rhs.shape}")
    groups, k, _ = rhs.shape
    if lhs.ndim != 2 or lhs.shape[1] != k:
        raise ValueError(f"lhs must have shape (M, {k}) for this rhs; got {lhs.shape}")
    if group_sizes.shape != (groups,):
        raise ValueError(f"group_sizes must have shape ({groups},); got {group_sizes.shape}")


def _aligned_product(
    lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, num_cu: int | None
) -> jax.Array:
    if sizes.dtype != jnp.int32:
        sizes = jnp.clip(sizes, 0, min(len(lhs), jnp.iinfo(sizes.dtype).max)).astype(jnp.int32)
    # Done outside the custom gradient, so that JAX sums a replicated operand's over the devices.
    operands = [varying_over(each, lhs, rhs, sizes) for each in (lhs, rhs, sizes)]
    return product(*operands, False, num_cu)


_ragged_dot = jax.jit(_aligned_product, static_argnames="num_cu")
