"""Serving a norm together with the quantising of its result, for the linear that it feeds.

The norm still returns its bf16 result, and the FP8 form rides on that tensor. So the model's code
between the two, and any other reader, needs to know nothing of it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.layers import layernorm
from sglang.srt.layers.layernorm import RMSNorm
from torch.compiler import is_dynamo_compiling

from ...forecast.fusion_rules import Norm, Readers, feeding_norms
from ...norm_quant.dispatch import operands_refusal, run_norm_quant
from ...norm_quant.operator import NORM_QUANT
from ...norm_quant.problem import NormQuantProblem
from ...planning.report import left_to_engine
from ...planning.selection import ENGINE
from ...runtime.tensors import dtype_name
from ..bypass import Mixed, Seam, offer
from ..discovery import Found, Planned
from ..planner import Gather, Planner
from ..plans import PLANS, step_now
from . import compat, linear_op, policy
from .hooks import Wrappers
from .protocols import Runner
from .server_facts import architecture, compute_device, max_tokens
from .weights import block_fp8_method

_OTHER_ARITHMETIC = (
    *("cast_x_before_out_mul", "fp32_residual", "override_orig_dtype"),
    "variance_size_override",
    *(("x_pad_to_multiple",) if compat.read(layernorm, "_use_aiter") else ()),
)


def wrappers(planner: Planner) -> Wrappers:
    """Return no wrapper, since only loaded layers are changed."""
    return {}


def find(planner: Planner, runner: Runner, off: str | None) -> Iterator[Found]:
    """Yield each norm that feeds an FP8 linear. `off` is why none is to be fused."""
    for name, module, readers in () if runner.is_draft_worker else feeding_norms(runner.model):
        if block_fp8_method(runner.model.get_submodule(readers.linears[0])):
            plan = functools.partial(_plan, planner, runner, name, readers, off)
            yield Found(NORM_QUANT.name, name, type(module).__name__, plan)


def _plan(
    planner: Planner, runner: Runner, name: str, readers: Readers, off: str | None, _: Gather
) -> Planned:
    module, linear = map(runner.model.get_submodule, (name, readers.linears[0]))
    where = compute_device(runner)
    problem = NormQuantProblem(
        hidden=linear.weight.shape[1],
        n=linear.weight.shape[0],
        fp8=dtype_name(linear.weight.dtype),
        dtype=dtype_name(runner.model_config.dtype),
        has_residual=readers.has_residual,
        max_tokens=max_tokens(runner),
    )
    engine = off or policy.norm_kernel(
        _describe(module, problem, readers),
        architecture(runner),
        planner.host(where),
        feeds_ours=hasattr(linear, "rocm_moe_decision"),
    )
    if isinstance(engine, str):
        return left_to_engine(NORM_QUANT.name, str(problem), engine), None
    decision = planner.plan(NORM_QUANT, problem, engine, where)
    if not decision.race and decision.plan.backends == {ENGINE}:
        return decision.entry, None
    served = ServedNorm(module, linear, problem, decision.key)
    linear.rocm_moe_norm = decision.key
    planner.enter(decision, name, served.bind, stock=functools.partial(served.bind, stock=True))
    return decision.entry, served


def _describe(module: Any, problem: NormQuantProblem, readers: Readers) -> Norm:
    if type(module) is not RMSNorm or any(compat.read(module, n) for n in _OTHER_ARITHMETIC):
        return Norm(problem, readers, None, type(module).__name__, problem.dtype)
    return Norm(problem, readers, module.variance_epsilon, None, dtype_name(module.weight.dtype))


class ServedNorm(Mixed):
    """Sends each call to our kernel or to SGLang's norm, by its batch size."""

    def __init__(self, norm: Any, linear: Any, problem: NormQuantProblem, key: str) -> None:
        self.norm, self.linear, self.problem, self.key = norm, linear, problem, key
        self.stock, self.fp8 = norm.forward, getattr(torch, problem.fp8)
        self.column_major = linear_op.reads_scales_by_column(linear.rocm_moe_decision.plan)

    def attach(self) -> Any:
        """Take the norm's calls, unless no batch is ours. Returns its linear, if it did."""
        if PLANS[self.key].backends == {ENGINE}:
            return None
        self.norm.forward = self.forward
        offer(self.norm, self.key, self, Seam(self.norm, "forward", self.stock))
        return self.linear

    def forward(
        self, x: torch.Tensor, residual: torch.Tensor | None = None, *rest: Any, **options: Any
    ) -> Any:
        """Return what `RMSNorm.forward` does: the result, and the new residual if there is one."""
        if is_dynamo_compiling():
            return self.stock(x, residual, *rest, **options)
        backend = step_now(self.key, x.shape[0]).backend
        if self.notify:
            self.notify(backend == ENGINE)
        if backend == ENGINE:
            return self.stock(x, residual, *rest, **options)
        asks_for_more = any(value is not None for value in (*rest, *options.values()))
        if asks_for_more or operands_refusal(x, residual, weight := self.norm.weight):
            return self.stock(x, residual, *rest, **options)
        operands = x, residual, weight.data, self.norm.variance_epsilon, self.fp8
        out = run_norm_quant(backend, *operands, column_major=self.column_major, keep_normed=True)
        assert out.normed is not None
        normed = linear_op.with_fp8_form(out.normed, out.q, out.scale)
        return normed if residual is None else (normed, out.residual)

    def bind(
        self, x: torch.Tensor, residual: torch.Tensor | None, *, stock: bool = False
    ) -> Callable[[], torch.Tensor]:
        """Return a call for the race: the norm and its linear, which may quantise for itself."""
        bias = None if self.linear.skip_bias_add else self.linear.bias
        norm = self.stock if stock else self.forward

        def call() -> torch.Tensor:
            normed = norm(x) if residual is None else norm(x, residual)[0]
            return self.linear.quant_method.apply(self.linear, normed, bias)

        return call
