"""Launching our Triton quantiser and GEMM."""

from __future__ import annotations

import functools

import torch

from .. import device
from ..formats.block_fp8 import BlockScaleWeight
from ..tensors import dense_rows, dtype_name
from . import arrivals
from .problem import BPRESHUFFLE, blocks
from .triton_gemv_kernel import linear_gemv_kernel
from .triton_launch import Launch, bucket, compiler_options, launch_settings
from .triton_linear_kernel import blockscale_linear_kernel
from .triton_quantize_kernel import quantize_kernel

QUANTIZE_ROWS = 16


def quantize(
    x: torch.Tensor, dtype: torch.dtype, *, column_major: bool = False, gated: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise x [M, K] or, if `gated`, silu(x[:, :K]) * x[:, K:] of x [M, 2K]."""
    x = dense_rows(x)
    m, k = x.shape[0], x.shape[1] // (2 if gated else 1)
    q = x.new_empty((m, k), dtype=dtype)
    strides = (1, m) if column_major else (blocks(k), 1)
    scale = x.new_empty_strided((m, blocks(k)), strides, dtype=torch.float32)
    if m and k:
        constants = _quantize_constants(x.device, dtype, gated)
        target, programs = as_operand(q, constants), -(-m // QUANTIZE_ROWS) * blocks(k)
        quantize_kernel[(programs,)](x, target, scale, m, k, x.stride(0), *strides, **constants)
    return q, scale


@functools.cache
def _quantize_constants(where: torch.device, dtype: torch.dtype, gated: bool) -> dict[str, object]:
    return conversion(device.describe(where), dtype) | {"GATED": gated, "BLOCK_M": QUANTIZE_ROWS}


@functools.cache
def conversion(gpu: device.Device, dtype: torch.dtype) -> dict[str, object]:
    """The arguments of a kernel that makes FP8 and does not multiply it."""
    fp8 = dtype_name(dtype)
    # Triton converts in software for Radeons, at several times the cost of our conversion.
    return {"FP8": fp8, "NATIVE": gpu.has_fp8_matmul(fp8) and (gpu.is_cdna or not gpu.is_amd)}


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
    x, w = as_operand(x, constants), as_operand(w, constants)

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
        counters = None if launch.sums_apart else arrivals.counters(tiles, partials)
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
) -> tuple[Launch, dict[str, object]]:
    gpu, shuffled = device.describe(where), layout == BPRESHUFFLE
    launch = launch or launch_settings(gpu, m, n, k, shuffled=shuffled, quantized=quantized)
    constants = tile_constants(gpu, launch, dtype, layout)
    if launch.gemv:
        del constants["BLOCK_K"], constants["WEIGHT_LEFT"]  # it always is
        columns = 1 << (launch.block_n // launch.splits - 1).bit_length()
        return launch, constants | {"K": k, "CHUNKS": launch.splits, "BLOCK_COLUMNS": columns}
    return launch, constants | {
        "RAGGED_K": k % launch.block_k != 0,
        "SPLITS": launch.splits,
        "GROUP_M": launch.group_m,
        "NUM_XCDS": gpu.num_xcds,
    }


def tile_constants(
    gpu: device.Device, launch: Launch, dtype: torch.dtype, layout: str
) -> dict[str, object]:
    """The arguments of every kernel that is built on `blockscale_tile`."""
    return {
        "FP8": dtype_name(dtype),
        "NATIVE": gpu.has_fp8_matmul(dtype_name(dtype)),
        "SHUFFLED": layout == BPRESHUFFLE,
        "BLOCK_M": launch.block_m,
        "BLOCK_N": launch.block_n,
        "BLOCK_K": launch.block_k,
        "STAGES": launch.stages,
        "WEIGHT_LEFT": launch.weight_left,
        "CDNA": gpu.is_cdna,
        **compiler_options(gpu, launch),
    }


def as_operand(tensor: torch.Tensor, constants: dict[str, object]) -> torch.Tensor:
    """FP8 that the GPU cannot multiply goes to a kernel as bytes."""
    return tensor if constants["NATIVE"] or tensor.itemsize > 1 else tensor.view(torch.uint8)
