"""Holding `ragged_dot` and its gradients to float64. Needs no torch."""

import jax
import jax.numpy as jnp
import numpy as np

from rocm_moe_plugin.jax import ragged_dot

ROW_ERROR = {"bfloat16": 4e-3, "float16": 1e-3}  # rounding to the type


def random(*shape, dtype="bfloat16", seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return jnp.asarray(values.astype(jnp.dtype(dtype)))


def exact(x, w, dy, sizes):
    """The product, and the gradients of x and w."""
    x, w, dy = (np.asarray(each, np.float64) for each in (x, w, dy))
    y, dx, dw, start = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(w), 0
    for group, size in enumerate(np.asarray(sizes).tolist()):
        rows = slice(start, start := start + max(size, 0))
        y[rows], dx[rows] = x[rows] @ w[group], dy[rows] @ w[group].T
        dw[group] = x[rows].T @ dy[rows]
    return y, dx, dw


def assert_close(actual, expected, roundings=1):
    """Bound the worst row's error. A row that should be zero must be exactly that."""
    assert actual.shape == expected.shape
    error = np.linalg.norm(np.asarray(actual, np.float64) - expected, axis=-1)
    allowed = roundings * ROW_ERROR[actual.dtype.name] * np.linalg.norm(expected, axis=-1)
    assert (error <= allowed).all(), (expected.shape, np.max(error - allowed))


def with_gradients(function, x, w, dy, sizes):
    y, pull_back = jax.vjp(lambda x, w: function(x, w, sizes), x, w)
    return y, *pull_back(dy)


def assert_gradients(sizes, rows, k, n, dtype="bfloat16", wrap=lambda f: f, num_cu=None):
    """`wrap` transforms the function of (x, w, sizes), and must keep its meaning."""
    shapes = (rows, k), (len(sizes), k, n), (rows, n)
    x, w, dy = (random(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes))
    used = sum(max(size, 0) for size in sizes)
    if used < rows:  # rows that belong to no group reach nothing
        x, dy = x.at[used:].set(jnp.nan), dy.at[used:].set(jnp.nan)
    function = wrap(lambda *arrays: ragged_dot(*arrays, num_cu=num_cu))
    step = jax.jit(with_gradients, static_argnums=0)
    ours = step(function, x, w, dy, jnp.array(sizes, jnp.int32))
    for actual, expected in zip(ours, exact(x, w, dy, sizes), strict=True):
        assert actual.dtype == dtype
        assert_close(actual, expected)
