"""Launching our Triton MoE block: the gate, the router, and the experts with the shared one.

For a few tokens that is three launches: `gate_logits`, which also quantises x; `gate_up_gemv`,
which also routes; and `down_gemv`. `norm.norm_gate` can take the place of the first, and
so can an engine's own gate.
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
from ..topk.kernels import Router
from ..topk.problem import Routing
from ..topk.triton_backend import BoundRouter, router_constants
from .dispatch import Gated, LayerWeights, MoeWeights
from .kernels import GateTile, gate_logits_kernel
from .launch import SHARED_COLUMNS, MoeLaunch, launch_settings
from .torch_backend import shared_weights

QUANTIZE_ROWS = 8
_bindings = Bindings()


def fused_moe(
    x: torch.Tensor,
    gate_input: torch.Tensor,
    layer: MoeWeights | LayerWeights,
    routing: Routing,
    padding: torch.Tensor | None,
    out: torch.Tensor,
    launch: MoeLaunch | None = None,
    gated: Gated | None = None,
    logits: torch.Tensor | None = None,
) -> None:
    own_input = None if gate_input is x else dense(gate_input)
    x, padding = dense(x), None if padding is None else padding.contiguous()
    gate_input, inputs = x if own_input is None else own_input, (x, own_input, padding)
    key = layer.identity(), routing, launch, not gated, bucket(x.shape[0]), *map(traits, inputs)
    if logits is not None:  # they may be some columns of a wider GEMM's result
        gate_input = logits = dense_rows(logits)
        key += logits.stride(0), traits(logits), traits(out)

    def bind() -> Bound:
        return _Block(x, layer.views(), routing, launch, gated, logits)

    ids = _bindings.call(key, out.nbytes, bind, x, gated or gate_input, padding, out)
    if ids is not None:
        w = layer.views()
        assert w.shared
        add_shared_expert("triton", x, w.shared, shared_weights(x, w), ids, w.activation, out)


class _Block(Bound):
    """A block for one bucket of batch sizes. A call returns the ids, if a shared expert is left."""

    def __init__(
        self,
        x: torch.Tensor,
        w: MoeWeights,
        routing: Routing,
        launch: MoeLaunch | None,
        gated: Gated | None,
        logits: torch.Tensor | None,
    ) -> None:
        super().__init__()
        self._takes_logits = logits is not None  # as each call's `gate_input`
        shared = w.shared if w.shared and is_one_more_expert((w.w13, w.w2), w.shared) else None
        self._leaves_shared = bool(w.shared and not shared)
        known, (experts, hidden, width) = routing.experts + routing.shared_experts, w.w2.shape
        assert x.shape[1] == hidden >= w.gate.shape[1], (x.shape, w.w2.shape, w.gate.shape)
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
        sorts = not (launch.experts.gemv or launch.experts.search or gated)
        by_experts = sorts or self._takes_logits
        fp8 = w.w13.data.dtype if w.w13.spec.quantizes_inputs and not by_experts else None
        bias, expert_map, *biases = map(self._dense, (w.bias, w.expert_map, w.w13_bias, w.w2_bias))
        shared_gate = self._dense(w.shared_gate) if routing.shared_experts else None
        if gated or self._takes_logits:
            assert gated or shared_gate is None, "the given logits have no column for it"
            logits = gated.logits if gated else logits
            assert logits is not None
            self._gate, parts, stride = None, 1, logits.stride(0)
        else:
            gate, gate_bias = self._fixed(w.gate, dense_rows(w.gate)), self._dense(w.gate_bias)
            self._gate = self.part(Gate(gate, launch.gate, fp8, hidden, gate_bias, shared_gate))
            parts, stride = launch.gate.splits, self._gate.stride
        constants = router_constants(routing, parts, gated=shared_gate is not None)
        self._router = None if launch.routes_inside else self.part(BoundRouter(x.device, constants))
        self._numbers = stride, routing.scale, routing.shared_weight
        layer = Layer((w.w13, w.w2), shared, (biases[0], biases[1]), w.activation)
        inputs = x, not fp8, x.dtype, None if self._router else constants
        self._experts = self.part(bind_experts(layer, launch.experts, sizes, *inputs))
        known = experts if expert_map is None else len(expert_map)
        self.held = [expert_map, bias, self._dense(w.expert_scale)]
        self._id_ranges = known, experts, known if shared else None

    def _fixed(self, given: torch.Tensor, usable: torch.Tensor) -> torch.Tensor:
        self.holds_copies |= usable.data_ptr() != given.data_ptr()
        return usable

    def _dense(self, given: torch.Tensor | None) -> torch.Tensor | None:
        return None if given is None else self._fixed(given, dense(given))

    def __call__(self, x: Any, gate_input: Any, padding: Any, out: Any) -> torch.Tensor | None:
        tokens, ids = x.shape[0], None
        if self._leaves_shared:
            ids = x.new_empty((tokens, self._top_k), dtype=torch.int32)
        if tokens <= self._chunk:
            self._run(x, gate_input, padding, ids, out)
            return ids
        for rows in (slice(start, start + self._chunk) for start in range(0, tokens, self._chunk)):
            tensors = x, gate_input, padding, ids, out
            self._run(*(None if whole is None else whole[rows] for whole in tensors))
        return ids

    def _run(self, x: Any, gate_input: Any, padding: Any, kept_ids: Any, out: Any) -> None:
        (expert_map, bias, expert_scale), gate, (tokens, hidden) = self.held, self._gate, x.shape
        picks, groups = tokens * self._top_k, blocks(hidden)
        buffers: list[tuple[int, Any]] = [(picks, torch.float32), (picks, torch.int32)]
        if gate:
            rows = tokens if gate.fp8 else 0
            buffers += (tokens * gate.stride, torch.float32), (rows * hidden, gate.fp8)
            buffers.append((rows * groups, torch.float32))
        _owner, weights, ids, *of_the_gate = self.scratch(out, *buffers)
        ids = ids if kept_ids is None else kept_ids
        if self._takes_logits:
            of_the_gate = [gate_input, None, None]
        logits, q, q_scale = of_the_gate or gate_input[1:]
        if gate:
            gate(x, gate_input, logits, q, q_scale)
        x, scale = (x, (None, 0, 0)) if q is None else (q, (q_scale, groups, 1))
        router = Router(logits, bias, expert_scale, weights, ids, *self._numbers)
        operands = x, scale, Ids(ids, expert_map, *self._id_ranges), weights, out
        if self._router:
            self._router(router, padding, tokens)
            self._experts(*operands)
        else:
            self._experts(*operands, router, padding)


class Gate(Bound):
    """Writes the logits as fp32 parts, `stride` values for a token, and with `fp8`, x quantised."""

    def __init__(
        self,
        gate: torch.Tensor,
        tile: Launch,
        fp8: torch.dtype | None,
        hidden: int,
        bias: torch.Tensor | None = None,
        shared_gate: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        gpu, (experts, k), is_gated = (
            device.describe(gate.device),
            gate.shape,
            shared_gate is not None,
        )
        constants = conversion(gpu, fp8 or getattr(torch, gpu.fp8))
        self.fp8 = fp8 and (fp8 if constants["NATIVE"] else torch.uint8)  # as the kernels take it
        self.stride = tile.splits * experts + SHARED_COLUMNS * is_gated
        self._tile, self._groups = tile, blocks(hidden)
        self._columns = experts + tile.block_n * is_gated  # the shared gate has a tile to itself
        self._kernel = self.kernel(
            gate_logits_kernel,
            gate_ptr=gate,
            bias_ptr=bias,
            shared_gate_ptr=shared_gate,
            gate_stride=gate.stride(0),
            EXPERTS=experts,
            HIDDEN=hidden,
            K=k,
            LOGITS_STRIDE=self.stride,
            QUANTIZE_ROWS=QUANTIZE_ROWS,
            T=GateTile(tile.splits, tile.block_m, tile.block_n, tile.block_k, tile.stages),
            **constants,
            **compiler_options(gpu, tile),
        )

    def __call__(self, x: Any, gate_input: Any, logits: Any, q: Any, q_scale: Any) -> None:
        programs = self._tile.tiles(tokens := x.shape[0], self._columns) * self._tile.splits
        if self.fp8:
            programs += -(-tokens // QUANTIZE_ROWS) * self._groups
        self._kernel(programs, 1, x, gate_input, logits, q, q_scale, tokens)
