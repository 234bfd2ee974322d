"""A shared expert: as one more pick of the routed experts' kernels, or else on its own."""

from __future__ import annotations

import torch

from ..formats.spec import PLAIN, Activation
from ..formats.weight import Weight
from .dispatch import run_experts

Pair = tuple[Weight, Weight]  # w13 and w2


def is_one_more_expert(routed: Pair, shared: Pair) -> bool:
    """Return whether the shared expert has the routed ones' sizes, format and order of scales.

    Its layout may differ if the scales do not follow that, and so may the stride of its 8- or
    16-bit rows, which engines pad.
    """
    return _matches(routed[0], shared[0]) and _matches(routed[1], shared[1])


def _matches(stack: Weight, one: Weight) -> bool:
    if (
        stack.spec != one.spec
        or stack.shape[1:] != one.shape
        or stack.global_scales != one.global_scales
        or (
            stack.layout != one.layout
            and any(w.spec.shuffles_scales(w.layout) for w in (stack, one))
        )
    ):
        return False
    (data, *scales), (own_data, *own_scales) = stack.parts().values(), one.parts().values()
    if stack.spec.is_packed:
        same_rows = _laid_out_alike(data, own_data)
    else:
        same_rows = data.dtype == own_data.dtype and own_data.stride(1) == 1
    is_plain_and_packed = stack.spec.is_packed and stack.layout == PLAIN
    selected = (w.parts().get(part) for w in (stack, one) for part in ("data", "scale", "zero"))
    return (
        same_rows
        and len(scales) == len(own_scales)
        and all(map(_laid_out_alike, scales, own_scales))
        and (is_plain_and_packed or all(scale.is_contiguous() for scale in scales))
        and ("zero" not in one.parts() or one.parts()["zero"].mT.is_contiguous())
        and not any(each.data_ptr() % 16 for each in selected if each is not None)
    )


def _laid_out_alike(stack: torch.Tensor, one: torch.Tensor) -> bool:
    strides = zip(one.shape, one.stride(), stack.stride()[1:], strict=True)
    return stack.dtype == one.dtype and all(size == 1 or a == b for size, a, b in strides)


@torch.no_grad()
def add_shared_expert(
    backend: str,
    x: torch.Tensor,
    shared: Pair,
    weights: torch.Tensor | None,  # fp32 [T, 1]; None is 1
    topk_ids: torch.Tensor,
    activation: Activation,
    out: torch.Tensor,
) -> None:
    """Add any shared expert's result to `out`, but for padding rows, whose ids are -1."""
    ids = topk_ids[:, :1].clamp(max=0)
    weights = torch.ones_like(ids, dtype=torch.float32) if weights is None else weights
    w13, w2 = (each.expert(None) for each in shared)  # type: ignore[arg-type]  # stacks of one
    out += run_experts(backend, x, None, w13, w2, weights, ids, None, activation=activation)
