"""Launching our Triton MoE block: the gate, the router, and the experts with the shared one.

Up to `DECODE_TOKENS` that is four launches: `gate_logits`, which also quantises x;
`select_experts`; `gate_up_gemv`; and `down_gemv`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ..experts.kernels.operands import Ids
from ..experts.launch import LARGEST_BUCKET, bucket, chunk_tokens
from ..experts.shared import add_shared_expert, is_one_more_expert
from ..experts.triton_backend import Layer, bind_experts, largest_buffer
from ..formats.spec import blocks
from ..gemm.operands import conversion
from ..kernels.bound import Bindings, Bound, traits
from ..kernels.launch import Launch, compiler_options
from ..runtime import device
from ..runtime.tensors import dense, dense_rows
from ..topk.problem import Routing
from ..topk.triton_backend import BoundRouter
from .dispatch import LayerWeights, MoeWeights
from .kernels import gate_logits_kernel
from .launch import MoeLaunch, launch_settings

QUANTIZE_ROWS = 8
_bindings = Bindings()


def fused_moe(
    x: torch.Tensor,
    layer: MoeWeights | LayerWeights,
    routing: Routing,
    padding: torch.Tensor | None,
    out: torch.Tensor,
    launch: MoeLaunch | None = None,
) -> None:
    x, padding = dense(x), None if padding is None else padding.contiguous()
    key = layer.identity(), routing, launch, bucket(x.shape[0]), traits(x), traits(padding)

    def bind() -> Bound:
        return _Block(x, layer.views(), routing, launch)

    if (ids := _bindings.call(key, out.nbytes, bind, x, padding, out)) is not None:
        w = layer.views()
        assert w.shared
        add_shared_expert("triton", x, w.shared, ids, w.activation, out)


class _Block(Bound):
    """A block for one bucket of batch sizes. A call returns the ids, if a shared expert is left."""

    def __init__(
        self, x: torch.Tensor, w: MoeWeights, routing: Routing, launch: MoeLaunch | None
    ) -> None:
        super().__init__()
        shared = w.shared if w.shared and is_one_more_expert((w.w13, w.w2), w.shared) else None
        self._leaves_shared = bool(w.shared and not shared)
        known, (experts, hidden, width) = routing.experts + routing.shared_experts, w.w2.shape
        if shared:
            routing = replace(routing, shared_experts=1, shared_weight=1.0)
        tokens, self._top_k, all_ids = bucket(len(x)), routing.columns, known + bool(shared)
        sizes = tokens, experts + bool(shared), all_ids, hidden, width, self._top_k
        gpu = device.describe(x.device)
        launch = launch or launch_settings(gpu, sizes, w.w13.spec, w.w2.spec, w.w13.layout)
        self._chunk = max(chunk_tokens(hidden, width, self._top_k) // 16 * 16, 16)  # aligned
        longest = self._chunk if tokens == LARGEST_BUCKET else min(tokens, self._chunk)
        self.largest = largest_buffer(longest, self._top_k, experts, hidden, width) * x.itemsize

        # Where the experts sort their picks, that launch quantises x. Otherwise the gate's does.
        sorts = not (launch.experts.gemv or launch.experts.search)
        fp8 = w.w13.data.dtype if w.w13.spec.quantizes_inputs and not sorts else None
        gate = self._fixed(w.gate, dense_rows(w.gate))
        self._gate = self.part(Gate(gate, launch.gate, fp8))
        self._router = self.part(
            BoundRouter(x.device, launch.gate.splits, self._gate.stride, routing)
        )
        bias, expert_map, *biases = (
            None if tensor is None else self._fixed(tensor, dense(tensor))
            for tensor in (w.bias, w.expert_map, w.w13_bias, w.w2_bias)
        )
        layer = Layer((w.w13, w.w2), shared, (biases[0], biases[1]), w.activation)
        self._experts = self.part(bind_experts(layer, launch.experts, sizes, x, not fp8, x.dtype))
        known = experts if expert_map is None else len(expert_map)
        self.held = [bias, expert_map]
        self._id_ranges = known, experts, known if shared else None

    def _fixed(self, given: torch.Tensor, usable: torch.Tensor) -> torch.Tensor:
        self.holds_copies |= usable.data_ptr() != given.data_ptr()
        return usable

    def __call__(self, x: torch.Tensor, padding: Any, out: torch.Tensor) -> torch.Tensor | None:
        tokens, ids = x.shape[0], None
        if self._leaves_shared:
            ids = x.new_empty((tokens, self._top_k), dtype=torch.int32)
        if tokens <= self._chunk:
            self._run(x, padding, ids, out)
            return ids
        for rows in (slice(start, start + self._chunk) for start in range(0, tokens, self._chunk)):
            self._run(*(None if whole is None else whole[rows] for whole in (x, padding, ids, out)))
        return ids

    def _run(self, x: Any, padding: Any, kept_ids: Any, out: Any) -> None:
        (bias, expert_map), gate, (tokens, hidden) = self.held, self._gate, x.shape
        picks, rows, groups = tokens * self._top_k, tokens if gate.fp8 else 0, blocks(hidden)
        _owner, logits, weights, ids, q, q_scale = self.scratch(
            out,
            (tokens * gate.stride, torch.float32),
            (picks, torch.float32),
            (picks, torch.int32),
            (rows * hidden, gate.fp8),
            (rows * groups, torch.float32),
        )
        ids = ids if kept_ids is None else kept_ids
        gate(x, logits, q, q_scale)
        self._router(logits, bias, padding, weights, ids, tokens)
        x, scale = (x, (None, 0, 0)) if q is None else (q, (q_scale, groups, 1))
        self._experts(x, scale, Ids(ids, expert_map, *self._id_ranges), weights, out)


class Gate(Bound):
    """Writes fp32 parts [T, splits, E] that add up to x @ gate.T and, with `fp8`, x quantised."""

    def __init__(self, gate: torch.Tensor, tile: Launch, fp8: torch.dtype | None) -> None:
        super().__init__()
        gpu, (self._experts, hidden) = device.describe(gate.device), gate.shape
        constants = conversion(gpu, fp8 or getattr(torch, gpu.fp8))
        self.fp8 = fp8 and (fp8 if constants["NATIVE"] else torch.uint8)  # as the kernels take it
        self.stride, self._tile, self._groups = tile.splits * self._experts, tile, blocks(hidden)
        self._kernel = self.kernel(
            gate_logits_kernel,
            gate_ptr=gate,
            gate_stride=gate.stride(0),
            EXPERTS=self._experts,
            HIDDEN=hidden,
            SPLITS=tile.splits,
            BLOCK_M=tile.block_m,
            BLOCK_N=tile.block_n,
            BLOCK_K=tile.block_k,
            STAGES=tile.stages,
            QUANTIZE_ROWS=QUANTIZE_ROWS,
            **constants,
            **compiler_options(gpu, tile),
        )

    def __call__(self, x: torch.Tensor, logits: Any, q: Any, q_scale: Any) -> None:
        programs = self._tile.tiles(tokens := x.shape[0], self._experts) * self._tile.splits
        if self.fp8:
            programs += -(-tokens // QUANTIZE_ROWS) * self._groups
        self._kernel(programs, 1, x, logits, q, q_scale, tokens)
