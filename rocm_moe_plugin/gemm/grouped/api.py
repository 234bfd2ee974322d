"""The public grouped GEMM."""

from __future__ import annotations

import torch

from ...formats.spec import PLAIN, UNQUANTIZED
from ...formats.weight import UnquantizedWeight, Weight, as_weight
from ...runtime.gradients import autocast, is_transformed, without_gradient
from ...runtime.tensors import FLOATS, HALVES, INTEGERS, check_tensor
from . import ops
from .problem import BACKENDS, checked_num_cu


def grouped_gemm(
    x: torch.Tensor,
    weight: torch.Tensor | Weight,
    group_sizes: torch.Tensor,
    *,
    num_cu: int | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Return each run of `group_sizes[g]` rows of `x` [M, K] times `weight[g].T`, as [M, N].

    `weight` [G, N, K] is a tensor of x's 16-bit type, with gradients for both and autocast, or
    comes from a `prepare_*weight` function. Rows past the sum of the sizes come out as zero; a
    negative size counts as 0, and groups are cut off at the last row. `num_cu` caps the compute
    units that the product uses. `backend=None` chooses; a named backend runs or raises.
    """
    if isinstance(weight, torch.Tensor):
        x, weight = autocast(x), autocast(weight)
    weight = _checked(weight)
    data, (groups, _, k), quantized = weight.data, weight.shape, weight.spec != UNQUANTIZED
    takes = FLOATS if weight.spec.quantizes_inputs else HALVES if quantized else [data.dtype]
    check_tensor("x", x, takes, device=data.device)
    if x.dim() != 2 or x.shape[1] != k:
        raise ValueError(f"x must have shape (M, {k}) for this weight; got {tuple(x.shape)}")
    check_tensor("group_sizes", group_sizes, INTEGERS, shape=(groups,), device=data.device)
    num_cu = checked_num_cu(num_cu)
    BACKENDS.check_name(backend)

    if quantized:
        tensors, options = weight.flatten()
        with torch.no_grad():  # a hand-built weight may hold parameters
            y = ops.quantized_op(
                x, weight.spec.name, tensors, options, group_sizes, num_cu, backend
            )
        return without_gradient(y, "grouped_gemm", x, *tensors)
    if (
        not torch.compiler.is_compiling()
        and ops.chosen(x, weight, num_cu, backend) == "primus_turbo"
        and not is_transformed()
    ):
        return ops.run(x, weight, group_sizes, num_cu, backend)  # it has its own autograd
    return ops.product(x, data, group_sizes, num_cu, backend)


def check_backend(x: torch.Tensor, weight: torch.Tensor, backend: str | None) -> None:
    """Raise if a named backend cannot multiply by this 16-bit weight. Launches nothing."""
    if backend is not None and not torch.compiler.is_compiling():
        ops.chosen(x, UnquantizedWeight(weight), None, backend)


def _checked(weight: torch.Tensor | Weight) -> Weight:
    if isinstance(weight, torch.Tensor) and weight.dtype in HALVES:
        weight = UnquantizedWeight(weight)
    if not isinstance(weight, Weight):
        raise TypeError(
            "weight must be a bfloat16 or float16 tensor, or come from prepare_weight, "
            "prepare_channel_weight, prepare_int4_weight, prepare_fp4_weight or "
            "prepare_mxfp8_weight; "
            f"got {getattr(weight, 'dtype', type(weight).__name__)}"
        )
    if len(weight.shape) != 3 or 0 in weight.shape:
        raise ValueError(f"weight must have shape (G, N, K), none of them 0; got {weight.shape}")
    is_for_experts = weight.spec.shuffles_scales(weight.layout)
    if is_for_experts or (weight.spec == UNQUANTIZED and weight.layout != PLAIN):
        raise ValueError(f"a {weight.spec} weight must be plain; got layout {weight.layout!r}")
    return as_weight("weight", weight)
