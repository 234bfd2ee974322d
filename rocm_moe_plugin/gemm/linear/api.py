"""The public FP8 block-scale linear, and preparing its weight."""

from __future__ import annotations

import functools
import math

import torch

from ...formats.block_fp8 import BlockScaleWeight
from ...formats.fp8 import FP8_LIMITS, SCALE_DTYPES, propagates_nan, scale_to_fp32, to_native_fp8
from ...formats.layout import shuffle
from ...formats.spec import BLOCK, BPRESHUFFLE, LAYOUTS, blocks
from ...formats.weight import check_matrices
from ...planning.selection import BackendUnavailableError, Plan
from ...runtime import device
from ...runtime.gradients import without_gradient
from ...runtime.tensors import FLOATS, check_dtype, check_tensor, dense, dtype_name
from .dispatch import run_linear
from .operator import LINEAR
from .problem import LinearProblem, shuffle_refusal

_INPUTS = (*FLOATS, *FP8_LIMITS)


def blockscale_linear(
    x: torch.Tensor,
    weight: BlockScaleWeight,
    bias: torch.Tensor | None = None,
    *,
    x_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Return `x` [..., K] times the transpose of `weight` [N, K], plus `bias` [N]: [..., N].

    `x` is quantised as `quantize` would, unless it is FP8 already and comes with its `x_scale`.
    `out_dtype` defaults to x's, or to bfloat16 for FP8. `backend=None` chooses; a named backend
    runs or raises.
    """
    _check_operands(x, weight, bias)
    LINEAR.backends.check_name(backend)
    if out_dtype is None:
        out_dtype = x.dtype if x.dtype in FLOATS else torch.bfloat16
    check_dtype("out_dtype", out_dtype, FLOATS)
    if x_scale is not None or x.dtype not in FLOATS:
        x_scale = _checked_scale(x, x_scale, weight.data.dtype)

    rows = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    run = _blockscale_linear_op if torch.compiler.is_compiling() else _blockscale_linear
    with torch.no_grad():  # there is no backward pass, though an input may be a parameter
        y = run(rows, x_scale, weight.data, weight.scale, weight.layout, bias, out_dtype, backend)
    y = without_gradient(y, "blockscale_linear", x, x_scale, weight.data, weight.scale, bias)
    return y if rows is x else y.view(*x.shape[:-1], y.shape[1])


def _check_operands(x: torch.Tensor, weight: BlockScaleWeight, bias: torch.Tensor | None) -> None:
    if not isinstance(weight, BlockScaleWeight):
        raise TypeError(
            f"weight must come from prepare_weight(weight, scale); got a {type(weight).__name__}"
        )
    weight.check("weight")
    if weight.block != BLOCK:
        raise ValueError(f"weight.block must be {BLOCK} for a linear; got {weight.block}")
    shape = weight.shape
    if len(shape) != 2:
        raise ValueError(f"weight must have shape (N, K); got {shape}. Prepare one expert's slice.")
    check_tensor("x", x, _INPUTS, device=weight.data.device)
    if x.dim() == 0 or x.shape[-1] != shape[1]:
        raise ValueError(
            f"x must have shape (..., {shape[1]}) for a {shape} weight; got {tuple(x.shape)}"
        )
    if bias is not None:
        check_tensor("bias", bias, FLOATS, shape=shape[:1], device=x.device)


def _checked_scale(x: torch.Tensor, x_scale: torch.Tensor | None, fp8: torch.dtype) -> torch.Tensor:
    """Return `x_scale` as fp32 [M, blocks]; it may also have x's leading shape."""
    if x.dtype in FLOATS:
        raise TypeError(f"x_scale goes with FP8 input, but x is {x.dtype}; leave x_scale out")
    if x.dtype != fp8:
        raise TypeError(f"x is {x.dtype} but the weight is {fp8}; use quantize(x, dtype={fp8})")
    if x_scale is None:
        raise ValueError(f"x is {x.dtype} but x_scale is None; pass the scale from quantize(x)")
    flat = (math.prod(x.shape[:-1]), blocks(x.shape[-1]))
    shape = flat if getattr(x_scale, "ndim", 2) == 2 else (*x.shape[:-1], flat[1])
    check_tensor("x_scale", x_scale, SCALE_DTYPES, shape=shape, device=x.device)
    return scale_to_fp32(x_scale).reshape(flat)


def _blockscale_linear(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    data: torch.Tensor,
    scale: torch.Tensor,
    layout: str,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    backend: str | None,
) -> torch.Tensor:
    m, (n, k) = x.shape[0], data.shape
    chosen = _choose(x.device, n, k, data.dtype, layout, out_dtype, backend).at(m).backend
    if backend and chosen != backend and m:
        raise BackendUnavailableError(
            f"backend={backend!r} has no {layout} kernel for M={m}, N={n}, K={k} that writes "
            f"{out_dtype}. Pass backend=None to choose."
        )
    weight = BlockScaleWeight(dense(data), dense(scale), layout)  # a hand-built one may be strided
    if x_scale is not None and chosen == "triton":
        x_scale = _scale_for_triton(x, x_scale)
    return run_linear(chosen, x, x_scale, weight, bias, out_dtype)


def _scale_for_triton(x: torch.Tensor, x_scale: torch.Tensor) -> torch.Tensor:
    """Return the scales with offsets that fit 32 bits, and NaN where the kernel would lose x's."""
    if not propagates_nan(device.describe(x.device), dtype_name(x.dtype)):
        x_scale = x_scale + x.half().sum(1, keepdim=True, dtype=torch.float32) * 0
    (rows, columns), (row_stride, column_stride) = x_scale.shape, x_scale.stride()
    fits = rows * row_stride + columns * column_stride < 1 << 31
    return x_scale if fits else x_scale.contiguous()


@functools.lru_cache(maxsize=1024)
def _choose(
    where: torch.device,
    n: int,
    k: int,
    fp8: torch.dtype,
    layout: str,
    out_dtype: torch.dtype,
    backend: str | None,
) -> Plan:
    problem = LinearProblem(n=n, k=k, fp8=dtype_name(fp8), out_dtype=dtype_name(out_dtype))
    return LINEAR.choose_for_call(problem, layout, device.describe(where), backend)


_blockscale_linear_op = torch.library.custom_op(
    "rocm_moe::blockscale_linear",
    _blockscale_linear,
    mutates_args=(),
    tags=(torch.Tag.needs_exact_strides,),
)
_blockscale_linear_op.register_fake(
    lambda x, x_scale, data, scale, layout, bias, out_dtype, backend: x.new_empty(
        (x.shape[0], data.shape[0]), dtype=out_dtype
    )
)


def prepare_weight(
    weight: torch.Tensor, scale: torch.Tensor, *, layout: str | None = None
) -> BlockScaleWeight:
    """Prepare a checkpoint's FP8 `weight`, [N, K] or [E, N, K], and its block `scale`.

    The weight is converted to its GPU's FP8 type and laid out as `layout` says: "plain",
    "bpreshuffle", or None for the better one there. The inputs are never written to, and are
    shared, not copied, where nothing about them has to change.
    """
    check_tensor("weight", weight, FP8_LIMITS)
    check_matrices("weight", weight, "K")
    *lead, n, k = weight.shape
    grid = (*lead, blocks(n), blocks(k))
    check_tensor("scale", scale, SCALE_DTYPES, shape=grid, device=weight.device)
    if layout is not None and layout not in LAYOUTS:
        raise ValueError(f"layout must be None or one of {', '.join(LAYOUTS)}; got {layout!r}")
    if layout == BPRESHUFFLE and (reason := shuffle_refusal(n, k)):
        raise ValueError(f"layout={layout!r} does not fit: {reason}. Use layout='plain'.")

    data, scale = to_native_fp8(weight, scale)
    if layout is None:
        problem = LinearProblem(n=n, k=k, fp8=dtype_name(data.dtype))
        layout = LINEAR.best_layout(problem, device.describe(weight.device))
    if layout != BPRESHUFFLE:
        return BlockScaleWeight(dense(data), dense(scale), layout)
    data = shuffle(data)
    data.is_shuffled = True  # type: ignore[attr-defined]  # the mark that aiter's shuffle leaves
    return BlockScaleWeight(data, dense(scale), layout)
