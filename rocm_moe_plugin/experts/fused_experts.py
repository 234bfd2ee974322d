"""The public fused experts."""

from __future__ import annotations

import functools

import torch

from .. import device
from ..gemm.problem import BLOCK, PLAIN
from ..gemm.weight import BlockScaleWeight
from ..tensors import FLOATS, INTEGERS, check_tensor, dtype_name
from .backends import AITER_MIN_TOKENS, BACKENDS, unpadded_refusal
from .dispatch import run_experts
from .problem import ExpertsProblem


def fused_experts(
    x: torch.Tensor,
    w13: BlockScaleWeight,
    w2: BlockScaleWeight,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    expert_map: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """For each token of `x` [T, H], the sum of its experts' MLPs times `topk_weights`: [T, H].

    `w13` [E, 2I, H] has the gate's rows and then the up projection's; `w2` is [E, H, I]. Both
    come from `prepare_weight`. `expert_map` gives each id of `topk_ids` [T, k] its index among
    the E, or -1. An id of -1, or any that names none of the E, adds exactly zero.
    `backend=None` chooses; a named backend runs or raises.
    """
    _check_weights(w13, w2)
    where, hidden = w13.data.device, w13.data.shape[2]
    check_tensor("x", x, FLOATS, device=where)
    if x.dim() != 2 or x.shape[1] != hidden:
        raise ValueError(f"x must have shape (tokens, {hidden}); got {tuple(x.shape)}")
    check_tensor("topk_ids", topk_ids, INTEGERS, device=where)
    if topk_ids.dim() != 2 or topk_ids.shape[0] != x.shape[0] or topk_ids.shape[1] == 0:
        raise ValueError(
            f"topk_ids must have shape ({x.shape[0]}, k) with k > 0; got {tuple(topk_ids.shape)}"
        )
    check_tensor("topk_weights", topk_weights, FLOATS, shape=topk_ids.shape, device=where)
    if expert_map is not None:
        check_tensor("expert_map", expert_map, INTEGERS, device=where)
        if expert_map.dim() != 1 or expert_map.shape[0] == 0:
            raise ValueError(
                f"expert_map must have an entry for each id; got shape {tuple(expert_map.shape)}"
            )
    BACKENDS.check_name(backend)
    run = _fused_experts_op if torch.compiler.is_compiling() else _fused_experts
    weights = w13.data, w13.scale, w13.layout, w2.data, w2.scale, w2.layout
    return run(x, *weights, topk_weights, topk_ids, expert_map, backend)


def _check_weights(w13: BlockScaleWeight, w2: BlockScaleWeight) -> None:
    for name, weight in ("w13", w13), ("w2", w2):
        if not isinstance(weight, BlockScaleWeight):
            raise TypeError(
                f"{name} must come from prepare_weight(weight, scale); "
                f"got a {type(weight).__name__}"
            )
    shape = tuple(w13.data.shape)
    if len(shape) != 3 or shape[1] % 2:
        raise ValueError(f"w13 must have shape (experts, 2 * width, hidden); got {shape}")
    experts, width, hidden = shape[0], shape[1] // 2, shape[2]
    like_w13 = {"shape": (experts, hidden, width), "device": w13.data.device}
    check_tensor("w2", w2.data, [w13.data.dtype], **like_w13)  # type: ignore[arg-type]
    if width % BLOCK:
        raise ValueError(
            f"a width of {width} cuts a scale block, so gate and up would share scales; it must "
            f"be a multiple of {BLOCK}. Shard by experts, or lower the tensor parallelism."
        )


def _fused_experts(
    x: torch.Tensor,
    w13: torch.Tensor,
    w13_scale: torch.Tensor,
    w13_layout: str,
    w2: torch.Tensor,
    w2_scale: torch.Tensor,
    w2_layout: str,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    backend: str | None,
) -> torch.Tensor:
    tokens = AITER_MIN_TOKENS if x.shape[0] >= AITER_MIN_TOKENS else 1  # all that choosing asks
    layout = w13_layout if w13_layout == w2_layout else PLAIN
    sizes = *w2.shape, topk_ids.shape[1]
    chosen = _choose(x.device, sizes, w2.dtype, x.dtype, tokens, layout, backend)
    weights = (
        BlockScaleWeight(w13, w13_scale, w13_layout),
        BlockScaleWeight(w2, w2_scale, w2_layout),
    )
    return run_experts(chosen, x, None, *weights, topk_weights, topk_ids, expert_map)


@functools.lru_cache(maxsize=256)
def _choose(
    where: torch.device,
    sizes: tuple[int, int, int, int],
    fp8: torch.dtype,
    dtype: torch.dtype,
    tokens: int,
    layout: str,
    backend: str | None,
) -> str:
    problem = ExpertsProblem(
        **dict(zip(("experts", "hidden", "width", "top_k"), sizes, strict=True)),  # type: ignore[arg-type]
        fp8=dtype_name(fp8),
        dtype=dtype_name(dtype),
        max_tokens=tokens,
    )
    veto = functools.partial(unpadded_refusal, problem)
    return BACKENDS.choose_for_call(problem, layout, device.describe(where), backend, veto).backend


_fused_experts_op = torch.library.custom_op(
    "rocm_moe::fused_experts",
    _fused_experts,
    mutates_args=(),
    tags=(torch.Tag.needs_exact_strides,),
)
_fused_experts_op.register_fake(lambda x, *_: x.new_empty(x.shape))
