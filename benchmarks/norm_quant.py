"""The residual add, norm and quantiser in one launch, beside vLLM's separate and fused ops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rocm_moe_plugin.formats.spec import BLOCK
from rocm_moe_plugin.gemm.linear.torch_backend import dequantize
from rocm_moe_plugin.norm_quant.dispatch import run_norm_quant
from rocm_moe_plugin.planning.self_check import worst_row_error
from rocm_moe_plugin.runtime import device

from .cells import OURS, Calls, Cell

EPSILON, CALLS = 1e-6, 24
LATENT = 576  # the columns that follow MLA's query
FP8_NOISE = 0.06  # vLLM's CUDA norms round twice, so their FP8 values are rounded afresh
PROBLEMS = [
    {"hidden": hidden, "residual": residual, "tokens": tokens}
    for hidden, residual in ((7168, True), (3072, True), (1536, False))
    for tokens in (1, 16, 256, 1024, 8192)
]


def cell(hidden: int, residual: bool, tokens: int) -> Cell:
    torch.manual_seed(0)
    new = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    rows, weight = new(2, tokens, hidden if residual else hidden + LATENT), 1 + new(hidden) / 4
    fp8 = getattr(torch, device.describe(weight.device).fp8)

    def operands() -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return a copy for each call: vLLM's ops write to theirs, and prefill's are not cached."""
        x, stream = rows.clone()[:, :, :hidden]
        return x, stream if residual else None

    def ours(x: Any, stream: Any, backend: str = "triton") -> Any:
        return run_norm_quant(backend, x, stream, weight, EPSILON, fp8)

    def vllm_quantize(normed: torch.Tensor) -> Any:
        from vllm.model_executor.layers.quantization.utils import fp8_utils

        return fp8_utils.per_token_group_quant_fp8(normed, BLOCK, dtype=fp8, use_ue8m0=False)

    def vllm_separate(x: Any, stream: Any) -> Any:
        from vllm import _custom_ops as ops

        if stream is None:
            ops.rms_norm(normed := x.new_empty(x.shape), x, weight, EPSILON)
            return vllm_quantize(normed)
        ops.fused_add_rms_norm(x, stream, weight, EPSILON)
        return vllm_quantize(x)

    def vllm_fused(x: Any, stream: Any) -> Any:
        from vllm import _custom_ops as ops

        return ops.rms_norm_per_block_quant(x, weight, EPSILON, fp8, [1, BLOCK], residual=stream)

    def calls(run: Callable[..., Any]) -> Calls:
        return [partial(run, *operands()) for _ in range(CALLS if tokens <= 1024 else 4)]

    def vllm_inductor() -> Calls:
        from vllm import ir

        op = ir.ops.fused_add_rms_norm if residual else ir.ops.rms_norm
        torch.compiler.reset()  # or Dynamo would stop compiling after eight cells
        norm = torch.compile(op.impls["native"].impl_fn, dynamic=False, fullgraph=True)
        if residual:
            return calls(lambda x, stream: vllm_quantize(norm(x, stream, weight, EPSILON)[0]))
        return calls(lambda x, _: vllm_quantize(norm(x, weight, EPSILON)))

    expected = dequantize(*ours(*operands(), "torch")[:2])
    contenders: dict[str, Callable[[], Calls]] = {
        OURS: partial(calls, ours),
        "vLLM separate": partial(calls, vllm_separate),
        "vLLM Inductor": vllm_inductor,
        "vLLM fused": partial(calls, vllm_fused),
    }
    return Cell(
        contenders,
        lambda result: worst_row_error(dequantize(*result[:2]), expected),
        FP8_NOISE,
        bytes_moved=tokens * hidden * ((7 if residual else 3) + 4 / BLOCK),
    )
