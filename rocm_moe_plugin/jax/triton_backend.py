"""Launching our Triton grouped GEMM through jax-triton, by the same rules as from torch."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax_triton
import triton

from ..gemm.grouped.groups import Groups, is_ragged
from ..gemm.grouped.launch import unquantized_launch, weight_grad_launch
from ..kernels.bound import MAX_BYTES
from ..kernels.launch import Launch, compiler_options
from . import choice, entry_points
from .amd_build import amd_kernel

_kernel = functools.cache(triton.jit)


def product(
    x: jax.Array, w: jax.Array, sizes: jax.Array, transposed: bool, num_cu: int | None
) -> jax.Array:
    groups = Groups(choice.default_device(), len(sizes), len(x), num_cu)
    n, k = w.shape[1 if transposed else 2], x.shape[1]
    launch = unquantized_launch(groups.gpu, groups.mean_rows)
    return _launch(
        entry_points.ragged_dot, (x, w, sizes), (len(x), n), groups, launch,
        groups.tiles(launch, n), N=n, K=k, RAGGED=is_ragged(launch, n, k),
        STRIDE_N=k if transposed else 1, STRIDE_K=1 if transposed else n,
    )  # fmt: skip


def weight_grad(a: jax.Array, b: jax.Array, sizes: jax.Array, num_cu: int | None) -> jax.Array:
    groups = Groups(choice.default_device(), len(sizes), len(a), num_cu)
    n, k = a.shape[1], b.shape[1]
    launch, run = weight_grad_launch(groups.gpu, groups.count, n, k)
    return _launch(
        entry_points.ragged_dot_weight_grad, (a, b, sizes), (groups.count, n, k), groups, launch,
        groups.weight_grad_tiles(launch, run, n, k), N=n, K=k, RUN=run,
    )  # fmt: skip


def _launch(
    function: Callable[..., None],
    arrays: tuple[jax.Array, ...],
    shape: tuple[int, ...],
    groups: Groups,
    launch: Launch,
    tiles: int,
    **constants: Any,
) -> jax.Array:
    result = jax.ShapeDtypeStruct(shape, arrays[0].dtype)
    if groups.gpu.is_amd:
        small = tuple(each.size * each.dtype.itemsize <= MAX_BYTES for each in (*arrays, result))
        kernel = amd_kernel(function, tuple(compiler_options(groups.gpu, launch).items()), small)
    else:
        kernel = _kernel(function)
    grid, each = groups.grid_for(tiles)
    is_renamed = "out_type" in inspect.signature(jax_triton.triton_call).parameters  # from 0.4
    constants["out_type" if is_renamed else "out_shape"] = result
    return jax_triton.triton_call(
        *arrays, kernel=kernel, grid=grid, num_warps=launch.warps, num_stages=launch.stages,
        G=groups.count, M=groups.m, TILES_PER_PROGRAM=each, **groups.blocks(launch), **constants,
    )  # fmt: skip
