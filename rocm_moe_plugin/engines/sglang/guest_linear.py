"""Serving the loaded FP8 linears of an SGLang that we do not know.

SGLang tells how to prepare a weight by which function its method holds. So that stays, and the
method's `apply` is wrapped.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ...forecast.releases import KEEPS_WEIGHTS, as_guest
from ...formats.block_fp8 import BlockScaleWeight
from ...gemm.linear.dispatch import run_linear
from ...gemm.linear.operator import LINEAR
from ...gemm.linear.problem import LinearProblem
from ...planning.report import Entry
from ...planning.selection import ENGINE, EngineKernel
from ...runtime.tensors import dtype_name
from ..bypass import Mixed, Seam, offer
from ..planner import Planner
from ..plans import PLANS, step_now
from ..trial import by_trial, linear_readings, unknown_argument
from . import weights
from .hooks import Wrappers
from .model_load import ModelLoad
from .server_facts import max_tokens


def wrappers(planner: Planner) -> Wrappers:
    """Return no wrapper, since only loaded layers are changed."""
    return {}


def plan_linear(load: ModelLoad, layer: Any, name: str) -> Entry | str:
    """Find a linear's layout by trial, take its calls, and offer it to the race."""
    method, own, weight = layer.quant_method, weights.block_fp8_method(layer), layer.weight
    if reason := unknown_argument(stock := method.apply, ("layer", "x", "bias")):
        return reason
    bias = None if layer.skip_bias_add else layer.bias
    problem = LinearProblem(
        n=weight.shape[0],
        k=weight.shape[1],
        fp8=dtype_name(weight.dtype),
        out_dtype=dtype_name(load.runner.model_config.dtype),
        max_tokens=max_tokens(load.runner),
        keep_plain=KEEPS_WEIGHTS,
        has_bias=bias is not None,
    )

    def bind(apply: Callable[..., Any], x: torch.Tensor, _: None) -> Callable[[], Any]:
        return functools.partial(apply, layer, x, bias)

    readings = linear_readings(problem, weight, _scale(layer), bias)
    owners = method, own, layer
    found = by_trial(LINEAR, readings, lambda *x: bind(stock, *x)(), owners, weight.device)
    if isinstance(found, str):
        return found
    kernel = weights.kernel_name(own.w8a8_block_fp8_linear)
    engine = as_guest(EngineKernel(kernel, kernel.startswith("aiter")), found.layout)
    decision = load.planner.plan(LINEAR, problem, engine, weight.device)
    if decision.race:
        method.apply = served = GuestLinear(layer, decision.key, stock)
        offer(layer, decision.key, served, Seam(method, "apply", stock))
        ours, theirs = (functools.partial(bind, each) for each in (served, stock))
        load.planner.enter(decision, name, ours, stock=theirs)
    return decision.entry


def give_back(layer: Any) -> None:
    """Leave no code of ours in a layer's path."""
    if isinstance(layer.quant_method.apply, GuestLinear):
        del layer.quant_method.apply


def give_back_losers(layers: Iterable[Any]) -> None:
    """Give back each layer that the race has left with no batch."""
    for layer in layers:
        served = layer.quant_method.apply
        if isinstance(served, GuestLinear) and PLANS[served.key].backends == {ENGINE}:
            give_back(layer)


class GuestLinear(Mixed):
    """Takes the calls that the trial has covered: 16-bit input, outside a compiled graph."""

    def __init__(self, layer: Any, key: str, stock: Callable[..., Any]) -> None:
        self.layer, self.key, self.stock = layer, key, stock

    def __call__(self, layer: Any, x: Any, bias: torch.Tensor | None = None) -> Any:
        is_plain = type(x) is torch.Tensor and x.itemsize == 2 and layer is self.layer
        if is_dynamo_compiling() or not is_plain or x.__dict__:  # a mark may mean anything
            return self.stock(layer, x, bias)
        rows = x if x.ndim == 2 else x.flatten(0, -2)
        step = step_now(self.key, rows.shape[0])
        if self.notify:
            self.notify(step.backend == ENGINE)
        if step.backend == ENGINE:
            return self.stock(layer, x, bias)
        weight = BlockScaleWeight(layer.weight.data, _scale(layer).data, PLANS[self.key].layout)
        y = run_linear(step.backend, rows, None, weight, bias, x.dtype, step.launch)
        return y if rows is x else y.view(*x.shape[:-1], y.shape[1])


def _scale(layer: Any) -> torch.Tensor:
    scale = layer._parameters.get("weight_scale_inv")
    return layer.weight_scale if scale is None else scale
