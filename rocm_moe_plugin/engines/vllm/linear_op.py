"""The custom op that compiled graphs call for a linear.

A graph holds only the key of a plan. Which kernel that means, for this M and after this start's
self-check, is looked up on every call, so a cached graph is right for any outcome.
"""

from __future__ import annotations

from typing import Any

import torch

from ...formats.block_fp8 import BlockScaleWeight
from ...gemm.linear.dispatch import run_linear
from ...planning.selection import ENGINE
from ..plans import PLANS, step_now
from . import compile_ranges
from .custom_ops import define_op

last_resorts: dict[str, Any] = {}  # by plan, vLLM's kernel for the steps that are the engine's


def linear(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    out_dtype: torch.dtype,
    plan: str,
    wants_transposed_scale: bool,  # a hint to the compiler pass; any layout gives the same answer
) -> torch.Tensor:
    m = x.shape[0]
    step = step_now(plan, m, x_scale is not None)
    if m and step.backend == ENGINE:
        kernel = last_resorts[plan]
        if x_scale is None:
            x, x_scale = _input_for(kernel, x)
        elif not kernel.quant_fp8.column_major_scales:
            x_scale = x_scale.contiguous()
        elif x_scale.stride() != (1, m):  # even idle transposes cost the host microseconds
            x_scale = x_scale.T.contiguous().T
        y = kernel.apply_block_scaled_mm(x, weight, x_scale, weight_scale)
        return y if y.dtype is out_dtype else y.to(out_dtype)
    if m and step.backend == "sgl_kernel" and x_scale is None:
        x, x_scale = _input_for(last_resorts[plan], x)
    prepared = BlockScaleWeight(weight, weight_scale, PLANS[plan].layout)
    return run_linear(step.backend, x, x_scale, prepared, None, out_dtype, step.launch)


def _input_for(kernel: Any, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a 16-bit input as a kernel's `apply_weights` hands it to the GEMM."""
    if not kernel.apply_input_quant:
        return x, x.new_empty(1)
    return kernel.quant_fp8(x.contiguous(), None, None, use_triton=kernel.use_triton)


def _by_range(
    x: torch.Tensor,
    x_scale: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    out_dtype: torch.dtype,
    plan: str,
) -> torch.Tensor:
    """Trace vLLM's kernel or our op, as suits the range of batch sizes that is being compiled."""
    if compile_ranges.is_vllms(compile_ranges.ours[plan]):
        y = last_resorts[plan].apply_block_scaled_mm(x, weight, x_scale, weight_scale)
        return y.to(out_dtype).contiguous()
    return torch.ops.rocm_moe.vllm_linear(x, x_scale, weight, weight_scale, out_dtype, plan, False)


def _fake(x: torch.Tensor, x_scale: object, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=rest[1])


define_op("vllm_linear", linear, _fake, tags=(torch.Tag.flexible_layout,))
define_op("vllm_linear_by_range", _by_range, None)
