"""Our entry in vLLM's list of FP8 block-scale linear kernels."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
import vllm.model_executor.kernels.linear as kernels
from torch.compiler import is_dynamo_compiling
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

from ...forecast.policy import named_baseline
from ...formats.spec import BPRESHUFFLE
from ...gemm.linear.operator import LINEAR
from ...planning.report import left_to_engine
from ...planning.selection import ENGINE
from ...runtime.libraries import missing
from ..discovery import attempt
from ..patches import Patch, require, set_item
from ..planner import Decision, Planner
from ..plans import step_now
from . import (
    cache_key,
    compat,
    linear_op,
    quantize_pass,
    stock,
    transposed_producers,
    weights,
)
from .layer_facts import linear_problem, linear_refusal
from .protocols import LinearConfig
from .served_linear import ServedLinear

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


class RocmMoeLinearKernel(ServedLinear, Fp8BlockLinearKernel):
    """vLLM makes one for each layer. It calls the stock kernel unless it has a plan."""

    loaded: ClassVar[MutableMapping[Any, Any]]  # each planned layer's kernel, a draft model's too

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.vllm_config = get_current_vllm_config()
        self.stock = stock.stock_kernel(config, RocmMoeLinearKernel)
        self.named = compat.linear_backend()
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
        self._is_shared = plan.engine_layout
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

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self.plan is None:
            return self.stock.apply_weights(layer, x, bias)
        if is_dynamo_compiling():
            # Trace vLLM's own quantiser, for its fusions to find. Our pass takes what they leave.
            return super().apply_weights(layer, x, bias)
        rows = x if x.ndim == 2 else x.flatten(0, -2)
        tokens = rows.shape[0]
        is_vllms = tokens > 0 and step_now(self.plan, tokens).backend == ENGINE
        if self.notify:
            self.notify(is_vllms)
        if is_vllms and self._is_shared:
            return self.stock.apply_weights(layer, x, bias)
        weight, scale = layer.weight, getattr(layer, weights.scale_name(layer))
        y = linear_op.linear(rows, None, weight, scale, self.config.out_dtype, self.plan, False)
        if bias is not None:
            y = (y + bias).to(self.config.out_dtype)
        return y if rows is x else y.view(*x.shape[:-1], weight.shape[0])
