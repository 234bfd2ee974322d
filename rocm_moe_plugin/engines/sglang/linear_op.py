"""What a served layer calls in place of SGLang's `w8a8_block_fp8_linear`."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ...formats.block_fp8 import BlockScaleWeight
from ...formats.spec import BLOCK, BPRESHUFFLE, blocks
from ...gemm.linear.dispatch import run_linear
from ...planning.selection import ENGINE, Plan
from ..bypass import Mixed
from ..plans import PLANS, step_now
from . import policy, stock
from .weights import kernel_name

_FP8_FORM = "rocm_moe_fp8"
_SIZE = [BLOCK, BLOCK]  # of a weight's blocks
_ON_SGLANGS_TRITON = Plan(ENGINE)
# By a plan's key, for compiled graphs: SGLang's kernel, and whether that is aiter's.
_shared_kernels: dict[str, tuple[stock.Linear, bool]] = {}


class ServedLinear(Mixed):
    """Its `run` is a layer's kernel, which sends each call to its plan's backend for that M."""

    def __init__(self, key: str | None, kernel: stock.Linear | None = None) -> None:
        self.key = key  # of its plan in PLANS; None runs SGLang's Triton GEMM
        self.stock = kernel  # the layer's own, if the weight is prepared for it

    @property
    def plan(self) -> Plan:
        return PLANS[self.key] if self.key else _ON_SGLANGS_TRITON

    def run(
        self,
        input: torch.Tensor,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        input_scale: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        bpreshuffled: bool = False,
        block_size: Any = None,
        **known_from_the_plan: Any,  # as block_size is
    ) -> torch.Tensor:
        linear = _linear_op if is_dynamo_compiling() else _linear
        marked = linear is _linear and input_scale is None and getattr(input, _FP8_FORM, None)
        if marked:
            input, input_scale = marked
        x = input if input.ndim == 2 else input.reshape(-1, input.shape[-1])
        key, kernel, m = self.key, self.stock, x.shape[0]
        if linear is _linear and key and kernel and m:
            is_sglangs = not marked and step_now(key, m, input_scale is not None).backend == ENGINE
            if self.notify:
                self.notify(is_sglangs)
            if is_sglangs and input_scale is None:
                if bpreshuffled:
                    return kernel(input, weight, _SIZE, weight_scale, None, bias, bpreshuffled=True)
                return kernel(input, weight, _SIZE, weight_scale, None, bias)
        # The parameters themselves: SGLang picks its kernels by marks that `.data` would drop.
        y = linear(x, input_scale, weight, weight_scale, bias, key, bpreshuffled)
        return y if x is input else y.view(*input.shape[:-1], weight.shape[0])


REPAIRED = ServedLinear(None).run  # right for any plain weight


def share(key: str, kernel: stock.Linear) -> ServedLinear:
    """Return a layer's kernel for a plan whose ENGINE steps run SGLang's `kernel`."""
    _shared_kernels[key] = kernel, kernel_name(kernel) == policy.AITER_LINEAR
    return ServedLinear(key, kernel)


def with_fp8_form(x: torch.Tensor, q: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Return the bf16 `x`, marked so that a served linear reads (q, scale) in its place.

    Any other reader sees an ordinary tensor, and a slice or a copy is not marked. `x` must not be
    changed in place afterwards.
    """
    setattr(x, _FP8_FORM, (q, scale))
    return x


def reads_scales_by_column(plan: Plan) -> bool:
    """Whether a linear's kernels take column-major scales with no copy, or else row-major ones."""
    return plan.layout == BPRESHUFFLE


def _linear(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    key: str | None,
    bpreshuffled: bool,  # forwarded unchanged to SGLang's kernel
) -> torch.Tensor:
    plan, m = PLANS[key] if key else _ON_SGLANGS_TRITON, x.shape[0]
    step = step_now(key, m, x_scale is not None) if key else plan.at(m)
    if not m or step.backend != ENGINE:
        scale = None if x_scale is None else _logical_scale(x, x_scale, weight.dtype)
        prepared = BlockScaleWeight(weight.data, weight_scale.data, plan.layout)
        return run_linear(step.backend, x, scale, prepared, bias, _out_dtype(x, scale), step.launch)
    kernel, is_aiter = stock.plain_linear, False
    if key and plan.engine_layout:
        kernel, is_aiter = _shared_kernels[key]
    if is_aiter and bpreshuffled:
        return kernel(x, weight, _SIZE, weight_scale, x_scale, bias, bpreshuffled=True)
    if not is_aiter and x_scale is not None:
        x_scale = _logical_scale(x, x_scale, weight.dtype).contiguous()
    return kernel(x, weight, _SIZE, weight_scale, x_scale, bias)


def _logical_scale(x: torch.Tensor, scale: torch.Tensor, fp8: torch.dtype) -> torch.Tensor:
    m, k = x.shape
    if (x.dtype, scale.dtype, scale.shape) != (fp8, torch.float32, (m, blocks(k))):
        raise ValueError(
            f"a quantised input must be {fp8} with float32 scales of shape {(m, blocks(k))}; got "
            f"{x.dtype} with {scale.dtype} of {tuple(scale.shape)}. ROCM_MOE_LINEAR=off leaves "
            "this model's linears to SGLang."
        )
    if stock.producers_transpose_scales() and scale.is_contiguous():
        return scale.as_strided(scale.shape, (1, m))
    return scale


def _out_dtype(x: torch.Tensor, x_scale: torch.Tensor | None) -> torch.dtype:
    return x.dtype if x_scale is None else torch.bfloat16


_linear_op = torch.library.custom_op("rocm_moe::sglang_linear", _linear, mutates_args=())


@_linear_op.register_fake
def _(x: torch.Tensor, x_scale: Any, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=_out_dtype(x, x_scale))
