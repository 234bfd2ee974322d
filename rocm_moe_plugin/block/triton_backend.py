"""Launching our Triton MoE block: the gate, the router, and the experts' two GEMMs."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import torch

from ..experts.launch import bucket
from ..experts.shared import add_shared_expert, is_one_more_expert
from ..experts.triton_backend import fused_experts
from ..formats.spec import blocks
from ..gemm.operands import Constants, as_operand, conversion
from ..kernels.launch import Launch, compiler_options
from ..runtime import device
from ..runtime.tensors import dense, dense_rows
from ..topk.problem import Routing
from ..topk.triton_backend import select_experts
from .dispatch import MoeWeights
from .kernels import gate_logits_kernel
from .launch import MoeLaunch, launch_settings

QUANTIZE_ROWS = 8


def fused_moe(
    x: torch.Tensor,
    w: MoeWeights,
    routing: Routing,
    padding: torch.Tensor | None,
    out: torch.Tensor,
    launch: MoeLaunch | None = None,
) -> None:
    shared = w.shared if w.shared and is_one_more_expert((w.w13, w.w2), w.shared) else None
    if shared:
        routing = _with_shared_column(routing)
    if launch is None:
        (experts, hidden, width), known = w.w2.shape, routing.experts + routing.shared_experts
        sizes = bucket(len(x)), experts + bool(shared), known, hidden, width
        gpu = device.describe(x.device)
        launch = launch_settings(gpu, (*sizes, routing.columns), w.w13.spec, w.w2.spec)

    x = dense(x)
    sorts = not (launch.experts.gemv or launch.experts.search)  # the sort's launch also quantises x
    fp8 = w.w13.data.dtype if w.w13.spec.quantizes_inputs and not sorts else None
    logits, q, q_scale = gate_logits(x, w.gate, launch.gate, fp8)
    weights, ids = select_experts(logits, w.bias, routing, padding)
    fused_experts(
        q, q_scale, w.w13, w.w2, weights, ids, w.expert_map, out, launch.experts,
        activation=w.activation, w13_bias=w.w13_bias, w2_bias=w.w2_bias, shared=shared,
    )  # fmt: skip
    if w.shared and not shared:
        add_shared_expert("triton", x, w.shared, ids, w.activation, out)


@functools.lru_cache(maxsize=256)
def _with_shared_column(routing: Routing) -> Routing:
    return replace(routing, shared_experts=1, shared_weight=1.0)


def gate_logits(
    x: torch.Tensor, gate: torch.Tensor, tile: Launch, fp8: torch.dtype | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Return parts [T, splits, E] that add up to the logits, then x and its scales in `fp8`.

    With no `fp8`, x comes back as it is, with no scales.
    """
    (tokens, hidden), experts, gate = x.shape, len(gate), dense_rows(gate)
    constants = _gate_constants(x.device, tile, fp8)
    logits = x.new_empty((tokens, tile.splits, experts), dtype=torch.float32)
    programs, q, q_scale = tile.tiles(tokens, experts) * tile.splits, x, None
    if fp8:
        q = torch.empty_like(x, dtype=fp8)
        q_scale = logits.new_empty((tokens, blocks(hidden)))
        programs += math.ceil(tokens / QUANTIZE_ROWS) * blocks(hidden)
    gate_logits_kernel[(programs,)](
        x, gate, logits, as_operand(q, constants["NATIVE"]) if fp8 else None, q_scale, tokens,
        gate.stride(0), EXPERTS=experts, HIDDEN=hidden, **constants,
    )  # fmt: skip
    return logits, q, q_scale


@functools.cache
def _gate_constants(where: torch.device, tile: Launch, fp8: torch.dtype | None) -> Constants:
    gpu = device.describe(where)
    return {
        "SPLITS": tile.splits,
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": tile.block_k,
        "STAGES": tile.stages,
        "QUANTIZE_ROWS": QUANTIZE_ROWS,
        **conversion(gpu, fp8 or getattr(torch, gpu.fp8)),
        **compiler_options(gpu, tile),
    }
