"""A residual add, RMSNorm and FP8 quantising in one pass. Each program takes one token."""

import triton.language as tl

from ..kernels.fp8 import narrow, quantize_rows
from ..kernels.jit import jit_kernel


@jit_kernel(do_not_specialize=["keep_normed", "scale_stride_m", "scale_stride_k"])
def norm_quant_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,  # or None, and then `total_ptr` is too
    weight_ptr: tl.tensor,
    q_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    total_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    keep_normed: tl.tensor,  # not a constexpr, which would double the builds
    epsilon: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    scale_stride_m: tl.tensor,
    scale_stride_k: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,  # the token is a [ROWS, 128] tile, with one scale for each row
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    token, group = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)
    # Eight values a lane for the FP8 store too, or the tile would change layout through LDS.
    k = tl.max_contiguous(group[:, None] * 128 + tl.arange(0, 128)[None, :], [1, 8])
    inside = k < K

    total = tl.load(x_ptr + token * x_stride + k, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + k, mask=inside, other=0.0)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + token * residual_stride + k, mask=inside, other=0.0)
        total += residual.to(tl.float32)
        tl.store(total_ptr + token * K + k, narrow(total, DTYPE), mask=inside)

    factor = tl.rsqrt(tl.sum(total * total) / K + epsilon)
    normed = narrow(total * factor * weight.to(tl.float32), DTYPE)
    if keep_normed:
        tl.store(normed_ptr + token * K + k, normed, mask=inside)

    q, scale = quantize_rows(normed, FP8, NATIVE)
    tl.store(q_ptr + token * K + k, q, mask=inside)
    scale_ptr += token * scale_stride_m
    tl.store(scale_ptr + group * scale_stride_k, scale, mask=group < K // 128)
