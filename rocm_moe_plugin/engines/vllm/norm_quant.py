"""Planning the norms that feed our linears, for the compiler pass that fuses them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.platforms import current_platform

from ...norm.backends import shape_refusal
from ...norm.operator import NORM_QUANT
from ...norm.problem import NormQuantProblem
from ...report import Entry, left_to_engine
from ...selection import ENGINE, EngineKernel
from ...tensors import dtype_name
from ..norm_readers import LINEAR_NOT_SERVED, FeedingNorm, feeding_norms
from ..patches import Patch, require, wrap
from ..planner import Planner
from . import cache_key
from .layer_facts import compute_device, is_compiled, linear_kernel
from .norm_quant_pass import Feed, NormQuantPass, feeds

_FUSED_EPSILONS = (1e-5, 1e-6)  # vLLM has patterns for these alone
_AFTER_A_FAULT = "runs the torch reference, which is slow; ROCM_MOE_NORM_QUANT=off gives vLLM's"


def patches(planner: Planner) -> list[Patch]:
    """Return the patch that adds our pass. The linear's is applied first, and so runs first."""
    add = require(PostGradPassManager, "add")
    feeds.clear()

    def configure(stock: Any, manager: Any, *args: Any, **kwargs: Any) -> None:
        stock(manager, *args, **kwargs)
        add(manager, NormQuantPass())

    return [wrap(PostGradPassManager, "configure", configure)]


def plan_norms(planner: Planner, model: torch.nn.Module, vllm_config: Any, off: str | None) -> None:
    """Plan and report each norm that feeds an FP8 linear. `off` is why none is to be fused."""
    for norm in feeding_norms(model):
        if not (kernels := list(filter(None, map(linear_kernel, norm.linears)))):
            continue
        config, served = kernels[0].config, [k for k in kernels if getattr(k, "plan", None)]
        problem = NormQuantProblem(
            hidden=config.weight_shape[1],
            n=config.weight_shape[0],
            fp8=dtype_name(current_platform.fp8_dtype()),
            dtype=dtype_name(vllm_config.model_config.dtype),
            has_residual=norm.has_residual,
            max_tokens=vllm_config.scheduler_config.max_num_batched_tokens,
        )
        aiter = not planner.host(compute_device(norm.linears[0].weight.device)).aiter_off
        reason = off or _vllm_refusal(norm, vllm_config, aiter) or _norm_refusal(norm, problem)
        if reason or not served:
            entry = left_to_engine(NORM_QUANT.name, str(problem), reason or LINEAR_NOT_SERVED)
        else:
            entry = _plan(planner, norm, problem, served)
        planner.report.layers[norm.name] = entry


def _vllm_refusal(norm: FeedingNorm, vllm_config: Any, aiter: bool) -> str | None:
    """Return why our pass would not find this norm in a graph, or None."""
    compilation = vllm_config.compilation_config
    passes = compilation.pass_config
    if not is_compiled(vllm_config):
        return "vLLM does not compile this model"
    if not getattr(compilation, "ir_enable_torch_wrap", False):
        return "vLLM does not trace its norms as IR ops"
    if not compilation.is_custom_op_enabled("quant_fp8"):
        return "Inductor compiles the norm and the quantiser together"
    if passes.fuse_allreduce_rms and norm.has_residual:
        return "vLLM fuses it with the all-reduce (fuse_allreduce_rms)"
    has_pattern = getattr(norm.module, "variance_epsilon", None) in _FUSED_EPSILONS
    if aiter and passes.fuse_norm_quant and has_pattern and not norm.has_other_readers:
        return "vLLM fuses it with aiter's quantiser (fuse_norm_quant)"
    return None


def _norm_refusal(norm: FeedingNorm, problem: NormQuantProblem) -> str | None:
    module = norm.module
    if type(module).__name__ != "RMSNorm" or module.variance_size_override or not module.has_weight:
        return f"this {type(module).__name__} is not a plain RMSNorm"
    if (dtype := dtype_name(module.weight.dtype)) != problem.dtype:
        return f"its weight is {dtype}, not {problem.dtype}"
    return shape_refusal(problem.hidden, problem.dtype)


def _plan(planner: Planner, norm: FeedingNorm, problem: NormQuantProblem, kernels: Any) -> Entry:
    where = compute_device(norm.module.weight.device)
    # There is no race: Inductor's norm, which ours replaces, exists only inside a graph.
    engine = EngineKernel("vLLM's norm", is_aiter=not planner.host(where).aiter_off)
    decision = planner.plan(NORM_QUANT, problem, engine, where)
    if decision.intended.backend == ENGINE:
        return decision.entry
    for kernel in kernels:  # in the layout that the linear was raced on
        column_major = kernel.wants_transposed_scale or kernel.quant_fp8.column_major_scales
        feeds[kernel.plan] = Feed(decision.key, problem, bool(column_major))
    cache_key.traced[norm.name] = decision.key
    if decision.plan.backend == ENGINE:
        return replace(decision.entry, notes=(_AFTER_A_FAULT,))
    return decision.entry
