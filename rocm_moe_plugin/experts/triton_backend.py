"""Launching our Triton experts."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from dataclasses import astuple
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ..formats.spec import BLOCK, PLAIN, SILU, Activation, blocks
from ..formats.weight import Weight
from ..gemm.counters import split_k_counters
from ..gemm.operands import Constants, Quantizer, conversion, kind_of, weight_arguments, zero_words
from ..kernels.bound import Bindings, Bound, traits
from ..kernels.cdna_convert import link_options
from ..kernels.launch import Launch, compiler_options
from ..kernels.operands import Tile
from ..kernels.product import tile_constants
from ..runtime import device
from ..runtime.tensors import dense, dtype_name, place
from ..topk.kernels import Router, RouterConstants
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
TALLEST_TILE = 256

Scale = tuple[Any, int, int]  # an input's scales, or None, and their strides
_bindings = Bindings()


class Layer(NamedTuple):
    """A layer's weights. Each pair is for w13 and w2."""

    routed: Pair
    shared: Pair | None
    biases: tuple[torch.Tensor | None, torch.Tensor | None]
    activation: Activation

    def identity(self) -> Hashable:
        weights = [each.identity() for each in (*self.routed, *(self.shared or ()))]
        return *weights, place(self.biases[0]), place(self.biases[1]), self.activation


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
    (tokens, top_k), (experts, rows, _), hidden = topk_ids.shape, w13.data.shape, x.shape[1]
    if tokens > (step := chunk_tokens(hidden, width := rows // activation.projections, top_k)):
        for part in (slice(start, start + step) for start in range(0, tokens, step)):
            fused_experts(
                x[part], None if x_scale is None else x_scale[part], w13, w2,
                topk_weights[part], topk_ids[part], expert_map, out[part], launch,
                activation=activation, w13_bias=w13_bias, w2_bias=w2_bias, shared=shared,
            )  # fmt: skip
        return

    x, weights = dense(x), dense(topk_weights)
    layer = Layer((w13, w2), shared, (_dense(w13_bias), _dense(w2_bias)), activation)
    known = experts if expert_map is None else expert_map.shape[0]
    ids = Ids(dense(topk_ids), _dense(expert_map), known, experts, known if shared else None)
    key = (
        layer.identity(), launch, bucket(tokens), top_k, known, traits(x), traits(x_scale),
        traits(ids.ptr), traits(ids.map_ptr), traits(weights), traits(out),
    )  # fmt: skip

    def bind() -> Bound:
        sizes = bucket(tokens), experts + bool(shared), known + bool(shared), hidden, width, top_k
        gpu = device.describe(x.device)
        chosen = launch or launch_settings(gpu, *sizes, w13.spec, w2.spec, w13.layout)
        return bind_experts(layer, chosen, sizes, x, x_scale is None, out.dtype)

    largest = largest_buffer(tokens, top_k, experts, hidden, width) * out.itemsize
    scale = (None, 0, 0) if x_scale is None else (x_scale, *x_scale.stride())
    _bindings.call(key, largest, bind, x, scale, ids, weights, out)


def bind_experts(layer: Layer, launch: ExpertsLaunch, *rest: Any) -> Bound:
    """Return the experts' launches. They take x, (its scales, their strides), ids, weights, out.

    GEMVs that are given a router's constants fill the ids and weights themselves, and also take
    the `Router` and its padding mask.
    """
    return (_Gemv if launch.gemv else _Tiled)(layer, launch, *rest)


def largest_buffer(tokens: int, top_k: int, experts: int, hidden: int, width: int) -> int:
    """Return a bound on the elements of any buffer between the kernels."""
    # A search gives each pick a tile, and a sort pads each expert's picks to whole tiles.
    picks = tokens * top_k
    return max(picks * hidden, (picks + TALLEST_TILE * max(experts + 1, min(picks, 1024))) * width)


def _dense(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else dense(tensor)


class _Experts(Bound):
    """What both ways of running the experts fix: the weights, and the two GEMMs' constants."""

    def __init__(
        self,
        layer: Layer,
        launch: ExpertsLaunch,
        sizes: tuple[int, ...],
        x: torch.Tensor,
        is_16_bit: bool,
        dtype: torch.dtype,
        router: RouterConstants | None = None,
    ) -> None:
        super().__init__()
        self._router = router
        (w13, w2), self._gpu, self._launch = layer.routed, device.describe(x.device), launch
        self._bucket, self._experts, _, self._hidden, self._width, self._top_k = sizes
        self._projections = layer.activation.projections
        aligned = self._width % BLOCK == 0
        first = tile_constants(self._gpu, launch.gate_up, kind_of(w13), aligned=aligned)
        second = tile_constants(self._gpu, launch.down, kind_of(w2))
        if not w13.spec.quantizes_inputs:  # only the quantising of h reads these
            first = first._replace(FP8=second.FP8, NATIVE=second.NATIVE)
        self._x_fp8 = w13.data.dtype if first.NATIVE else torch.uint8  # as gate_up takes it
        gate_up = self._gemm(layer, 0, first, launch.gate_up)
        gate_up |= {"TOP_K": self._top_k, "DTYPE": getattr(tl, dtype_name(dtype))}
        gate_up["ACT"] = ActivationConstants._make((*astuple(layer.activation), self._projections))

        # x is quantised by gate_up itself, by the sort's launch, or by a launch of its own.
        unquantized = is_16_bit and w13.spec.quantizes_inputs and not launch.gate_up.quantizes
        self._fp8 = w13.data.dtype if unquantized else None
        self._quantize = None
        if self._fp8 and (launch.search or launch.gemv):
            self._quantize = Quantizer(self, x, self._hidden, self._fp8)
        self._bind(layer, gate_up, self._gemm(layer, 1, second, launch.down), dtype)

    def _bind(self, layer: Layer, gate_up: Constants, down: Constants, dtype: torch.dtype) -> None:
        raise NotImplementedError

    def _gemm(self, layer: Layer, index: int, tile: Tile, launch: Launch) -> Constants:
        """Return the fixed arguments of the GEMM on w13 (index 0) or on w2."""
        weight, shared = layer.routed[index], layer.shared and layer.shared[index]
        tile = tile._replace(SMALL_SCALES=tile.SMALL_SCALES and (shared or weight).small_scales)
        routed = weight_arguments(weight, tile)
        own = {part.data_ptr() for part in weight.parts().values()}
        self.holds_copies |= any(t is not None and t.data_ptr() not in own for t in routed[:4])
        constants = map(_constexpr, (*routed[6:], weight.global_scales))
        stack = Stack(*(*routed[:6], *constants, layer.biases[index]))
        if shared:
            stack = stack._replace(
                shared_ptr=shared.data.view(stack.ptr.dtype),
                shared_scale_ptr=shared.parts().get("scale"),
                shared_global_scale_ptr=shared.parts().get("global_scale"),
                shared_zero_ptr=zero_words(shared),
                shared_stride=None if shared.spec.is_packed else shared.data.stride(0),
            )
        fixed = {"w": stack, "HIDDEN": self._hidden, "WIDTH": self._width, "T": tile}
        fixed["SHARED"] = tile._replace(SHUFFLED=(shared or weight).layout != PLAIN)
        return fixed | compiler_options(self._gpu, launch) | link_options(tile)

    def _input_buffers(self, tokens: int, dtype: torch.dtype) -> tuple[tuple[int, Any], ...]:
        """Return the buffers for x in FP8 and for its scales, which are empty if not needed."""
        rows = tokens if self._fp8 else 0
        return (rows * self._hidden, dtype), (rows * blocks(self._hidden), torch.float32)

    def _input(self, x: Any, scale: Scale, q: Any, q_scale: Any, tokens: int) -> tuple[Any, ...]:
        """Return gate_up's x, its scales and their two strides, once the sort has run."""
        if q is not None:
            scale = q_scale, blocks(self._hidden), 1
            if self._quantize:
                self._quantize(x, q, q_scale, tokens, *scale[1:])
            x = q
        if not isinstance(x, int) and x.itemsize == 1:
            x = x.view(self._x_fp8)
        return x, *scale


@functools.cache
def _constexpr(stride: int) -> tl.constexpr:
    """Return the same object each time: Triton compares two in Python, at every launch."""
    return tl.constexpr(stride)


class _Gemv(_Experts):
    """The kernels of `kernels.gemv`."""

    def _bind(self, layer: Layer, gate_up: Constants, down: Constants, dtype: torch.dtype) -> None:
        launch, (w13, w2) = self._launch, layer.routed
        segments = self._projections * launch.gate_up.splits
        gate_up |= _columns(gemv_columns(launch.gate_up, segments, w13.spec, w13.layout))
        down |= _columns(gemv_columns(launch.down, self._top_k, w2.spec, w2.layout))
        gate_up |= {"CHUNKS": launch.gate_up.splits, "R": self._router}
        self._gate_up = self.kernel(gate_up_gemv_kernel, **gate_up)
        self._down = self.kernel(down_gemv_kernel, TOP_K=self._top_k, **down)
        self._h_dtype = torch.float32 if w2.spec.quantizes_inputs else dtype
        self._q_dtype = self._quantize.dtype if self._quantize else torch.uint8
        columns = -(-self._width // gate_up["COLUMNS"]) + bool(self._router)
        self._programs = columns, -(-self._hidden // down["COLUMNS"])

    def __call__(
        self,
        x: Any,
        scale: Scale,
        ids: Ids,
        weights: Any,
        out: torch.Tensor,
        router: Router | None = None,
        padding: Any = None,
    ) -> None:
        picks = (tokens := out.shape[0]) * self._top_k
        inputs = self._input_buffers(tokens, self._q_dtype)
        _owner, q, q_scale, h = self.scratch(out, *inputs, (picks * self._width, self._h_dtype))
        x, x_scale, *strides = self._input(x, scale, q, q_scale, tokens)
        self._gate_up(picks, self._programs[0], x, x_scale, ids, h, *strides, router, padding)
        self._down(tokens, self._programs[1], h, ids, weights, out)


def _columns(count: int) -> Constants:
    return {"COLUMNS": count, "BLOCK_COLUMNS": 1 << (count - 1).bit_length()}


class _Tiled(_Experts):
    """The kernels of `kernels.tiled`."""

    def _bind(self, layer: Layer, gate_up: Constants, down: Constants, dtype: torch.dtype) -> None:
        launch, hidden, (w13, w2) = self._launch, self._hidden, layer.routed
        constants = conversion(self._gpu, w13.data.dtype)
        self._q_dtype = w13.data.dtype if constants["NATIVE"] else torch.uint8
        self._chunk = self._block_e = 0
        if not launch.search:
            self._bind_sort(constants)

        gate_up |= {"x_stride": hidden, "SEARCH": launch.search, "SPLITS": launch.gate_up.splits}
        self._gate_up = self.kernel(gate_up_kernel, SUMS=False, **gate_up)
        if launch.gate_up.splits and launch.gate_up.sums_apart:
            self._sum_parts = self.kernel(gate_up_kernel, SUMS=True, **gate_up)
        self._h_is_fp8, self._h_dtype = w2.spec.quantizes_inputs, dtype
        if self._h_is_fp8:
            self._h_dtype = w2.data.dtype if down["T"].NATIVE else torch.uint8

        run, columns = launch.run, math.ceil(hidden / launch.down.block_n)
        if down["T"].FORMAT == "block":  # its loop masks no rows, so no tile may lie past the edge
            run = math.gcd(run, columns)
        self._down, self._runs = self.kernel(down_kernel, RUN=run, **down), math.ceil(columns / run)
        self._sum = self.kernel(
            sum_picks_kernel, HIDDEN=hidden, TOP_K=self._top_k, BLOCK=SUM_COLUMNS
        )

    def _bind_sort(self, conversion: Constants) -> None:
        picks = self._bucket * self._top_k
        self._chunk = 512 if picks <= 1 << 14 else 2048  # each program reads every chunk's counts
        self._block_e = 1 << (self._experts - 1).bit_length()
        prepare = functools.partial(
            self.kernel,
            prepare_kernel,
            HIDDEN=self._hidden,
            QUANTIZE_ROWS=QUANTIZE_ROWS,
            BLOCK_M=self._launch.down.block_m,
            BLOCK_E=self._block_e,
            CHUNK=self._chunk,
            CDNA=self._gpu.is_cdna,
            num_warps=PREPARE_WARPS,
            **conversion,
        )
        self._rank = prepare(RANKS=True, PLACES=False) if picks > self._chunk else None
        self._place = prepare(RANKS=not self._rank, PLACES=True)

    def __call__(self, x: Any, scale: Scale, ids: Ids, weights: Any, out: torch.Tensor) -> None:
        launch, hidden, int32, fp32 = self._launch, self._hidden, torch.int32, torch.float32
        tokens, parts = out.shape[0], self._projections * launch.gate_up.splits
        picks = tokens * self._top_k
        tiles, block_m = launch.tiles(picks, self._experts), launch.down.block_m
        programs = tiles * launch.column_blocks(self._width)
        chunks = -(-picks // self._chunk) if self._chunk else 0
        _owner, q, q_scale, *sort, h, h_scale, partials, y = self.scratch(
            out,
            *self._input_buffers(tokens, self._q_dtype),
            (tiles, int32),
            (tiles * block_m, int32),
            (chunks * self._block_e, int32),
            (chunks * self._chunk, int32),
            (tiles * block_m * self._width, self._h_dtype),
            (programs * block_m * self._h_is_fp8, fp32),
            (programs * parts * block_m * launch.gate_up.block_n, fp32),
            (picks * hidden, out.dtype),
        )
        if chunks:
            operands = ids, Sort(*sort), picks, tiles, tokens
            if self._rank:
                self._rank(chunks, 1, None, None, None, *operands)
            quantizing = 0 if q is None else -(-tokens // QUANTIZE_ROWS) * blocks(hidden)
            self._place(chunks + quantizing, 1, x if quantizing else None, q, q_scale, *operands)

        x, x_scale, *strides = self._input(x, scale, q, q_scale, tokens)
        counts = parts and not launch.gate_up.sums_apart
        counters, table = split_k_counters(programs, partials, out) if counts else None, sort[:2]
        arguments = x, x_scale, h, h_scale, ids, *table, partials, counters, picks, *strides
        self._gate_up(programs, parts or 1, *arguments)
        if parts and not counts:
            self._sum_parts(programs, 1, *arguments)
        self._down(tiles * self._runs, 1, h, h_scale, ids, weights, y, *table)
        self._sum(tokens, -(-hidden // SUM_COLUMNS), y, out, ids, picks)
