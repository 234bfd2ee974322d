"""Launching our Triton MoE block: the gate, the router, and the experts' two GEMMs."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..experts.launch import bucket
from ..experts.shared import add_shared_expert, is_one_more_expert
from ..experts.triton_backend import fused_experts
from ..formats.spec import blocks
from ..gemm.operands import as_operand, conversion
from ..kernels.bound import MAX_BINDINGS, Bindings, Bound, traits
from ..kernels.launch import Launch, compiler_options
from ..runtime import device
from ..runtime.tensors import dense, dense_rows
from ..topk.problem import Routing
from ..topk.triton_backend import select_experts
from .dispatch import MoeWeights
from .kernels import gate_logits_kernel
from .launch import MoeLaunch, launch_settings

QUANTIZE_ROWS = 8


class _Settings(NamedTuple):
    is_one_more: bool  # the shared expert runs as one more pick
    routing: Routing  # with a column for it
    launch: MoeLaunch
    fp8: torch.dtype | None  # what the gate's launch quantises x to


_settings: dict[Hashable, _Settings] = {}
_bindings = Bindings()


def fused_moe(
    x: torch.Tensor,
    w: MoeWeights,
    routing: Routing,
    padding: torch.Tensor | None,
    out: torch.Tensor,
    launch: MoeLaunch | None = None,
) -> None:
    matrices = (w.w13, w.w2, *(w.shared or ()))
    key = tuple([each.identity() for each in matrices]), bucket(len(x)), routing, launch
    if (settings := _settings.get(key)) is None:
        if len(_settings) >= MAX_BINDINGS:
            _settings.clear()
        settings = _settings[key] = _settle(x, w, routing, launch)
    is_one_more, routing, launch, fp8 = settings
    shared, x = w.shared if is_one_more else None, dense(x)
    logits, q, q_scale = gate_logits(x, w.gate, launch.gate, fp8)
    weights, ids = select_experts(logits, w.bias, routing, padding)
    fused_experts(
        q, q_scale, w.w13, w.w2, weights, ids, w.expert_map, out, launch.experts,
        activation=w.activation, w13_bias=w.w13_bias, w2_bias=w.w2_bias, shared=shared,
    )  # fmt: skip
    if w.shared and not shared:
        add_shared_expert("triton", x, w.shared, ids, w.activation, out)


def _settle(
    x: torch.Tensor, w: MoeWeights, routing: Routing, launch: MoeLaunch | None
) -> _Settings:
    is_one_more = bool(w.shared and is_one_more_expert((w.w13, w.w2), w.shared))
    if is_one_more:
        routing = replace(routing, shared_experts=1, shared_weight=1.0)
    if launch is None:
        (experts, hidden, width), known = w.w2.shape, routing.experts + routing.shared_experts
        sizes = bucket(len(x)), experts + is_one_more, known, hidden, width, routing.columns
        launch = launch_settings(device.describe(x.device), sizes, w.w13.spec, w.w2.spec)
    sorts = not (launch.experts.gemv or launch.experts.search)  # the sort's launch also quantises x
    fp8 = w.w13.data.dtype if w.w13.spec.quantizes_inputs and not sorts else None
    return _Settings(is_one_more, routing, launch, fp8)


def gate_logits(
    x: torch.Tensor, gate: torch.Tensor, tile: Launch, fp8: torch.dtype | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Return parts [T, splits, E] that add up to the logits, then x and its scales in `fp8`.

    With no `fp8`, x comes back as it is, with no scales.
    """
    (tokens, hidden), experts, gate = x.shape, gate.shape[0], dense_rows(gate)
    logits = x.new_empty((tokens, tile.splits, experts), dtype=torch.float32)
    programs, q, q_scale = tile.tiles(tokens, experts) * tile.splits, x, None
    if fp8:
        q, q_scale = torch.empty_like(x, dtype=fp8), logits.new_empty((tokens, blocks(hidden)))
        programs += math.ceil(tokens / QUANTIZE_ROWS) * blocks(hidden)
    key = x.get_device(), experts, hidden, gate.stride(0), tile, fp8, traits(x), traits(gate)
    bind, largest = functools.partial(_Gate, gate, tile, fp8), max(logits.nbytes, x.nbytes)
    _bindings.call(
        key, largest, bind, programs, x, gate, logits, q if fp8 else None, q_scale, tokens
    )
    return logits, q, q_scale


class _Gate(Bound):
    def __init__(self, gate: torch.Tensor, tile: Launch, fp8: torch.dtype | None) -> None:
        super().__init__()
        gpu = device.describe(gate.device)
        constants = conversion(gpu, fp8 or getattr(torch, gpu.fp8))
        self._native = constants["NATIVE"]
        self._kernel = self.kernel(
            gate_logits_kernel,
            gate_stride=gate.stride(0),
            EXPERTS=gate.shape[0],
            HIDDEN=gate.shape[1],
            SPLITS=tile.splits,
            BLOCK_M=tile.block_m,
            BLOCK_N=tile.block_n,
            BLOCK_K=tile.block_k,
            STAGES=tile.stages,
            QUANTIZE_ROWS=QUANTIZE_ROWS,
            **constants,
            **compiler_options(gpu, tile),
        )

    def __call__(self, programs: int, *operands: Any) -> None:
        x, gate, logits, q, q_scale, tokens = operands
        q = None if q is None else as_operand(q, self._native)
        self._kernel(programs, 1, x, gate, logits, q, q_scale, tokens)
