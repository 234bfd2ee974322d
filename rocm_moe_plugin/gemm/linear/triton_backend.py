"""Launching our Triton quantiser and GEMM."""

from __future__ import annotations

import functools

import torch

from ...formats.block_fp8 import BlockScaleWeight
from ...formats.spec import BLOCK_FP8, BPRESHUFFLE
from ...kernels.launch import Launch, compiler_options
from ...kernels.product import WeightKind, tile_constants
from ...runtime import device
from ...runtime.tensors import dense_rows, dtype_name
from ..counters import split_k_counters
from ..operands import Constants, as_operand, quantize
from .kernels import blockscale_linear_kernel, linear_gemv_kernel
from .launch import bucket, launch_settings


def blockscale_linear(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    weight: BlockScaleWeight,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    launch: Launch | None = None,
) -> torch.Tensor:
    w, where = weight.data, x.device
    m, (n, k) = x.shape[0], w.shape
    launch, constants = _linear_constants(
        where, bucket(m), n, k, w.dtype, weight.layout, x_scale is not None, launch
    )
    if x_scale is None and not launch.quantizes:
        x, x_scale = quantize(x, w.dtype, column_major=True)
    else:
        x = dense_rows(x)
    x, w = (as_operand(each, constants["T"].NATIVE) for each in (x, w))

    y = x.new_empty((m, n), dtype=out_dtype)
    operands = x, x_scale, w, weight.scale, None if bias is None else bias.contiguous(), y
    strides = x.stride(0), *((0, 0) if x_scale is None else x_scale.stride()), w.stride(0)
    if launch.gemv:
        programs = -(-n // (launch.block_n // launch.splits))
        linear_gemv_kernel[(programs, m)](*operands, n, *strides, **constants)
        return y

    tiles = launch.tiles(m, n)
    partials = counters = None
    if launch.splits > 1:
        size = tiles * launch.splits * launch.block_m * launch.block_n
        partials = x.new_empty(size, dtype=torch.float32)
        counters = None if launch.sums_apart else split_k_counters(tiles, partials)
    arguments = *operands, partials, counters, m, n, k, *strides
    blockscale_linear_kernel[(tiles, launch.splits)](*arguments, SUMS=False, **constants)
    if partials is not None and counters is None:
        blockscale_linear_kernel[(tiles,)](*arguments, SUMS=True, **constants)
    return y


@functools.cache
def _linear_constants(
    where: torch.device,
    m: int,
    n: int,
    k: int,
    dtype: torch.dtype,
    layout: str,
    quantized: bool,
    launch: Launch | None,
) -> tuple[Launch, Constants]:
    gpu, shuffled = device.describe(where), layout == BPRESHUFFLE
    launch = launch or launch_settings(gpu, m, n, k, shuffled=shuffled, quantized=quantized)
    tile = tile_constants(gpu, launch, WeightKind(BLOCK_FP8, dtype_name(dtype), layout))
    constants = {"T": tile, **compiler_options(gpu, launch)}
    if launch.gemv:
        columns = 1 << (launch.block_n // launch.splits - 1).bit_length()
        return launch, constants | {"K": k, "CHUNKS": launch.splits, "BLOCK_COLUMNS": columns}
    return launch, constants | {
        "RAGGED_K": k % launch.block_k != 0,
        "SPLITS": launch.splits,
        "GROUP_M": launch.group_m,
        "NUM_XCDS": gpu.num_xcds,
    }
