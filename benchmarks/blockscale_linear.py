"""The linear from bf16 input, quantising included, beside vLLM's, DeepGEMM, cuBLAS and aiter."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rocm_moe_plugin import BlockScaleWeight, blockscale_linear, prepare_weight
from rocm_moe_plugin.planning.self_check import worst_row_error

from .cells import OURS, Calls, Cell
from .timing import copies_past_the_cache

SHAPES = ((2112, 7168), (7168, 16384), (24576, 1536), (7168, 2048))
# More dense shapes of DeepSeek-V3 and V4, Kimi-K2, GLM-5, MiniMax and Qwen3, whole and sharded.
OTHER_SHAPES = (
    *((3072, 1536), (4096, 512), (4608, 7168), (7168, 2304), (512, 7168), (7168, 256)),
    *((32768, 512), (36864, 7168), (7168, 18432), (4096, 7168), (8192, 1536), (12288, 1536)),
    *((1536, 1536), (2048, 512), (7168, 8192), (7168, 1024), (2624, 6144), (16384, 2048)),
    *((2048, 2048), (6144, 16384), (6144, 2048), (3072, 6144), (6144, 1536), (512, 6144)),
    *((8192, 3072), (2048, 3072), (9216, 4096), (1280, 4096), (4096, 1024), (768, 2048)),
    *((1536, 4096), (65536, 1536), (7168, 384)),
)
# Of GLM-4.6, Qwen3-32B and Qwen3-Coder. No launch rule was fitted to these.
HELD_OUT = (
    *((3584, 5120), (5120, 3072), (1792, 5120), (5120, 1536)),
    *((10240, 5120), (5120, 8192), (1792, 6144), (6144, 3072)),
)
PROBLEMS = [
    *(
        {"n": n, "k": k, "m": m, "listed": True}
        for n, k in SHAPES
        for m in (1, 16, 64, 256, 1024, 4096)
    ),
    *(
        {"n": n, "k": k, "m": m, "listed": False}
        for n, k in OTHER_SHAPES
        for m in (1, 16, 64, 256, 2048)
    ),
    *({"n": n, "k": k, "m": m, "listed": False} for n, k in HELD_OUT for m in (1, 16, 64)),
]


def cell(n: int, k: int, m: int, listed: bool) -> Cell:
    torch.manual_seed(0)
    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    values = (torch.randn(n, k, device="cuda", dtype=torch.bfloat16) * 32).to(torch.float8_e4m3fn)
    scales = (torch.rand(-(-n // 128), k // 128, device="cuda") + 0.5) / 2048
    # A large product hardly notices where its weight comes from.
    copies = 3 if m > 256 else copies_past_the_cache(n * k)

    def rotated(run: Callable[[BlockScaleWeight], Any], layout: str | None) -> Calls:
        weights = (prepare_weight(values.clone(), scales, layout=layout) for _ in range(copies))
        return [partial(run, weight) for weight in weights]

    def quantized(**layout: bool) -> tuple[torch.Tensor, torch.Tensor]:
        from vllm.model_executor.layers.quantization.utils import fp8_utils

        return fp8_utils.per_token_group_quant_fp8(x, 128, use_ue8m0=False, **layout)

    def vllm_triton(w: BlockScaleWeight) -> torch.Tensor:
        from vllm.model_executor.layers.quantization.utils import fp8_utils

        q, scale = quantized()
        return fp8_utils.w8a8_triton_block_scaled_mm(q, w.data, scale, w.scale, [128, 128], x.dtype)

    def vllm_cutlass(w: BlockScaleWeight) -> torch.Tensor:
        from vllm import _custom_ops as ops

        q, scale = quantized(column_major_scales=True)
        return ops.cutlass_scaled_mm(q, w.data.T, scale, w.scale.T, x.dtype)

    def deep_gemm(w: BlockScaleWeight) -> torch.Tensor:
        from vllm.utils.deep_gemm import _import_deep_gemm, _lazy_init

        _lazy_init()  # turns on programmatic dependent launch, as vLLM does when it serves with it
        y, operand = x.new_empty(m, n), quantized(column_major_scales=True, tma_aligned_scales=True)
        _import_deep_gemm().fp8_gemm_nt(operand, (w.data, w.scale), y)
        return y

    def cublas(w: BlockScaleWeight) -> torch.Tensor:
        q, scale = quantized(column_major_scales=True)
        return torch._scaled_mm(q, w.data.T, scale, w.scale.T, out_dtype=x.dtype)

    def sgl_kernel(w: BlockScaleWeight) -> torch.Tensor:
        q, scale = quantized(column_major_scales=True)
        return blockscale_linear(q, w, x_scale=scale, backend="sgl_kernel")

    ours = partial(blockscale_linear, x)
    runs = {
        OURS: (ours, None),
        f"{OURS}, shuffled": (ours, "bpreshuffle"),
        "vLLM Triton": (vllm_triton, "plain"),
        "vLLM CUTLASS": (vllm_cutlass, "plain"),
    }
    if listed or (n, k) in HELD_OUT:  # DeepGEMM compiles for each shape
        runs |= {
            "DeepGEMM": (deep_gemm, "plain"),
            "cuBLAS": (cublas, "plain"),
            "sgl_kernel": (sgl_kernel, "plain"),
        }
    if torch.version.hip:
        runs["aiter"] = (partial(ours, backend="aiter"), "plain")
        runs["aiter, shuffled"] = (partial(ours, backend="aiter"), "bpreshuffle")
        runs["our Triton"] = (partial(ours, backend="triton"), "bpreshuffle")

    rows = slice(None, None, m // 64 | 1)
    expected = blockscale_linear(
        x[rows], prepare_weight(values, scales), out_dtype=torch.float32, backend="torch"
    )
    # On gfx942 aiter scales to 240, not 224, and so rounds every input differently.
    tolerance = 0.06 if torch.version.hip else 0.01
    contenders = {name: partial(rotated, *run) for name, run in runs.items()}
    return Cell(contenders, lambda y: worst_row_error(y[rows], expected), tolerance)
