"""A planned linear's innermost call, and its entry in the race."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ...gemm.linear.problem import LinearProblem
from ...measure.timer import as_compiled
from ...planning.selection import ENGINE
from ..bypass import Mixed, Seam, offer
from ..planner import Decision, Planner
from ..plans import PLANS, step_now
from . import cache_key, compile_ranges, weights
from .layer_facts import is_compiled, is_resident, linear_kernel
from .protocols import LinearConfig, VllmConfig


class ServedLinear(Mixed):
    """Our op in place of a kernel's `apply_block_scaled_mm`. A subclass has `apply_weights`."""

    planner: Planner
    vllm_config: VllmConfig
    config: LinearConfig
    quant_fp8: Any
    stock: Any  # vLLM's own kernel for the layer
    decision: Decision
    problem: LinearProblem | None = None
    plan: str | None = None  # its key, unless every batch is vLLM's
    takes_fp8 = True  # vLLM quantises the input before the innermost call
    _is_shared = True  # vLLM has laid out the weight, so `stock` can take any call
    wants_transposed_scale = gives_up_a_range = False

    def enter(self, layer: Any) -> None:
        """Offer the loaded layer to the start-up race."""
        # Only a traced linear can be fed FP8, by a norm or SiLU that vLLM has fused.
        name = layer.prefix
        traced = is_compiled(self.vllm_config) and ".shared_experts." not in name

        def bind(kernel: Any, x: torch.Tensor, x_scale: torch.Tensor | None) -> Callable[[], Any]:
            weight, scale = layer.weight, getattr(layer, weights.scale_name(layer))
            if x_scale is not None and self.quant_fp8.column_major_scales:
                x_scale = x_scale.T.contiguous().T
            if kernel is self and traced:
                options = self.config.out_dtype, self.decision.key, False
                op = torch.ops.rocm_moe.vllm_linear.default
                return functools.partial(op, x, x_scale, weight, scale, *options)
            if x_scale is None:
                return functools.partial(kernel.apply_weights, layer, x)
            return functools.partial(kernel.apply_block_scaled_mm, x, weight, x_scale, scale)

        def settled() -> None:
            self._unwrap_if_lost()
            if self.plan and traced and self.takes_fp8 and self.decision.plan.engine_layout:
                self.gives_up_a_range = compile_ranges.offer(self.plan, name, self.vllm_config)
            if self.plan is None:
                cache_key.traced[name] = ENGINE
            elif self._is_shared:
                offer(layer, self.plan, self, self._seam())

        if self.plan and is_resident(layer.weight):
            self.planner.enter(
                self.decision,
                name,
                functools.partial(bind, self),
                forms=2 if traced and self.takes_fp8 else 1,
                stock=functools.partial(bind, self.stock),
                stock_on_host=(lambda *x: as_compiled(bind(self.stock, *x))) if traced else None,
                settled=settled,
            )

    def _seam(self) -> Seam:
        """Return where an eager call comes to us."""
        return Seam(self, "apply_weights", self.stock.apply_weights)

    def _unwrap_if_lost(self) -> None:
        """Leave no code of ours in the path of a layer whose batches are all vLLM's."""
        plan = PLANS[self.decision.key]
        if plan.engine_layout and plan.backends == {ENGINE} and not plan.contenders:
            self.plan = None

    def apply_block_scaled_mm(
        self, A: torch.Tensor, B: torch.Tensor, As: torch.Tensor, Bs: torch.Tensor
    ) -> torch.Tensor:
        if self.plan is None:
            return self.stock.apply_block_scaled_mm(A, B, As, Bs)
        is_traced = is_dynamo_compiling()
        is_vllms = (
            not is_traced and step_now(self.plan, A.shape[0], self.takes_fp8).backend == ENGINE
        )
        if not is_traced and self.notify:
            self.notify(is_vllms)
        if is_vllms and self._is_shared:
            return self.stock.apply_block_scaled_mm(A, B, As, Bs)
        operands = A, As if self.takes_fp8 else None, B, Bs, self.config.out_dtype, self.plan
        if self.gives_up_a_range and is_traced:
            return torch.ops.rocm_moe.vllm_linear_by_range(*operands)
        return torch.ops.rocm_moe.vllm_linear(*operands, self.wants_transposed_scale)


def served_linear(layer: Any) -> ServedLinear | None:
    """Return what serves a layer's calls, if the plugin has planned it."""
    kernel = linear_kernel(layer)
    served = getattr(getattr(kernel, "apply_block_scaled_mm", None), "__self__", None)
    return served if isinstance(served, ServedLinear) and served.plan else None
