"""Launching the norm before a block together with the block's gate."""

from __future__ import annotations

from typing import Any

import torch

from ..formats.spec import BLOCK
from ..gemm.operands import as_operand, conversion
from ..kernels.bound import Bindings, Bound, traits
from ..norm_quant.dispatch import operands_refusal
from ..norm_quant.launch import tile_rows
from ..runtime import device
from ..runtime.tensors import dense, dense_rows, launching_on
from .dispatch import Gated, MoeWeights, Norm
from .launch import SHARED_COLUMNS, norm_warps
from .norm_kernel import GATE_ROWS, GateRows, norm_gate_kernel

_NO_GATE = GateRows(None, None, None, None, 0, 0)
_bindings = Bindings()


def norm_gate(
    x: torch.Tensor, residual: torch.Tensor, norm: Norm, block: MoeWeights | None
) -> tuple[Gated, torch.Tensor]:
    """Return norm(x + residual) as the input of a `block`, and x + residual.

    x and `residual` are [T, H], and are left as they are. With no block, only the norm is run.
    """
    if reason := operands_refusal(x, residual, norm.weight):
        raise ValueError(f"the norm before a block cannot run: {reason}")
    x, residual, weight = dense(x), dense(residual), dense(norm.weight)
    (tokens, hidden), gate, experts = x.shape, _NO_GATE, 0
    gated, total = Gated(torch.empty_like(x)), torch.empty_like(x)
    if block:
        experts, gate, gated = len(block.gate), *_gate_operands(gated.normed, block)
    fp8 = None if gated.q is None else gated.q.dtype
    tensors = map(traits, (x, residual, weight, *gate[:3]))
    key = x.get_device(), hidden, *norm[1:], experts, fp8, *gate[4:], *tensors

    def bind() -> Bound:
        return _NormGate(x, norm, experts, fp8)

    if tokens:  # an idle data-parallel rank has none: HIP rejects an empty grid
        with launching_on(x.device):
            _bindings.call(key, x.nbytes, bind, x, residual, weight, gated, total, gate)
    return gated, total


def _gate_operands(normed: torch.Tensor, w: MoeWeights) -> tuple[GateRows, Gated]:
    (tokens, hidden), matrix = normed.shape, dense_rows(w.gate)
    stride = len(matrix) + SHARED_COLUMNS * (w.shared_gate is not None)
    gated = Gated(normed, normed.new_empty((tokens, stride), dtype=torch.float32))
    if w.w13.spec.quantizes_inputs:
        q_scale = normed.new_empty((tokens, hidden // BLOCK), dtype=torch.float32)
        gated = gated._replace(q=torch.empty_like(normed, dtype=w.w13.data.dtype), q_scale=q_scale)
    bias, shared = (None if row is None else dense(row) for row in (w.gate_bias, w.shared_gate))
    return GateRows(matrix, bias, shared, gated.logits, matrix.stride(0), stride), gated


class _NormGate(Bound):
    def __init__(self, x: torch.Tensor, norm: Norm, experts: int, fp8: torch.dtype | None) -> None:
        super().__init__()
        gpu, hidden = device.describe(x.device), x.shape[1]
        constants = conversion(gpu, fp8 or getattr(torch, gpu.fp8))
        self._native, self._programs = constants["NATIVE"], -(-experts // GATE_ROWS.value) + 1
        self._kernel = self.kernel(
            norm_gate_kernel,
            epsilon=float(norm.epsilon),
            OFFSET=norm.offset,
            EXPERTS=experts,
            K=hidden,
            ROWS=tile_rows(hidden),
            num_warps=norm_warps(gpu, hidden),
            **constants,
        )

    def __call__(
        self, x: Any, residual: Any, weight: Any, gated: Gated, total: Any, gate: GateRows
    ) -> None:
        q = None if gated.q is None else as_operand(gated.q, self._native)
        outputs = gated.normed, total, q, gated.q_scale
        self._kernel(len(x), self._programs, x, residual, weight, *outputs, gate)
