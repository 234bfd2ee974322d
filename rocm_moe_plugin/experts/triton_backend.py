"""Launching our Triton experts."""

from __future__ import annotations

import functools
import math
from dataclasses import astuple, replace
from typing import NamedTuple

import torch
import triton.language as tl

from ..formats.spec import BLOCK, BPRESHUFFLE, SILU, Activation, blocks
from ..formats.weight import Weight
from ..gemm.counters import split_k_counters
from ..gemm.operands import Constants, as_operand, conversion, kind_of, quantize, weight_arguments
from ..kernels.launch import compiler_options
from ..kernels.operands import Tile
from ..kernels.product import WeightKind, tile_constants
from ..runtime import device
from ..runtime.tensors import dense, dtype_name
from .kernels.activation import ActivationConstants
from .kernels.gemv import down_gemv_kernel, gate_up_gemv_kernel
from .kernels.operands import Ids, Stack
from .kernels.sort import Sort
from .kernels.tiled import down_kernel, gate_up_kernel, prepare_kernel, sum_picks_kernel
from .launch import ExpertsLaunch, bucket, chunk_tokens, gemv_columns, launch_settings
from .shared import Pair

SUM_COLUMNS = 1024
PREPARE_WARPS = 8
QUANTIZE_ROWS = 64


class _Settings(NamedTuple):
    """A launch, and the constants of its kernels."""

    launch: ExpertsLaunch
    prepare: Constants
    gate_up: Constants
    down: Constants


class _Operands(NamedTuple):
    w13: Stack
    w2: Stack
    ids: Ids
    topk_weights: torch.Tensor
    out: torch.Tensor


def fused_experts(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    w13: Weight,
    w2: Weight,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    out: torch.Tensor,
    launch: ExpertsLaunch | None = None,
    *,
    activation: Activation = SILU,
    w13_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    shared: Pair | None = None,
) -> None:
    """Write the experts' weighted sum to `out`.

    `shared` is an expert that passes `is_one_more_expert`. Its id follows the last routed one's.
    """
    (tokens, top_k), (experts, hidden, width) = topk_ids.shape, w2.shape
    if tokens > (step := chunk_tokens(hidden, width, top_k)):
        for rows in (slice(start, start + step) for start in range(0, tokens, step)):
            fused_experts(
                x[rows], None if x_scale is None else x_scale[rows], w13, w2,
                topk_weights[rows], topk_ids[rows], expert_map, out[rows], launch,
                activation=activation, w13_bias=w13_bias, w2_bias=w2_bias, shared=shared,
            )  # fmt: skip
        return

    routed = experts if expert_map is None else expert_map.shape[0]
    sizes = bucket(tokens), experts + bool(shared), routed + bool(shared), hidden, width, top_k
    kinds = kind_of(w13), kind_of(w2)
    shared_kinds = (kind_of(shared[0]), kind_of(shared[1])) if shared else kinds
    settings = _settings(x.device, sizes, kinds, shared_kinds, out.dtype, activation, launch)
    operands = _Operands(
        _stack(w13, w13_bias, shared[0] if shared else None, settings.gate_up),
        _stack(w2, w2_bias, shared[1] if shared else None, settings.down),
        Ids(dense(topk_ids), _dense(expert_map), routed, experts, routed if shared else None),
        dense(topk_weights),
        out,
    )
    x, launch = dense(x), settings.launch
    fp8 = w13.data.dtype if w13.spec.quantizes_inputs and x_scale is None else None
    fp8 = None if launch.gate_up.quantizes else fp8  # what x has yet to be quantised to
    if fp8 and (launch.search or launch.gemv):  # there is no sort whose launch could do that
        (x, x_scale), fp8 = quantize(x, fp8), None
    if launch.gemv:
        _run_gemv(
            x, x_scale, operands, settings, torch.float32 if w2.spec.quantizes_inputs else out.dtype
        )
    else:
        _run_tiles(
            x, x_scale, operands, settings, fp8, w2.data.dtype if w2.spec.quantizes_inputs else None
        )


def _run_gemv(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    operands: _Operands,
    settings: _Settings,
    h_dtype: torch.dtype,
) -> None:
    (w13, w2, ids, topk_weights, out), (_, _, gate_up, down) = operands, settings
    (tokens, hidden), picks, width = out.shape, topk_weights.numel(), down["WIDTH"]
    h = x.new_empty((picks, width), dtype=h_dtype)
    gate_up_gemv_kernel[(picks, math.ceil(width / gate_up["COLUMNS"]))](
        as_operand(x, gate_up["T"].NATIVE), x_scale, w13, ids, h, *_strides(x_scale), **gate_up
    )
    down_gemv_kernel[(tokens, math.ceil(hidden / down["COLUMNS"]))](
        h, w2, ids, topk_weights, out, **down
    )


def _run_tiles(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    operands: _Operands,
    settings: _Settings,
    x_fp8: torch.dtype | None,
    h_fp8: torch.dtype | None,
) -> None:
    """Run the kernels of `kernels.tiled`, quantising x and h to these types, if any."""
    (w13, w2, ids, topk_weights, out), (launch, prepare, gate_up, down) = operands, settings
    (tokens, top_k), hidden, width = topk_weights.shape, down["HIDDEN"], down["WIDTH"]
    picks, experts = tokens * top_k, ids.num_experts + (ids.shared_id is not None)
    tiles, block_m = launch.tiles(picks, experts), launch.down.block_m
    table = x.new_empty(tiles, dtype=torch.int32), x.new_empty(tiles * block_m, dtype=torch.int32)
    if not launch.search:
        x, x_scale = _prepare(x, x_scale, x_fp8, ids, table, picks, prepare)

    programs, splits = tiles * launch.column_blocks(width), launch.gate_up.splits
    h = as_operand(
        x.new_empty((tiles * block_m, width), dtype=h_fp8 or out.dtype), down["T"].NATIVE
    )
    h_scale = x.new_empty(programs * block_m, dtype=torch.float32) if h_fp8 else None
    partials = counters = None
    if splits:
        size = programs * 2 * splits * block_m * launch.gate_up.block_n
        partials = x.new_empty(size, dtype=torch.float32)
        counters = None if launch.gate_up.sums_apart else split_k_counters(programs, partials)
    x = as_operand(x, gate_up["T"].NATIVE)
    arguments = x, x_scale, w13, h, h_scale, ids, *table, partials, counters, picks, hidden
    strides = _strides(x_scale)
    gate_up_kernel[(programs, 2 * splits or 1)](*arguments, *strides, SUMS=False, **gate_up)
    if splits and counters is None:
        gate_up_kernel[(programs,)](*arguments, *strides, SUMS=True, **gate_up)

    y = out.new_empty((picks, hidden))
    down_kernel[(tiles * math.ceil(hidden / (launch.down.block_n * launch.run)),)](
        h, h_scale, w2, ids, topk_weights, y, *table, **down
    )
    sum_picks_kernel[(tokens, math.ceil(hidden / SUM_COLUMNS))](
        y, out, ids, picks, HIDDEN=hidden, TOP_K=top_k, BLOCK=SUM_COLUMNS
    )


def _prepare(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    fp8: torch.dtype | None,
    ids: Ids,
    table: tuple[torch.Tensor, torch.Tensor],
    picks: int,
    constants: Constants,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Fill the tile table, and return x and its scales, quantised to `fp8` if that is given."""
    (tokens, hidden), tiles = x.shape, len(table[0])
    programs = chunks = math.ceil(picks / constants["CHUNK"])
    scratch = (table[0].new_empty(chunks * constants[side]) for side in ("BLOCK_E", "CHUNK"))
    operands, source = (ids, Sort(*table, *scratch), picks, tiles, tokens), None
    if not constants["RANKS"]:
        first_pass = constants | {"RANKS": True, "PLACES": False}
        prepare_kernel[(chunks,)](None, None, None, *operands, **first_pass)
    if fp8:
        source, x = x, x.new_empty(x.shape, dtype=fp8)
        x_scale = x.new_empty((tokens, blocks(hidden)), dtype=torch.float32)
        programs += math.ceil(tokens / QUANTIZE_ROWS) * blocks(hidden)
    prepare_kernel[(programs,)](
        source, as_operand(x, constants["NATIVE"]), x_scale, *operands, **constants
    )
    return x, x_scale


def _dense(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else dense(tensor)


def _strides(scale: torch.Tensor | None) -> tuple[int, ...]:
    return (0, 0) if scale is None else scale.stride()


def _stack(
    weight: Weight, bias: torch.Tensor | None, shared: Weight | None, constants: Constants
) -> Stack:
    routed = weight_arguments(weight, constants["T"])
    fields = *routed[:5], *map(_constexpr, routed[5:]), _dense(bias)
    stack = Stack(*fields)
    if shared is None:
        return stack
    data, parts = shared.data, shared.parts()
    return stack._replace(
        shared_ptr=data.view(stack.ptr.dtype),
        shared_scale_ptr=parts["scale"],
        shared_global_scale_ptr=parts.get("global_scale"),
        shared_stride=None if shared.spec.is_packed else data.stride(0),
    )


@functools.cache
def _constexpr(stride: int) -> tl.constexpr:
    """Return the same object each time: Triton compares two in Python, at every launch."""
    return tl.constexpr(stride)


@functools.cache
def _settings(
    where: torch.device,
    sizes: tuple[int, int, int, int, int, int],
    kinds: tuple[WeightKind, WeightKind],
    shared_kinds: tuple[WeightKind, WeightKind],
    dtype: torch.dtype,
    activation: Activation,
    launch: ExpertsLaunch | None,
) -> _Settings:
    tokens, experts, _, hidden, width, top_k = sizes
    gpu, (w13, w2) = device.describe(where), kinds
    launch = launch or launch_settings(gpu, *sizes, w13.spec, w2.spec)
    first = tile_constants(gpu, launch.gate_up, w13, aligned=width % BLOCK == 0)
    second = tile_constants(gpu, launch.down, w2)
    if not w13.spec.quantizes_inputs:  # only the quantising of h reads these
        first = first._replace(FP8=second.FP8, NATIVE=second.NATIVE)
    gate_up, down = (
        {"HIDDEN": hidden, "WIDTH": width} | _tiles(tile, shared) | compiler_options(gpu, own)
        for tile, shared, own in zip(
            (first, second), shared_kinds, (launch.gate_up, launch.down), strict=True
        )
    )
    gate_up |= {"TOP_K": top_k, "DTYPE": getattr(tl, dtype_name(dtype))}
    gate_up["ACT"] = ActivationConstants(*astuple(activation))
    if launch.gemv:
        chunks = launch.gate_up.splits
        gate_up |= _columns(gemv_columns(launch.gate_up, 2 * chunks, w13.spec))
        down |= _columns(gemv_columns(launch.down, top_k, w2.spec))
        return _Settings(launch, {}, gate_up | {"CHUNKS": chunks}, down | {"TOP_K": top_k})

    gate_up |= {"SEARCH": launch.search, "SPLITS": launch.gate_up.splits}
    if second.FORMAT == "block":  # its loop masks no rows, so no tile may lie past the edge
        launch = replace(launch, run=math.gcd(launch.run, math.ceil(hidden / launch.down.block_n)))
    chunk = 512 if tokens * top_k <= 1 << 14 else 2048  # each program reads every chunk's counts
    prepare = conversion(gpu, getattr(torch, w13.dtype)) | {
        "HIDDEN": hidden,
        "QUANTIZE_ROWS": QUANTIZE_ROWS,
        "RANKS": tokens * top_k <= chunk,
        "PLACES": True,
        "BLOCK_M": launch.down.block_m,
        "BLOCK_E": 1 << (experts - 1).bit_length(),
        "CHUNK": chunk,
        "CDNA": gpu.is_cdna,
        "num_warps": PREPARE_WARPS,
    }
    return _Settings(launch, prepare, gate_up, down | {"RUN": launch.run})


def _tiles(tile: Tile, shared: WeightKind) -> Constants:
    """Return a GEMM's constants for the routed experts and for the shared one."""
    tile = tile._replace(SMALL_SCALES=tile.SMALL_SCALES and shared.small_scales)
    return {"T": tile, "SHARED": tile._replace(SHUFFLED=shared.layout == BPRESHUFFLE)}


def _columns(count: int) -> Constants:
    return {"COLUMNS": count, "BLOCK_COLUMNS": 1 << (count - 1).bit_length()}
