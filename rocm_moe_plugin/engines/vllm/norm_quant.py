"""Planning the norms that feed our linears, for the compiler pass that fuses them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.platforms import current_platform

from ...forecast.fusion_rules import LINEAR_NOT_SERVED, Norm, Readers, feeding_norms
from ...norm_quant.operator import NORM_QUANT
from ...norm_quant.problem import NormQuantProblem
from ...planning.report import Entry, Report, left_to_engine
from ...planning.selection import ENGINE
from ...runtime.tensors import dtype_name
from ..discovery import Found, Planned
from ..patches import Patch, require, wrap
from ..planner import Decision, Gather, Planner
from . import cache_key, guest_norm, policy
from .layer_facts import compute_device, is_compiled, linear_kernel
from .norm_quant_pass import Feed, NormQuantPass, feeds
from .protocols import VllmConfig
from .served_linear import served_linear

_ONLY_WITH_OURS = "vLLM keeps it in the compile ranges where it keeps the linear"
_AFTER_A_FAULT = "runs the torch reference, which is slow; ROCM_MOE_NORM_QUANT=off gives vLLM's"
_TAKES_NO_FP8 = "vLLM's kernel for the linear that it feeds takes no FP8 input"


def patches(planner: Planner) -> list[Patch]:
    """Return the patch that adds our pass. The linear's is applied first, and so runs first."""
    add = require(PostGradPassManager, "add")
    feeds.clear()

    def configure(stock: Any, manager: Any, *args: Any, **kwargs: Any) -> None:
        stock(manager, *args, **kwargs)
        add(manager, NormQuantPass())

    return [wrap(PostGradPassManager, "configure", configure)]


def find(planner: Planner, model: Any, vllm_config: VllmConfig, off: str | None) -> Iterator[Found]:
    """Yield each norm that feeds a block-FP8 linear. `off` is why none is to be fused."""
    refused: dict[str, str] = {}  # by a linear's plan, why a guest left a norm before it to vLLM
    for name, module, readers in feeding_norms(model):
        linears: list[Any] = [model.get_submodule(linear) for linear in readers.linears]
        if any(hasattr(linear_kernel(each), "apply_block_scaled_mm") for each in linears):
            facts = planner, vllm_config, name, module, readers, linears, off, refused
            plan = functools.partial(_plan, *facts)
            undo = functools.partial(_note_refusal, refused, linears)
            yield Found(NORM_QUANT.name, name, "norm", plan, undo)


def _note_refusal(refused: dict[str, str], linears: list[Any], reason: str) -> None:
    for served in filter(None, map(served_linear, linears)):
        refused.setdefault(served.decision.key, reason)


def _plan(
    planner: Planner,
    vllm_config: VllmConfig,
    name: str,
    module: Any,
    readers: Readers,
    linears: list[Any],
    off: str | None,
    refused: dict[str, str],
    gather: Gather,
) -> Planned | Entry | str:
    kernels = list(filter(None, map(linear_kernel, linears)))
    ours = map(served_linear, linears) if planner.is_guest else kernels
    config = kernels[0].config
    served: list[Any] = [kernel for kernel in ours if getattr(kernel, "plan", None)]
    problem = NormQuantProblem(
        hidden=config.weight_shape[1],
        n=config.weight_shape[0],
        fp8=dtype_name(current_platform.fp8_dtype()),
        dtype=dtype_name(vllm_config.model_config.dtype),
        has_residual=readers.has_residual,
        max_tokens=vllm_config.scheduler_config.max_num_batched_tokens,
    )
    where = compute_device(linears[0].weight.device)
    passes = vllm_config.compilation_config.pass_config
    engine = (
        off
        or _graph_refusal(vllm_config)
        or policy.norm_kernel(
            _describe(module, problem, readers),
            feeds_ours=bool(served),
            aiter=not planner.host(where).aiter_off,
            fuse_norm_quant=passes.fuse_norm_quant,
            fuse_allreduce_rms=passes.fuse_allreduce_rms,
        )
    )
    if isinstance(engine, str):
        return left_to_engine(NORM_QUANT.name, str(problem), engine)
    decision = planner.plan(NORM_QUANT, problem, engine, where, gather)
    fed = _FedLinears(planner.report, name, served)
    if not planner.is_guest or decision.intended.backend == ENGINE:
        return _feed(name, decision, problem, served), fed
    if decision.plan.backend == ENGINE:  # ours failed its check
        return "; ".join(decision.entry.remarks())
    if not all(kernel.takes_fp8 for kernel in served):
        return _TAKES_NO_FP8
    generic = bool(passes.fuse_norm_quant)
    if reason := guest_norm.feeding_refusal(module, problem, with_generic=generic):
        return reason
    feed = functools.partial(_feed, name, decision, problem, takes_generic=generic)
    return decision.entry, _ProvedNorm(fed, feed, refused)


class _FedLinears(NamedTuple):
    """The linears behind a norm. Our pass takes the norm only in graphs that have our op."""

    report: Report
    name: str
    kernels: list[Any]

    def attach(self) -> None:
        """Bring the norm's entry into line with the linears' race."""
        entry, ours = self.report.layers[self.name], [k for k in self.kernels if k.plan]
        if not ours:
            entry = left_to_engine(entry.operator, entry.shape, LINEAR_NOT_SERVED)
        elif entry.backend != ENGINE and all(kernel.gives_up_a_range for kernel in ours):
            entry = replace(entry, notes=(*entry.notes, _ONLY_WITH_OURS))
        self.report.layers[self.name] = entry


class _ProvedNorm(NamedTuple):
    """A norm that a guest has tried. The pass hears of it only once every rank has agreed."""

    fed: _FedLinears
    feed: Callable[[list[Any]], Entry]
    refused: dict[str, str]

    def attach(self) -> None:
        """Feed its linears, unless a refused norm has one with the same plan.

        The pass knows a linear only by its plan, so it would take that norm too.
        """
        layers, ours = self.fed.report.layers, [k for k in self.fed.kernels if k.plan]
        if reasons := [self.refused[k.plan] for k in ours if k.plan in self.refused]:
            reason = f"a norm before a linear of the same shape is left to vLLM: {reasons[0]}"
            shape = layers[self.fed.name].shape
            layers[self.fed.name] = left_to_engine(NORM_QUANT.name, shape, reason)
        else:
            self.feed(ours)
            self.fed.attach()


def _graph_refusal(vllm_config: VllmConfig) -> str | None:
    """Return why our pass would find no norm in a graph, or None."""
    compilation = vllm_config.compilation_config
    if not is_compiled(vllm_config):
        return policy.NOT_COMPILED
    if not compilation.ir_enable_torch_wrap:
        return "vLLM does not trace its norms as IR ops"
    if not compilation.is_custom_op_enabled("quant_fp8"):
        return policy.INDUCTOR_QUANTIZES
    return None


def _describe(module: Any, problem: NormQuantProblem, readers: Readers) -> Norm:
    kind = type(module).__name__
    if kind != "RMSNorm" or module.variance_size_override or not module.has_weight:
        return Norm(problem, readers, None, kind, problem.dtype)
    return Norm(problem, readers, module.variance_epsilon, None, dtype_name(module.weight.dtype))


def _feed(
    name: str,
    decision: Decision,
    problem: NormQuantProblem,
    kernels: Any,
    *,
    takes_generic: bool = True,
) -> Entry:
    """Tell the pass which linears a planned norm feeds, and return the norm's entry."""
    if decision.intended.backend == ENGINE:
        return decision.entry
    for kernel in kernels:  # in the layout that the linear was raced on
        column_major = kernel.wants_transposed_scale or kernel.quant_fp8.column_major_scales
        feeds[kernel.plan] = Feed(decision.key, problem, bool(column_major), takes_generic)
    cache_key.traced[name] = decision.key
    if decision.plan.backend == ENGINE:
        return replace(decision.entry, notes=(_AFTER_A_FAULT,))
    return decision.entry
