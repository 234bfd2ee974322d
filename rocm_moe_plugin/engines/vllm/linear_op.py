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
from ..planner import PLANS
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
    m, kernel = x.shape[0], last_resorts[plan]
    step = PLANS[plan].at(m, quantized=x_scale is not None)
    if m and x_scale is None and step.backend in (ENGINE, "sgl_kernel"):
        x, x_scale = kernel.quant_fp8(x.contiguous(), None, None, use_triton=kernel.use_triton)
    if m and x_scale is not None and step.backend == ENGINE:
        if not kernel.quant_fp8.column_major_scales:
            x_scale = x_scale.contiguous()
        elif x_scale.stride() != (1, m):  # even idle transposes cost the host microseconds
            x_scale = x_scale.T.contiguous().T
        return kernel.apply_block_scaled_mm(x, weight, x_scale, weight_scale).to(out_dtype)
    prepared = BlockScaleWeight(weight, weight_scale, PLANS[plan].layout)
    return run_linear(step.backend, x, x_scale, prepared, None, out_dtype, step.launch)


def _fake(x: torch.Tensor, x_scale: object, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=rest[1])


define_op("vllm_linear", linear, _fake, tags=(torch.Tag.flexible_layout,))
