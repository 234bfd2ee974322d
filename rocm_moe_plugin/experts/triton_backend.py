"""Launching our Triton experts."""

from __future__ import annotations

import functools
import math
from dataclasses import asdict, replace

import torch
import triton.language as tl

from .. import device
from ..formats.spec import BLOCK, SILU, Activation
from ..formats.weight import Weight
from ..gemm import arrivals
from ..gemm.problem import blocks
from ..gemm.triton_backend import as_operand, conversion, quantize
from ..gemm.triton_product import Constants, WeightKind, product_constants, weight_arguments
from ..tensors import dense, dtype_name
from .triton_kernel import down_kernel, gate_up_kernel, prepare_kernel, sum_picks_kernel
from .triton_launch import ExpertsLaunch, bucket, chunk_tokens, launch_settings

SUM_COLUMNS = 1024
SORT_LANES = 2048
QUANTIZE_ROWS = 64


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
) -> None:
    (tokens, top_k), (experts, hidden, width) = topk_ids.shape, w2.shape
    if tokens > (step := chunk_tokens(hidden, width, top_k)):
        for rows in (slice(start, start + step) for start in range(0, tokens, step)):
            fused_experts(
                x[rows], None if x_scale is None else x_scale[rows], w13, w2,
                topk_weights[rows], topk_ids[rows], expert_map, out[rows], launch,
                activation=activation, w13_bias=w13_bias, w2_bias=w2_bias,
            )  # fmt: skip
        return

    where, picks = x.device, tokens * top_k
    map_length = 0 if expert_map is None else expert_map.shape[0]
    sizes = bucket(tokens), experts, map_length or experts, hidden, width, top_k
    kinds = WeightKind.of(w13), WeightKind.of(w2), out.dtype, activation
    launch, prepare, gate_up, down = _constants(where, sizes, *kinds, launch)
    ids = dense(topk_ids)
    routed = ids, _dense_or_none(expert_map)
    counts = picks, experts, map_length

    tiles, block_m = launch.tiles(picks, experts), launch.down.block_m
    table = (
        ids.new_empty(tiles, dtype=torch.int32),
        ids.new_empty(tiles * block_m, dtype=torch.int32),
    )
    x = dense(x)
    quantizing = w13.spec.is_fp8 and x_scale is None and not launch.gate_up.quantizes
    if not launch.search:
        source, programs = None, experts
        if quantizing:
            source, x = x, x.new_empty(x.shape, dtype=w13.data.dtype)
            x_scale = x.new_empty((tokens, blocks(hidden)), dtype=torch.float32)
            programs += math.ceil(tokens / QUANTIZE_ROWS) * blocks(hidden)
        prepare_kernel[(programs,)](
            source, as_operand(x, prepare), x_scale, *routed, *table, *counts, tiles, tokens,
            **prepare,
        )  # fmt: skip
    elif quantizing:
        x, x_scale = quantize(x, w13.data.dtype)

    programs, splits = tiles * launch.column_blocks(width), launch.gate_up.splits
    is_fp8 = w2.spec.is_fp8
    h = x.new_empty((tiles * block_m, width), dtype=w2.data.dtype if is_fp8 else out.dtype)
    h_scale = x.new_empty(programs * block_m, dtype=torch.float32) if is_fp8 else None
    h = as_operand(h, down)
    partials = counters = None
    if splits:
        size = programs * 2 * splits * block_m * launch.gate_up.block_n
        partials = x.new_empty(size, dtype=torch.float32)
        counters = arrivals.counters(programs, partials)
    gate_up_kernel[(programs, 2 * splits or 1)](
        as_operand(x, gate_up), x_scale, *weight_arguments(w13, gate_up), _dense_or_none(w13_bias),
        h, h_scale, *routed, *table, partials, counters, *counts,
        hidden, *((0, 0) if x_scale is None else x_scale.stride()), **gate_up,
    )  # fmt: skip

    y = out.new_empty((picks, hidden))
    down_kernel[(tiles * math.ceil(hidden / (launch.down.block_n * launch.run)),)](
        h, h_scale, *weight_arguments(w2, down), _dense_or_none(w2_bias),
        dense(topk_weights), y, *table, **down,
    )  # fmt: skip
    sum_picks_kernel[(tokens, math.ceil(hidden / SUM_COLUMNS))](
        y, out, *routed, *counts, HIDDEN=hidden, TOP_K=top_k, BLOCK=SUM_COLUMNS
    )


def _dense_or_none(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else dense(tensor)


@functools.cache
def _constants(
    where: torch.device,
    sizes: tuple[int, int, int, int, int, int],
    w13: WeightKind,
    w2: WeightKind,
    dtype: torch.dtype,
    activation: Activation,
    launch: ExpertsLaunch | None,
) -> tuple[ExpertsLaunch, Constants, Constants, Constants]:
    """Return the launch, and the constants of `prepare`, `gate_up` and `down`."""
    gpu, (*_, hidden, width, top_k) = device.describe(where), sizes
    launch = launch or launch_settings(gpu, *sizes, w13.spec, w2.spec)
    shape = {"HIDDEN": hidden, "WIDTH": width}
    gate_up = product_constants(gpu, launch.gate_up, w13, aligned=width % BLOCK == 0) | shape
    gate_up |= {"TOP_K": top_k, "DTYPE": getattr(tl, dtype_name(dtype))}
    gate_up |= {"SEARCH": launch.search, "SPLITS": launch.gate_up.splits}
    gate_up |= {name.upper(): value for name, value in asdict(activation).items()}
    down = product_constants(gpu, launch.down, w2) | shape
    if not w13.spec.is_fp8:  # only the quantising of h reads these
        gate_up |= {"FP8": down["FP8"], "NATIVE": down["NATIVE"]}
    if down["FORMAT"] == "block":  # its loop masks no rows, so no tile may lie past the edge
        launch = replace(launch, run=math.gcd(launch.run, math.ceil(hidden / launch.down.block_n)))
    prepare = conversion(gpu, w13.dtype) | {"HIDDEN": hidden, "BLOCK_M": launch.down.block_m}
    prepare |= {"SORT_LANES": SORT_LANES, "QUANTIZE_ROWS": QUANTIZE_ROWS, "num_warps": 8}
    return launch, prepare, gate_up, down | {"RUN": launch.run}
