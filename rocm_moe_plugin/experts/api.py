"""The public fused experts."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..formats.spec import BLOCK_FP8, FLYDSL, PLAIN, SILU, Activation, WeightFormat
from ..formats.weight import Weight, as_weight, unflatten
from ..runtime import device
from ..runtime.gradients import is_differentiated, without_gradient
from ..runtime.tensors import FLOATS, INTEGERS, check_tensor, dtype_name
from .dispatch import run_experts
from .problem import AITER_MIN_TOKENS, BACKENDS, ExpertsProblem, unpadded_refusal
from .training.layer import are_trainable, autocast_operands, trainable_experts


def fused_experts(
    x: torch.Tensor,
    w13: torch.Tensor | Weight,
    w2: torch.Tensor | Weight,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    expert_map: torch.Tensor | None = None,
    activation: Activation | None = None,
    w13_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Return, for each token of `x` [T, H], the sum of its experts' MLPs times `topk_weights`.

    `w13` [E, 2I, H] has the gate's rows and then the up projection's, unless `activation` says
    that they are interleaved, or that there is no gate and it is [E, I, H]. `w2` is [E, H, I].
    Each is a tensor of x's 16-bit type, or comes from a `prepare_*weight` function.
    `activation=None` is silu(gate) * up. A bias has a value for each row, and `w2_bias` is added
    before the routing weight. `expert_map` gives each id of `topk_ids` [T, k] its index among the
    E, or -1. An id of -1, or any that names none of the E, adds exactly zero.
    `backend=None` chooses; a named backend runs or raises.
    """
    x, w13, w2 = autocast_operands(x, w13, w2)
    w13, w2 = as_weight("w13", w13, is_w13=True), as_weight("w2", w2)
    check_experts(x, w13, w2, expert_map, activation, w13_bias, w2_bias)
    check_tensor("topk_ids", topk_ids, INTEGERS, device=x.device)
    if topk_ids.dim() != 2 or topk_ids.shape[0] != x.shape[0] or topk_ids.shape[1] == 0:
        raise ValueError(
            f"topk_ids must have shape ({x.shape[0]}, k) with k > 0; got {tuple(topk_ids.shape)}"
        )
    check_tensor("topk_weights", topk_weights, FLOATS, shape=topk_ids.shape, device=x.device)
    BACKENDS.check_name(backend)

    a, routed = activation or SILU, (topk_weights, topk_ids, expert_map)
    inputs = x, topk_weights, w13_bias, w2_bias, *w13.parts().values(), *w2.parts().values()
    trains = is_differentiated(*inputs)
    if trains and are_trainable(w13, w2):
        return trainable_experts(x, w13.data, w2.data, *routed, w13_bias, w2_bias, a, backend)
    if not torch.compiler.is_compiling():
        y = _run(x, w13, w2, *routed, w13_bias, w2_bias, a, backend)
    else:
        with torch.no_grad():  # the op has no backward pass, though an input may be a parameter
            y = _op(
                x, w13.spec.name, *w13.flatten(), w2.spec.name, *w2.flatten(), *routed,
                w13_bias, w2_bias, a.kind, a.limit, a.alpha, a.beta, a.linear_beta, a.interleaved,
                backend,
            )  # fmt: skip
    return without_gradient(y, "fused_experts", *inputs) if trains else y


def check_experts(
    x: torch.Tensor,
    w13: Weight,
    w2: Weight,
    expert_map: torch.Tensor | None,
    activation: Activation | None,
    w13_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
) -> None:
    """Raise, quoting the value, unless these arguments of `fused_experts` fit one another."""
    if activation is not None and not isinstance(activation, Activation):
        raise TypeError(f"activation must be None or an Activation; got {activation!r:.60}")
    if w13.layout == FLYDSL and activation and activation.interleaved:
        raise ValueError(f"w13 in layout {FLYDSL!r} has the gate's rows first; got {activation}")
    projections = (activation or SILU).projections
    if len(w13.shape) != 3 or w13.shape[1] % projections:
        height = "2 * width" if projections == 2 else "width"
        raise ValueError(f"w13 must have shape (experts, {height}, hidden); got {w13.shape}")
    (experts, rows, hidden), where = w13.shape, w13.data.device
    shape = experts, hidden, rows // projections
    if w2.shape != shape:
        raise ValueError(f"w2 must have shape {shape}; got {w2.shape}")
    both_fp8 = w13.spec.quantizes_inputs and w2.spec.quantizes_inputs
    check_tensor("w2", w2.data, [(w13 if both_fp8 else w2).data.dtype], device=where)

    for weight in w13, w2:
        check_tensor("x", x, weight.input_dtypes(), device=where)
    if x.dim() != 2 or x.shape[1] != hidden:
        raise ValueError(f"x must have shape (tokens, {hidden}); got {tuple(x.shape)}")
    if expert_map is not None:
        check_tensor("expert_map", expert_map, INTEGERS, device=where)
        if expert_map.dim() != 1 or expert_map.shape[0] == 0:
            raise ValueError(
                f"expert_map must have an entry for each id; got shape {tuple(expert_map.shape)}"
            )
    for name, bias, n in ("w13_bias", w13_bias, rows), ("w2_bias", w2_bias, hidden):
        if bias is not None:
            check_tensor(name, bias, FLOATS, shape=(experts, n), device=where)


def _run(
    x: torch.Tensor,
    w13: Weight,
    w2: Weight,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    w13_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
    activation: Activation,
    backend: str | None,
) -> torch.Tensor:
    tokens = AITER_MIN_TOKENS if x.shape[0] >= AITER_MIN_TOKENS else 1  # all that choosing asks
    layout = w13.layout if w13.layout == w2.layout else PLAIN
    spec = w2.spec if w13.spec == BLOCK_FP8 else w13.spec  # aiter needs both to be block FP8
    has_bias = w13_bias is not None or w2_bias is not None
    sizes, dtypes = (*w2.shape, topk_ids.shape[1], tokens), (w2.data.dtype, x.dtype)
    chosen = _choose(x.device, sizes, dtypes, spec, activation, has_bias, layout, backend)
    return run_experts(
        chosen, x, None, w13, w2, topk_weights, topk_ids, expert_map,
        activation=activation, w13_bias=w13_bias, w2_bias=w2_bias,
    )  # fmt: skip


@functools.lru_cache(maxsize=256)
def _choose(
    where: torch.device,
    sizes: tuple[int, ...],
    dtypes: tuple[torch.dtype, torch.dtype],
    spec: WeightFormat,
    activation: Activation,
    has_bias: bool,
    layout: str,
    backend: str | None,
) -> str:
    gpu, names = device.describe(where), ("experts", "hidden", "width", "top_k", "max_tokens")
    fields: dict[str, Any] = dict(zip(names, sizes, strict=True))
    problem = ExpertsProblem(
        **fields,
        fp8=dtype_name(dtypes[0]) if spec.quantizes_inputs else gpu.fp8,
        dtype=dtype_name(dtypes[1]),
        format=spec,
        activation=activation,
        has_bias=has_bias,
    )
    veto = functools.partial(unpadded_refusal, problem)
    return BACKENDS.choose_for_call(problem, layout, gpu, backend, veto).backend


@torch.library.custom_op(
    "rocm_moe::fused_experts", mutates_args=(), tags=(torch.Tag.needs_exact_strides,)
)
def _op(
    x: torch.Tensor,
    w13_format: str,
    w13: list[torch.Tensor],
    w13_options: list[int],
    w2_format: str,
    w2: list[torch.Tensor],
    w2_options: list[int],
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    w13_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
    kind: str,
    limit: float | None,
    alpha: float,
    beta: float | None,
    linear_beta: float | None,
    interleaved: bool,
    backend: str | None,
) -> torch.Tensor:
    first, second = unflatten(w13_format, w13, w13_options), unflatten(w2_format, w2, w2_options)
    activation = Activation(kind, limit, alpha, beta, linear_beta, interleaved)  # type: ignore[arg-type]
    routed = topk_weights, topk_ids, expert_map
    return _run(x, first, second, *routed, w13_bias, w2_bias, activation, backend)


_op.register_fake(lambda x, *_: x.new_empty(x.shape))
