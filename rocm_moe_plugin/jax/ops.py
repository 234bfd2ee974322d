"""The product and the weight's gradient as JAX functions. Each is the other's derivative."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from ..planning.selection import backend_module
from . import xla_backend
from .choice import XLA, choose

Saved = tuple[jax.Array, jax.Array, jax.Array]
Gradients = tuple[jax.Array, jax.Array, None]


def _varying_axes(array: jax.Array) -> frozenset[Any]:
    kind: Any = jax.typeof(array)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def varying_over(array: jax.Array, *others: jax.Array) -> jax.Array:
    """Return `array`, marked as differing between `shard_map`'s devices wherever `others` do."""
    axes = frozenset().union(*map(_varying_axes, others)) - _varying_axes(array)
    return jax.lax.pcast(array, tuple(sorted(axes, key=str)), to="varying") if axes else array


def _run(function: str, operands: Saved, shape: tuple[int, ...], k: int, **options: Any) -> Any:
    """Call a backend's `function`, which gives a result of `shape`. It has no derivative."""
    rows, _, sizes = operands
    backend = choose(len(sizes), shape[-1], k, rows.dtype.name)

    def on(module: Any, *arrays: jax.Array) -> jax.Array:
        result = getattr(module, function)(*arrays, **options)
        return varying_over(result, *arrays)  # a foreign kernel's result comes unmarked

    @sequential_vmap
    def call(*arrays: jax.Array) -> jax.Array:
        fallback = functools.partial(on, xla_backend)
        if backend == XLA:
            return fallback(*arrays)
        kernel = functools.partial(on, backend_module(__package__, backend))
        return jax.lax.platform_dependent(*arrays, cpu=fallback, default=kernel)

    if not len(rows):  # HIP rejects an empty grid
        return varying_over(jnp.zeros(shape, rows.dtype), *operands)
    return call(*operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def product(
    x: jax.Array, w: jax.Array, sizes: jax.Array, transposed: bool, num_cu: int | None
) -> jax.Array:
    """Return x[rows of g] @ w[g], or @ w[g].T if `transposed`, for each group g."""
    shape = len(x), w.shape[1 if transposed else 2]
    return _run("product", (x, w, sizes), shape, x.shape[1], transposed=transposed, num_cu=num_cu)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def weight_grad(a: jax.Array, b: jax.Array, sizes: jax.Array, num_cu: int | None) -> jax.Array:
    """Return a[rows of g].T @ b[rows of g], for each group g."""
    shape = len(sizes), a.shape[1], b.shape[1]
    return _run("weight_grad", (a, b, sizes), shape, a.shape[1], num_cu=num_cu)


def _product_backward(
    transposed: bool, num_cu: int | None, saved: Saved, dy: jax.Array
) -> Gradients:
    x, w, sizes = saved
    dw = weight_grad(dy, x, sizes, num_cu) if transposed else weight_grad(x, dy, sizes, num_cu)
    return product(dy, w, sizes, not transposed, num_cu), dw, None


def _weight_grad_backward(num_cu: int | None, saved: Saved, grad: jax.Array) -> Gradients:
    a, b, sizes = saved
    return product(b, grad, sizes, True, num_cu), product(a, grad, sizes, False, num_cu), None


product.defvjp(lambda *inputs: (product(*inputs), inputs[:3]), _product_backward)
weight_grad.defvjp(lambda *inputs: (weight_grad(*inputs), inputs[:3]), _weight_grad_backward)
