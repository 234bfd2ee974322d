"""Variants of vLLM's fused aiter quantisers that write their scales column by column.

aiter's shuffled GEMM wants them so, and a launch to transpose them would eat its gain. A variant
runs only at widths where it has matched the original on this GPU. Anywhere else it is the
original and a copy, so a cached graph that holds it is always right.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.platforms import current_platform

from ...formats.spec import BLOCK
from ...gemm.linear.torch_backend import dequantize
from ...planning.selection import backend_module
from ...planning.self_check import worst_row_error
from ..planner import Planner
from .custom_ops import define_op
from .layer_facts import is_compiled
from .protocols import VllmConfig

Outputs = tuple[torch.Tensor, ...]
TOLERANCE = 0.08  # two FP8 roundings of the same row; a misplaced scale gives ten times this
_NORM_READERS = ("qkv_a_proj", "qkv_proj", "gate_up_proj", "q_b_proj", "wq_b")


def _gemm_backend(name: str) -> Any:
    return backend_module("rocm_moe_plugin.gemm.linear", name)


def _norm(x: Any, weight: Any, epsilon: float, group_size: int) -> Outputs:
    q, _, scale = _add_norm(x, None, weight, epsilon, group_size)
    return q, scale


def _add_norm(x: Any, residual: Any, weight: Any, epsilon: float, group_size: int) -> Outputs:
    from aiter.ops.triton.fused_fp8_quant import fused_rms_fp8_group_quant

    (q, scale), _, _, residual = fused_rms_fp8_group_quant(
        x,
        weight,
        epsilon,
        group_size=group_size,
        dtype_quant=current_platform.fp8_dtype(),
        res1=residual,
        transpose_scale=True,
    )
    return q, residual, _gemm_backend("aiter").as_column_major_view(scale)


def _dual_norm(*args: Any) -> Outputs:
    q, scale, kv = torch.ops.vllm.fused_mla_dual_rms_norm_group_quant(*args[:-1], True)
    return q, _gemm_backend("aiter").as_column_major_view(scale), kv


def _silu(x: Any, group_size: int) -> Outputs:
    """Ours, since the aiter kernel that vLLM uses here cannot transpose."""
    fp8 = current_platform.fp8_dtype()
    return _gemm_backend("triton").quantize(x, fp8, column_major=True, gated=True)


@dataclass(frozen=True)
class Variant:
    original: str  # in torch.ops.vllm; its first output is the FP8 one
    transposed: Callable[..., Outputs]
    scale_index: int
    fusion: str  # the switch in vLLM's pass_config that brings the original into a graph
    readers: tuple[str, ...]  # the layers that it may feed
    example: Callable[[Callable[..., torch.Tensor], int, int], tuple[Any, ...]]

    @property
    def op(self) -> Any:
        return getattr(torch.ops.rocm_moe, f"{self.original}_transposed").default

    def run(self, *args: Any) -> Outputs:
        width = args[0].shape[1] // (2 if self.transposed is _silu else 1)
        if args[0].shape[0] and (self, width) in _trusted:
            return self.transposed(*args)
        return self.copying(*args)

    def copying(self, *args: Any) -> Outputs:
        outputs = list(getattr(torch.ops.vllm, self.original)(*args))
        outputs[self.scale_index] = by_column(outputs[self.scale_index])
        return tuple(outputs)


_KNOWN = (
    Variant(
        "rocm_aiter_rmsnorm_fp8_group_quant",
        _norm,
        1,
        "fuse_norm_quant",
        _NORM_READERS,
        lambda new, m, k: (new(m, k), new(k), 1e-6, BLOCK),
    ),
    Variant(
        "rocm_aiter_rmsnorm_with_add_fp8_group_quant",
        _add_norm,
        2,
        "fuse_norm_quant",
        _NORM_READERS,
        lambda new, m, k: (new(m, k), new(m, k), new(k), 1e-6, BLOCK),
    ),
    Variant(
        "fused_mla_dual_rms_norm_group_quant",
        _dual_norm,
        1,
        "fuse_mla_dual_rms_norm",
        ("q_b_proj", "wq_b"),
        lambda new, m, k: (new(m, k), new(k), new(m, 512), new(512), 1e-6, 1e-6, BLOCK, False),
    ),
    Variant(
        "rocm_aiter_act_mul_and_fp8_group_quant",
        _silu,
        1,
        "fuse_act_quant",
        ("down_proj",),
        lambda new, m, k: (new(m, 2 * k), BLOCK),
    ),
)
VARIANTS: dict[str, Variant] = {}  # by the original's name in a graph, where vLLM has it
_trusted: set[tuple[Variant, int]] = set()


def define_ops() -> None:
    _trusted.clear()
    for variant in _KNOWN:
        if hasattr(torch.ops.vllm, variant.original):
            original = getattr(torch.ops.vllm, variant.original).default
            signature = "(" + str(original._schema).partition("(")[2]
            name = f"{variant.original}_transposed"
            define_op(name, variant.run, variant.copying, schema=signature)
            VARIANTS[str(original)] = variant


def by_column(scale: torch.Tensor) -> torch.Tensor:
    return scale.new_empty_strided(scale.shape, (1, scale.shape[0])).copy_(scale)


def check_producers(
    planner: Planner, vllm_config: VllmConfig, name: str, weight: torch.Tensor
) -> None:
    """Self-check the variants that could feed this layer."""
    compilation = vllm_config.compilation_config
    for variant in VARIANTS.values() if is_compiled(vllm_config) else ():
        if getattr(compilation.pass_config, variant.fusion) and name.endswith(variant.readers):
            _check(planner, variant, weight.shape[1], vllm_config.model_config.dtype, weight.device)


@functools.cache
def _check(
    planner: Planner, variant: Variant, k: int, dtype: torch.dtype, where: torch.device
) -> None:
    what = f"{variant.original} with transposed scales at K={k}"
    if fault := planner.run_check("aiter", what, lambda: _fault(variant, k, dtype, where)):
        planner.warn_passed_over("aiter", what, f"{fault}; a copy transposes them instead")
    else:
        _trusted.add((variant, k))


def _fault(variant: Variant, k: int, dtype: torch.dtype, where: torch.device) -> str | None:
    rng = torch.Generator(where).manual_seed(0)

    def new(*shape: int) -> torch.Tensor:  # each block has a size of its own, so a mix-up shows
        sizes = torch.rand(*shape[:-1], shape[-1] // BLOCK, generator=rng, device=where) * 4
        values = torch.randn(*shape, generator=rng, device=where)
        return (values * sizes.exp2().repeat_interleave(BLOCK, -1)).to(dtype)

    for m in (1, 16, 37):  # Triton compiles apart for a stride of 1, a multiple of 16, and the rest
        args = variant.example(new, m, k)
        results = [list(run(*args)) for run in (variant.transposed, variant.copying)]
        for outputs in results:
            outputs[0] = dequantize(outputs[0], outputs.pop(variant.scale_index))
        if (error := max(map(worst_row_error, *results))) > TOLERANCE:
            return f"the worst row is off by {error:.3g} at M={m} (limit {TOLERANCE})"
    return None
