"""Our entry in vLLM's list of FP8 block-scale linear kernels."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, MutableMapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
import vllm.model_executor.kernels.linear as kernels
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

from ...forecast.policy import named_baseline
from ...formats.spec import BPRESHUFFLE
from ...gemm.linear.operator import LINEAR
from ...gemm.linear.problem import LinearProblem
from ...measure.timer import as_compiled
from ...planning.report import left_to_engine
from ...planning.selection import ENGINE
from ...runtime.libraries import missing
from ..discovery import attempt
from ..patches import Patch, require, set_item
from ..planner import Decision, Planner
from ..plans import PLANS, step_now
from . import (
    cache_key,
    compat,
    compile_ranges,
    linear_op,
    quantize_pass,
    stock,
    transposed_producers,
    weights,
)
from .layer_facts import is_compiled, is_resident, linear_problem, linear_refusal
from .protocols import LinearConfig

Fp8BlockLinearKernel: Any = compat.linear_class("Fp8BlockLinearKernel")


def patches(planner: Planner) -> list[Patch]:
    by_platform, by_backend = "_POSSIBLE_FP8_BLOCK_KERNELS", "_LINEAR_BACKEND_KERNEL_MAP"
    ours, platform = RocmMoeLinearKernel, current_platform._enum
    others = require(kernels, by_platform).get(platform, [])
    named = require(kernels, by_backend)
    transposed_producers.define_ops()
    ours.planner, ours.loaded = planner, weakref.WeakKeyDictionary()
    return [
        # First in the list: the public way appends, and we would never be chosen.
        set_item(kernels, by_platform, platform, [ours, *others]),
        # Or `--linear-backend` would drop us.
        *(set_item(kernels, by_backend, name, listed | {ours}) for name, listed in named.items()),
        quantize_pass.patch(),
    ]


class RocmMoeLinearKernel(Fp8BlockLinearKernel):
    """vLLM makes one for each layer. It calls the stock kernel unless it has a plan."""

    planner: ClassVar[Planner]
    loaded: ClassVar[MutableMapping[Any, Any]]  # each planned layer's kernel, a draft model's too

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.vllm_config = get_current_vllm_config()
        self.stock = stock.stock_kernel(config, RocmMoeLinearKernel)
        self.named = compat.linear_backend()
        self.problem: LinearProblem | None = None
        self.plan: str | None = None
        self.wants_transposed_scale = self.gives_up_a_range = False
        if self.quant_fp8.use_aiter and missing("aiter"):
            self.quant_fp8.use_aiter = self.stock.quant_fp8.use_aiter = False

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: LinearConfig) -> tuple[bool, str | None]:
        vllm_config = get_current_vllm_config()
        reason = attempt(cls.planner, "a linear", lambda _: linear_refusal(config, vllm_config))
        return reason is None, reason

    def process_weights_after_loading(self, layer: Any) -> None:
        """Plan the layer and lay its weight out. A reload keeps the first load's plan."""
        name, planner, config = getattr(layer, "prefix", ""), self.planner, self.vllm_config
        decision = attempt(planner, "a linear", lambda _: self._decide(layer))
        if isinstance(decision, str):
            shape = "{}x{}".format(*self.config.weight_shape)
            planner.report.layers[name] = left_to_engine("linear", shape, decision)
            self.stock.process_weights_after_loading(layer)
            return
        assert self.problem is not None
        intended, plan = decision.intended, decision.plan
        planner.report.layers[name] = decision.entry
        cache_key.traced[name] = f"{decision.key} {intended.backend} {intended.engine_layout}"
        if intended.backend == ENGINE and not intended.engine_layout:
            self.stock.process_weights_after_loading(layer)
            return

        self.plan, self.decision, self.loaded[layer] = decision.key, decision, self
        fallback = linear_op.last_resorts[self.plan] = stock.last_resort(self.stock)
        if intended.engine_layout:  # the weight and the traced quantiser are as without the plugin
            self.quant_fp8, self.use_triton = self.stock.quant_fp8, self.stock.use_triton
            convert = self.stock.process_weights_after_loading
            weights.prepare(layer, convert, plan.layout, keep_padding=True)
            if planner.started:  # a reload
                self._unwrap_if_lost()
            return
        if plan.backend == ENGINE:  # every backend failed its check
            notes = (f"runs {type(fallback).__name__}",)
            planner.report.layers[name] = replace(decision.entry, notes=notes)
        self.wants_transposed_scale = (intended.backend, intended.layout) == ("aiter", BPRESHUFFLE)
        keep_padding = bool(self.problem.keep_plain) and intended.backends == {"triton"}
        convert = super().process_weights_after_loading
        weights.prepare(layer, convert, plan.layout, keep_padding=keep_padding)
        if self.wants_transposed_scale and plan.backend == "aiter":
            transposed_producers.check_producers(planner, config, name, layer.weight)

    def _decide(self, layer: Any) -> Decision:
        self.problem = self.problem or linear_problem(self.config, layer, self.vllm_config)
        engine = stock.describe(self.stock)
        if self.named not in ("auto", "aiter"):
            engine = replace(engine, keep=named_baseline("--linear-backend", self.named))
        return self.planner.plan(LINEAR, self.problem, engine, layer.weight.device)

    def enter(self, layer: Any) -> None:
        """Offer the loaded layer to the start-up race."""
        # Only a traced linear can be fed FP8, by a norm or SiLU that vLLM has fused.
        traced = is_compiled(self.vllm_config) and ".shared_experts." not in layer.prefix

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
            if self.plan and traced and self.decision.plan.engine_layout:
                self.gives_up_a_range = compile_ranges.offer(self.plan, self.vllm_config)
            if self.plan is None:
                cache_key.traced[layer.prefix] = ENGINE

        if self.plan and is_resident(layer.weight):
            self.planner.enter(
                self.decision,
                layer.prefix,
                functools.partial(bind, self),
                forms=2 if traced else 1,
                stock=functools.partial(bind, self.stock),
                stock_on_host=(lambda *x: as_compiled(bind(self.stock, *x))) if traced else None,
                settled=settled,
            )

    def _unwrap_if_lost(self) -> None:
        """Leave no code of ours in the path of a layer whose batches are all vLLM's."""
        plan = PLANS[self.decision.key]
        if plan.engine_layout and plan.backends == {ENGINE} and not plan.contenders:
            self.plan = None

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None, **kwargs: Any
    ) -> torch.Tensor:
        if self.plan is None:
            return self.stock.apply_weights(layer, x, bias, **kwargs)
        if torch.compiler.is_compiling():
            # Trace vLLM's own quantiser, for its fusions to find. Our pass takes what they leave.
            return super().apply_weights(layer, x, bias, **kwargs)
        rows = x if x.dim() == 2 else x.flatten(0, -2)
        tokens, is_shared = rows.shape[0], self.decision.plan.engine_layout
        if is_shared and tokens and step_now(self.plan, tokens).backend == ENGINE:
            return self.stock.apply_weights(layer, x, bias, **kwargs)
        weight, scale = layer.weight, getattr(layer, weights.scale_name(layer))
        y = linear_op.linear(rows, None, weight, scale, self.config.out_dtype, self.plan, False)
        if bias is not None:
            y = (y + bias).to(self.config.out_dtype)
        return y if rows is x else y.view(*x.shape[:-1], weight.shape[0])

    def apply_block_scaled_mm(
        self, A: torch.Tensor, B: torch.Tensor, As: torch.Tensor, Bs: torch.Tensor
    ) -> torch.Tensor:
        if self.plan is None:
            return self.stock.apply_block_scaled_mm(A, B, As, Bs)
        operands = A, As, B, Bs, self.config.out_dtype, self.plan
        if self.gives_up_a_range:
            return torch.ops.rocm_moe.vllm_linear_by_range(*operands)
        return torch.ops.rocm_moe.vllm_linear(*operands, self.wants_transposed_scale)
