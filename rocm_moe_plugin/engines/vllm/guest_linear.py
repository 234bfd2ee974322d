"""Serving the loaded FP8 linears of a vLLM that we do not know."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from vllm.compilation.passes import inductor_pass

from ...forecast.releases import KEEPS_WEIGHTS, as_guest
from ...gemm.linear.operator import LINEAR
from ...planning.report import Entry
from ...planning.selection import EngineKernel
from ...runtime.tensors import dtype_name
from ..bypass import Seam
from ..patches import Patch, require
from ..planner import Planner
from ..trial import Reading, by_trial, linear_readings, unknown_argument
from . import cache_key, compat, linear_op, policy, quantize_pass, weights
from .layer_facts import is_resident, linear_kernel, linear_problem
from .protocols import VllmConfig
from .served_linear import ServedLinear


def patches(planner: Planner) -> list[Patch]:
    """Return the patch that moves quantisers into our op. Raises if vLLM lacks a seam."""
    require(inductor_pass, "_pass_context")
    return [quantize_pass.patch()]


def plan(planner: Planner, layer: Any, vllm_config: VllmConfig) -> Entry | str:
    """Find a linear's layout by trial, take its innermost call, and offer it to the race."""
    kernel, weight = linear_kernel(layer), layer.weight
    if not hasattr(kernel, "apply_block_scaled_mm"):
        return f"vLLM runs it on {type(kernel).__name__}, which has no block-scaled GEMM to wrap"
    if reason := unknown_argument(kernel.apply_block_scaled_mm, ("A", "B", "As", "Bs")):
        return reason
    if not is_resident(weight):
        return policy.OFFLOADED
    problem = linear_problem(kernel.config, layer, vllm_config, KEEPS_WEIGHTS)
    problem = replace(problem, fp8=dtype_name(weight.dtype))
    readings = linear_readings(problem, weight, getattr(layer, weights.scale_name(layer)))
    found = by_trial(
        LINEAR, readings, lambda x, _: kernel.apply_weights(layer, x), [kernel], weight.device
    )
    if isinstance(found, str):
        return found
    served = GuestLinear(planner, kernel, found, layer, vllm_config)
    if served.decision.race:
        kernel.apply_block_scaled_mm = served.apply_block_scaled_mm
        cache_key.traced[layer.prefix] = served.decision.key
        served.enter(layer)
    return served.decision.entry


def give_back(layer: Any) -> None:
    """Leave no code of ours in a layer's path."""
    vars(linear_kernel(layer)).pop("apply_block_scaled_mm", None)
    cache_key.traced.pop(layer.prefix, None)


class GuestLinear(ServedLinear):
    """All but the innermost call stays vLLM's, on the kernel that it has built."""

    def __init__(
        self, planner: Planner, kernel: Any, found: Reading, layer: Any, vllm_config: VllmConfig
    ) -> None:
        self.planner, self.vllm_config, self.problem = planner, vllm_config, found.problem
        self.config, self.quant_fp8 = kernel.config, kernel.quant_fp8
        self.apply_weights, self.takes_fp8 = kernel.apply_weights, kernel.apply_input_quant
        self.stock, self._layer = copy.copy(kernel), layer
        name = type(kernel).__name__
        own = EngineKernel(name, name.startswith("Aiter"), other_names=compat.other_names(name))
        engine = as_guest(own, found.layout)
        self.decision = planner.plan(LINEAR, found.problem, engine, layer.weight.device)
        self.plan = self.decision.key
        linear_op.last_resorts[self.plan] = self.stock

    def _seam(self) -> Seam:
        kernel = linear_kernel(self._layer)
        return Seam(kernel, "apply_block_scaled_mm", self.stock.apply_block_scaled_mm)

    def _unwrap_if_lost(self) -> None:
        super()._unwrap_if_lost()
        if self.plan is None:
            give_back(self._layer)
