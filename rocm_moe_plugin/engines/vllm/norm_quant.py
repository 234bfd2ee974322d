"""Planning the norms that feed our linears, for the compiler pass that fuses them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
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
from . import cache_key, policy
from .layer_facts import compute_device, is_compiled, linear_kernel
from .norm_quant_pass import Feed, NormQuantPass, feeds
from .protocols import VllmConfig

_ONLY_WITH_OURS = "vLLM keeps it in the compile ranges where it keeps the linear"
_AFTER_A_FAULT = "runs the torch reference, which is slow; ROCM_MOE_NORM_QUANT=off gives vLLM's"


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
    for name, module, readers in feeding_norms(model):
        linears: list[Any] = [model.get_submodule(linear) for linear in readers.linears]
        if any(hasattr(linear_kernel(each), "apply_block_scaled_mm") for each in linears):
            facts = planner, vllm_config, name, module, readers, linears, off
            yield Found(NORM_QUANT.name, name, "norm", functools.partial(_plan, *facts))


def _plan(
    planner: Planner,
    vllm_config: VllmConfig,
    name: str,
    module: Any,
    readers: Readers,
    linears: list[Any],
    off: str | None,
    gather: Gather,
) -> Planned | Entry:
    kernels = list(filter(None, map(linear_kernel, linears)))
    config, served = kernels[0].config, [k for k in kernels if getattr(k, "plan", None)]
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
    entry = _feed(name, planner.plan(NORM_QUANT, problem, engine, where, gather), problem, served)
    return entry, _FedLinears(planner.report, name, served)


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


def _feed(name: str, decision: Decision, problem: NormQuantProblem, kernels: Any) -> Entry:
    """Tell the pass which linears a planned norm feeds, and return the norm's entry."""
    if decision.intended.backend == ENGINE:
        return decision.entry
    for kernel in kernels:  # in the layout that the linear was raced on
        column_major = kernel.wants_transposed_scale or kernel.quant_fp8.column_major_scales
        feeds[kernel.plan] = Feed(decision.key, problem, bool(column_major))
    cache_key.traced[name] = decision.key
    if decision.plan.backend == ENGINE:
        return replace(decision.entry, notes=(_AFTER_A_FAULT,))
    return decision.entry
