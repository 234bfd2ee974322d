"""What a guest proves of vLLM's norms before one of ours takes their place.

Each function that returns text returns the reason for which a norm stays with vLLM.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ...block.case import NORM_TOLERANCE
from ...block.dispatch import Norm
from ...block.torch_backend import normalized
from ...formats.spec import BLOCK
from ...gemm.linear.torch_backend import dequantize
from ...norm_quant.problem import NormQuantProblem
from ...planning.self_check import worst_row_error
from .. import block_norm, skipped_code
from ..block_site import BlockSite
from .release import NORM_OPS, READ_CODE
from .signatures import unknown_signature

_ROW_SIZES = 10.0, 1.0, 0.1, 1e-2, 1e-3, 2e-4  # down to where epsilon outweighs the variance
_FP8_TOLERANCE = 0.04  # one rounding to e4m3 comes to 0.027 of a row


def block_refusal(site: BlockSite, offset: float) -> str | None:
    """Return why the norm before a block may not join its gate. `offset` is added to its weight."""
    module = site.find(block_norm.PATH)
    return (
        skipped_code.unread([caller(site)], READ_CODE)
        or skipped_code.hooked([module])
        or _module_refusal(module, offset, residuals=(True,))
    )


def feeding_refusal(module: Any, problem: NormQuantProblem, *, with_generic: bool) -> str | None:
    """Return why a linear's norm may not be fused. `with_generic`: vLLM may fuse it first."""
    residuals = (False, True) if problem.has_residual else (False,)
    reason = _module_refusal(module, 0.0, residuals)
    if reason or not with_generic:
        return reason
    return _generic_refusal(module, getattr(torch, problem.fp8), residuals)


def caller(site: BlockSite) -> skipped_code.Skipped:
    """Return the code that hands a norm's result to its block.

    If that wrote to the result in between, the logits that our norm leaves would be stale.
    """
    return site.model.get_submodule(site.name.rpartition(".")[0]), "forward"


def skipped(module: Any) -> Iterator[skipped_code.Skipped]:
    """Yield a norm's methods, and the functions that define the IR ops which they call."""
    from vllm import ir

    yield module, "forward(_native|_cuda|_hip)?|_forward_method"
    for op in ir.ops.rms_norm, ir.ops.fused_add_rms_norm:
        yield SimpleNamespace(native=op.impls["native"].impl_fn), "native"


def _module_refusal(module: Any, offset: float, residuals: tuple[bool, ...]) -> str | None:
    ops = torch.ops.vllm_ir.rms_norm.default, torch.ops.vllm_ir.fused_add_rms_norm.default
    for op in ops:
        if reason := unknown_signature(op, NORM_OPS):
            return reason
    if reason := skipped_code.unread(skipped(module), READ_CODE):
        return reason
    for adds in residuals:
        x, residual, right = _trial(module, offset, adds=adds)
        found = module(x, residual) if adds else [module(x)]
        is_alike = all(part.dtype == x.dtype for part in found)
        if not is_alike or worst_row_error(torch.stack(found), right) > NORM_TOLERANCE:
            return f"in a trial, vLLM's {type(module).__name__} gave another result than ours"
    return None


def _generic_refusal(module: Any, fp8: torch.dtype, residuals: tuple[bool, ...]) -> str | None:
    """Try the kernel that vLLM fuses a norm and a quantiser into. It has no source to read."""
    op = torch.ops._C.rms_norm_per_block_quant.default
    if reason := unknown_signature(op, NORM_OPS):
        return reason
    for adds in residuals:
        x, residual, right = _trial(module, 0.0, adds=adds)
        q = torch.empty_like(x, dtype=fp8)
        scale = x.new_empty((len(x), x.shape[1] // BLOCK), dtype=torch.float32)
        op(q, x, module.weight.data, scale, module.variance_epsilon, None, residual, BLOCK, False)
        if worst_row_error(dequantize(q, scale), right[0]) > _FP8_TOLERANCE or (
            residual is not None and worst_row_error(residual, right[1]) > NORM_TOLERANCE
        ):
            return f"in a trial, vLLM's {op} gave another result than ours"
    return None


def _trial(
    module: Any, offset: float, *, adds: bool
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
    """Return x and a residual that vLLM may write over, and our reference's stacked results."""
    weight = module.weight.data
    rng = torch.Generator(weight.device).manual_seed(0)
    sizes = torch.tensor(_ROW_SIZES, dtype=torch.float32, device=weight.device)[:, None]
    values = sizes.new_empty((2, len(sizes), len(weight))).normal_(generator=rng)
    # The mean is not 0, and grows along a row, so that centring or a partial variance shows.
    values += torch.linspace(0, 2, len(weight), dtype=torch.float32, device=weight.device)
    x, residual = (part.to(weight.dtype) for part in values * sizes)
    norm = Norm(weight, module.variance_epsilon, offset)
    if adds:
        return x, residual, normalized(x, residual, norm)
    return x, None, normalized(x, torch.zeros_like(x), norm)[:1]
