"""The public MoE block."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from ..experts.api import check_experts
from ..experts.problem import ExpertsProblem
from ..experts.shared import Pair
from ..experts.training.layer import are_trainable, autocast_operands
from ..formats.spec import PLAIN, SILU, Activation, WeightFormat
from ..formats.weight import Weight, as_weight, unflatten
from ..runtime import device
from ..runtime.gradients import autocast, is_differentiated, without_gradient
from ..runtime.tensors import FLOATS, check_tensor, dtype_name
from ..topk.problem import Routing
from .dispatch import MoeWeights, run_moe
from .problem import BACKENDS, MoeProblem
from .training import trainable_moe


def fused_moe(
    x: torch.Tensor,
    gate: torch.Tensor,
    bias: torch.Tensor | None,
    w13: torch.Tensor | Weight,
    w2: torch.Tensor | Weight,
    top_k: int,
    *,
    shared: Sequence[torch.Tensor | Weight] | None = None,
    num_groups: int = 1,
    topk_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    scoring: str = "sigmoid",
    expert_map: torch.Tensor | None = None,
    activation: Activation | None = None,
    w13_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Return the output [T, H] of an MoE block for `x` [T, H].

    The logits are x @ `gate`.T in fp32, with `gate` [E, H]. They are routed as by `select_experts`,
    and the picks run as in `fused_experts`; the keywords are theirs. `shared` is the (w13, w2) of
    an expert that every token uses with weight 1, not multiplied by `scale`: two 2-D weights,
    with the same activation and no biases. The same input gives the same bits each time.
    """
    x, w13, w2 = autocast_operands(x, w13, w2)
    w13, w2 = as_weight("w13", w13, is_w13=True), as_weight("w2", w2)
    check_experts(x, w13, w2, expert_map, activation, w13_bias, w2_bias)
    experts = w13.shape[0] if expert_map is None else expert_map.shape[0]
    check_tensor("gate", gate, FLOATS, shape=(experts, x.shape[1]), device=x.device)
    if bias is not None:
        check_tensor("bias", bias, FLOATS, shape=(experts,), device=x.device)
    pair = None if shared is None else _checked_shared(x, shared, activation or SILU, w13)
    BACKENDS.check_name(backend)

    a, routing = activation or SILU, (top_k, num_groups, topk_groups, renormalize, scale, scoring)
    weights = MoeWeights(gate, bias, w13, w2, pair, expert_map, a, w13_bias, w2_bias)
    matrices = w13, w2, *(pair or ())
    inputs = x, gate, w13_bias, w2_bias, *[t for each in matrices for t in each.parts().values()]
    trains = is_differentiated(*inputs)
    if trains and are_trainable(*matrices):
        return trainable_moe(x, weights, routing, backend)
    if not torch.compiler.is_compiling():
        y = _run(x, weights, routing, backend)
    else:
        flat = [each.flatten() for each in matrices]
        with torch.no_grad():  # the op has no backward pass, though an input may be a parameter
            y = _op(
                x, gate, bias, " ".join([each.spec.name for each in matrices]),
                [tensor for tensors, _ in flat for tensor in tensors],
                [option for _, options in flat for option in options],
                [len(part) for parts in flat for part in parts],
                expert_map, w13_bias, w2_bias, *routing,
                a.kind, a.limit, a.alpha, a.beta, a.linear_beta, a.interleaved, backend,
            )  # fmt: skip
    return without_gradient(y, "fused_moe", *inputs) if trains else y


def _checked_shared(
    x: torch.Tensor, shared: Sequence[torch.Tensor | Weight], activation: Activation, routed: Weight
) -> Pair:
    if not isinstance(shared, (tuple, list)) or len(shared) != 2:  # torch 2.9 traces no `|`
        raise TypeError(f"shared must be None or a pair (w13, w2); got {shared!r:.60}")
    if are_trainable(routed):
        shared = autocast(shared[0]), autocast(shared[1])
    w13, w2 = as_weight("shared[0]", shared[0], is_w13=True), as_weight("shared[1]", shared[1])
    for name, weight in ("shared[0]", w13), ("shared[1]", w2):
        check_tensor("x", x, weight.input_dtypes())
        check_tensor(name, weight.data, [weight.data.dtype], device=x.device)
    hidden, projections = x.shape[1], activation.projections
    if len(w13.shape) != 2 or w13.shape[0] % projections or w13.shape[1] != hidden:
        height = "2 * width" if projections == 2 else "width"
        raise ValueError(f"shared[0] must have shape ({height}, {hidden}); got {w13.shape}")
    shape = hidden, w13.shape[0] // projections
    if w2.shape != shape:
        raise ValueError(f"shared[1] must have shape {shape}; got {w2.shape}")
    if w13.spec.quantizes_inputs and w2.spec.quantizes_inputs:
        check_tensor("shared[1]", w2.data, [w13.data.dtype])
    return w13, w2


def _run(
    x: torch.Tensor, w: MoeWeights, options: tuple[Any, ...], backend: str | None
) -> torch.Tensor:
    fields: tuple[Any, ...] = len(w.gate), *options, w.bias is not None
    shared = w.shared and (w.shared[0].layout, w.shared[1].layout)
    kinds = w.w2.shape, w.w13.spec, dtype_name(x.dtype), w.expert_map is not None, shared
    try:
        routing, chosen = _choose(x.device, backend, *kinds, *fields)
    except TypeError:
        Routing(*fields)  # names the argument that the cache could not hash
        raise
    return run_moe(chosen, x, w, routing)


@functools.lru_cache(maxsize=256, typed=True)
def _choose(
    where: torch.device,
    backend: str | None,
    shape: tuple[int, int, int],
    spec: WeightFormat,
    dtype: str,
    has_map: bool,
    shared_layouts: tuple[str, str] | None,
    *fields: Any,
) -> tuple[Routing, str]:
    gpu, routing = device.describe(where), Routing(*fields)
    experts = ExpertsProblem(
        experts=shape[0],
        hidden=shape[1],
        width=shape[2],
        top_k=routing.top_k,
        fp8=gpu.fp8,
        dtype=dtype,
        global_experts=routing.experts if has_map else None,
        format=spec,
    )
    problem = MoeProblem(routing=routing, experts=experts, shared_layouts=shared_layouts)
    return routing, BACKENDS.choose_for_call(problem, PLAIN, gpu, backend).backend


@torch.library.custom_op(
    "rocm_moe::fused_moe", mutates_args=(), tags=(torch.Tag.needs_exact_strides,)
)
def _op(
    x: torch.Tensor,
    gate: torch.Tensor,
    bias: torch.Tensor | None,
    formats: str,  # of w13, w2 and then the shared expert's, with spaces between
    tensors: list[torch.Tensor],
    options: list[int],
    counts: list[int],  # for each of them, of its tensors and of its options
    expert_map: torch.Tensor | None,
    w13_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
    top_k: int,
    num_groups: int,
    topk_groups: int,
    renormalize: bool,
    scale: float,
    scoring: str,
    kind: str,
    limit: float | None,
    alpha: float,
    beta: float | None,
    linear_beta: float | None,
    interleaved: bool,
    backend: str | None,
) -> torch.Tensor:
    tensors_left, options_left = iter(tensors), iter(options)
    w13, w2, *rest = (
        unflatten(name, list(islice(tensors_left, some)), list(islice(options_left, others)))
        for name, some, others in zip(formats.split(), counts[::2], counts[1::2], strict=True)
    )
    activation = Activation(kind, limit, alpha, beta, linear_beta, interleaved)  # type: ignore[arg-type]
    shared = (rest[0], rest[1]) if rest else None
    weights = MoeWeights(gate, bias, w13, w2, shared, expert_map, activation, w13_bias, w2_bias)
    return _run(x, weights, (top_k, num_groups, topk_groups, renormalize, scale, scoring), backend)


_op.register_fake(lambda x, *_: x.new_empty(x.shape))
