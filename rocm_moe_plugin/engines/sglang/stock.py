"""The kernels that SGLang would have run without us."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.quantization import fp8, fp8_utils

from ...formats.spec import BLOCK
from ...planning.selection import EngineKernel
from ...runtime import device
from . import compat, policy
from .weights import kernel_name

Linear = Callable[..., torch.Tensor]

plain_linear: Linear = fp8_utils.triton_w8a8_block_fp8_linear  # right for any plain weight

_PRODUCERS_TRANSPOSE = compat.producers_transpose_scales(fp8_utils)


def describe_linear(kernel: Linear, weight: torch.Tensor) -> EngineKernel:
    name, tuned = kernel_name(kernel), False
    if name == policy.TRITON_LINEAR and device.describe(weight.device).is_amd:
        kernels = sys.modules[fp8_utils.w8a8_block_fp8_matmul_triton.__module__]
        tuned = kernels.get_w8a8_block_fp8_configs(*weight.shape, BLOCK, BLOCK) is not None
    return EngineKernel(
        name,
        is_aiter=name.startswith("aiter"),
        is_tuned=tuned,
        is_aiter_triton=runs_aiter_triton(kernel, weight),
    )


def runs_aiter_triton(kernel: Linear, weight: torch.Tensor) -> bool:
    """Whether SGLang's aiter linear sends this weight to aiter's Triton GEMM, and not to CK."""
    if kernel_name(kernel) != policy.AITER_LINEAR:
        return False
    if device.describe(weight.device).arch == "gfx950":
        return fp8_utils.use_aiter_triton_gemm_w8a8_tuned_gfx950(*weight.shape)
    use_ck = compat.read(envs, policy.GFX942_CK)
    return use_ck is None or not use_ck.get()


def shuffles(kernel: Linear, weight: torch.Tensor) -> bool:
    """Return whether `Fp8LinearMethod` is going to shuffle this weight for `kernel`."""
    on_ck = kernel_name(kernel) == policy.AITER_LINEAR and not runs_aiter_triton(kernel, weight)
    on_gfx942 = compat.read(fp8, "_use_aiter_gfx942") and len(weight) % 64 == 0
    return on_ck and (on_gfx942 or fp8_utils._use_aiter_bpreshuffle_gfx95)


def reads_as_shuffled(kernel: Linear, weight: torch.Tensor) -> bool:
    """Whether `kernel` assumes a shuffled weight, as SGLang's aiter linear does on gfx950."""
    shuffles = kernel_name(kernel) == policy.AITER_LINEAR and fp8_utils._use_aiter_bpreshuffle_gfx95
    return shuffles and not runs_aiter_triton(kernel, weight)


def producers_transpose_scales() -> bool:
    """Whether fused quantisers write scales column by column, whatever their strides claim."""
    return fp8_utils._use_aiter_bpreshuffle_gfx95 and _PRODUCERS_TRANSPOSE
