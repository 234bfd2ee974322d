"""JAX's own grouped GEMM, for where no kernel runs. It ignores `num_cu`."""

from __future__ import annotations

import jax
import jax.numpy as jnp

_OVER_ROWS = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


def group_ends(sizes: jax.Array, rows: int) -> jax.Array:
    """Return where each group ends. A negative size counts as 0; groups end at the last row."""
    # The sum saturates, since a plain one could overflow.
    return jax.lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), sizes.clip(0, rows))


def _fitted(sizes: jax.Array, rows: int) -> jax.Array:
    ends = group_ends(sizes, rows)
    return ends - jnp.pad(ends[:-1], (1, 0))


def product(
    x: jax.Array, w: jax.Array, sizes: jax.Array, transposed: bool, num_cu: int | None
) -> jax.Array:
    return jax.lax.ragged_dot(x, w.mT if transposed else w, _fitted(sizes, len(x)))


def weight_grad(a: jax.Array, b: jax.Array, sizes: jax.Array, num_cu: int | None) -> jax.Array:
    return jax.lax.ragged_dot_general(a, b, _fitted(sizes, len(a)), _OVER_ROWS)
