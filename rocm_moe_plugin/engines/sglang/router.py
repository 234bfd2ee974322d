"""Our router, in place of the gate functions that SGLang's `select_experts` calls.

`select_experts` itself stays, since around the gate it remaps experts, appends shared ones and
masks padding. A gate is not told its layer, so plans are kept by shape.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.moe import topk
from torch.compiler import is_dynamo_compiling

from ...forecast.fusion_rules import Part
from ...forecast.releases import as_guest
from ...planning.report import Entry, left_to_engine
from ...planning.selection import ENGINE
from ...runtime.tensors import dtype_name
from ...topk.case import pick_margins
from ...topk.dispatch import empty_outputs, run_router
from ...topk.operator import ROUTER
from ...topk.problem import RouterProblem, Routing
from ..discovery import attempt
from ..planner import Decision, Gather, Planner
from ..plans import PLANS, step_now
from . import compat, gate_bypass, policy
from .hooks import Hook, Wrappers, by_name, hand_back
from .protocols import Runner, TopKConfig
from .server_facts import architecture, compute_device, max_tokens

Routed = tuple[torch.Tensor, torch.Tensor]
# experts, top_k, groups, groups kept, renormalize, scoring, shared experts, has a bias
Shape = tuple[int, int, int, int, bool, str, int, bool]

# Each gate, and its scoring when the call names none.
_GATES = {
    "biased_grouped_topk": "sigmoid",
    "biased_topk_impl": "sigmoid",
    "biased_topk_jit_kernel_impl": "sigmoid",
    "fused_topk": "softmax",
    "fused_topk_native": "softmax",
    "grouped_topk": "softmax",
}
# Any other argument that is set asks for something that only SGLang's own gates do. The caller
# masks the rows named by `dp_pad_rows`, and appends `num_shared_append` columns, unless the gate
# has done so.
_UNDERSTOOD = {
    "apply_routed_scaling_factor_on_output",
    "correction_bias",
    "dp_pad_rows",
    "expert_location_dispatch_info",
    "gating_output",
    "hidden_states",
    "num_expert_group",
    "num_fused_shared_experts",
    "num_shared_append",
    "num_token_non_padded",
    "renormalize",
    "routed_scaling_factor",
    "router_logits_partials",
    "scoring_func",
    "sqrtsoftplus_log1p",
    "topk",
    "topk_group",
}
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")

_gate_masks_padding = compat.read(topk, "_fused_gate_masks_padded_rows")

plans: dict[Shape, str] = {}  # keys of PLANS
_unplanned_calls: list[None] = []  # has an item while a router that is SGLang's runs


class _GateHook(Hook):
    """A hook that hands SGLang its own batches before it reads the rest of a call."""

    def __call__(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (plans and self.active) or _unplanned_calls:
            return original(*args, **kwargs)
        if "gating_output" in kwargs and not is_dynamo_compiling():
            tokens = kwargs["gating_output"].shape[0]
            for key in plans.values():
                if step_now(key, tokens).backend != ENGINE:
                    break
            else:
                return original(*args, **kwargs)
        return self.wrapper(original, *args, **kwargs)


def wrappers(planner: Planner) -> Wrappers:
    targets = {f"{topk.__name__}.{gate}": gate for gate in _GATES if compat.read(topk, gate)}
    return {
        target: _GateHook(target, functools.partial(_gate, _GATES[gate]))
        for target, gate in targets.items()
    }


def plan_router(
    planner: Planner, runner: Runner, layer: Any, gather: Gather, name: str, off: str | None = None
) -> Entry:
    """Choose a backend for a `TopK` layer. `off` is why no router is to be ours."""
    choose = functools.partial(_choose, planner, runner, layer, off)
    chosen = attempt(planner, "the router", choose, gather)
    if isinstance(chosen, str):
        return left_to_engine("router", type(layer).__name__, chosen)
    if isinstance(chosen, Entry):
        return chosen
    (problem, decision), config = chosen, layer.topk_config
    config.rocm_moe_part = Part(problem, decision.plan)
    gate_bypass.rehook()  # an earlier model's routers may have been SGLang's
    if decision.plan.backends != {ENGINE} or decision.race:
        if plans.setdefault(_shape(problem.routing), decision.key) == decision.key:
            bias, routing = config.correction_bias, problem.routing
            margin = functools.partial(pick_margins, bias=bias, routing=routing)
            bind = functools.partial(_bind, config)
            planner.enter(
                decision,
                name,
                bind,
                margin=margin,
                stock=lambda logits: functools.partial(_unplanned, bind(logits)),
            )
        compat.keep_bias_in_fp32(config, problem.bias_dtype == "float32" and not planner.is_guest)
    if problem.bias_dtype in (None, "float32"):
        return decision.entry
    note = f"SGLang stores the correction bias as {problem.bias_dtype}, which rounds it"
    return replace(decision.entry, notes=(*decision.entry.notes, note))


def _choose(
    planner: Planner, runner: Runner, layer: Any, off: str | None, gather: Gather
) -> tuple[RouterProblem, Decision] | Entry:
    """Return a router's problem and plan, or its entry if it is refused. No layer is changed."""
    config = layer.topk_config
    if off:
        return left_to_engine("router", f"top-{config.top_k}", off)
    shared = compat.shared_slots(config)
    try:
        routing = _routing(runner, config, shared)
    except (TypeError, ValueError) as reason:
        return left_to_engine("router", f"top-{config.top_k}", str(reason))
    where, bias = compute_device(runner), config.correction_bias
    # SGLang renames DeepSeek-V4.1's architecture to V4's.
    is_v41 = compat.read(config, "sqrtsoftplus_log1p")
    model = "DeepseekV41ForCausalLM" if is_v41 else architecture(runner)
    problem = RouterProblem(
        routing=routing,
        max_tokens=max_tokens(runner),
        logits_dtypes=tuple(dict.fromkeys(("float32", dtype_name(runner.model_config.dtype)))),
        bias_dtype=None if bias is None else dtype_name(bias.dtype),
        grouped=config.use_grouped_topk,
    )
    for variable in policy.JIT_ROUTER, policy.RADIX_ROUTER:
        compat.read(envs, variable)  # the policy would take a renamed one to be unset
    engine = policy.router_kernel(problem, bool(shared), model, planner.host(where), os.environ)
    if isinstance(engine, str):
        return left_to_engine("router", str(routing), engine)
    engine = as_guest(engine) if planner.is_guest else engine
    return problem, planner.plan(ROUTER, problem, engine, where, gather)


def give_back_losers(layers: Sequence[Any]) -> None:
    """Keep from our gates the routers that are SGLang's, and unhook the gates if all are."""
    ours = {shape for shape, key in plans.items() if PLANS[key].backends != {ENGINE}}
    if not ours:
        plans.clear()
        gate_bypass.unhook(_GATES)
    served: dict[str, list[Any]] = {}
    for layer in layers:
        config = getattr(layer, "topk_config", None)
        if part := getattr(config, "rocm_moe_part", None):
            if (shape := _shape(part.problem.routing)) in ours:
                served.setdefault(plans[shape], []).append(layer)
            else:
                compat.keep_bias_in_fp32(config, False)
        elif ours:  # a gate would take it for a planned router of its shape
            layer.forward = functools.partial(_unplanned, layer.forward)
    for key, routers in served.items():
        if len(served) == 1 and len(routers) > 2:
            gate_bypass.between(routers[0], routers[-1], key, _GATES)


def _unplanned(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _unplanned_calls.append(None)
    try:
        return forward(*args, **kwargs)
    finally:
        _unplanned_calls.pop()


def _bind(config: TopKConfig, logits: torch.Tensor) -> Callable[[], Any]:
    """Return a call for the race. No gate reads the hidden states, so the logits stand in."""
    return lambda: topk.select_experts(logits, logits, config, layer_id=0)


def _routing(runner: Runner, config: TopKConfig, shared: int) -> Routing:
    """Return what the gate computes, or raise ValueError if only SGLang can compute it."""
    if config.custom_routing_function is not None:
        raise ValueError("the model has a routing function of its own")
    if config.output_format not in (None, topk.TopKOutputFormat.STANDARD):
        raise ValueError("the experts' kernel does its own routing")
    bias, grouped, scoring = config.correction_bias, config.use_grouped_topk, config.scoring_func
    if grouped and bias is not None:
        scoring = "sigmoid"
    elif grouped and compat.groups_are_always_softmax(topk):
        scoring = "softmax"
    asked, factor = config.apply_routed_scaling_factor_on_output, config.routed_scaling_factor
    scale = _scale(grouped and bias is not None, scoring, asked, factor)
    says_who_scales = compat.read(topk, "is_routed_scaling_factor_fused_in_topk")
    if scoring == "sqrtsoftplus" and scale != 1 and not (asked or says_who_scales):
        raise ValueError("this SGLang does not say whether its gate applies the routed scale")
    per_rank = compat.read(topk, "has_per_rank_fused_shared_slots")
    in_gate = 0 if topk._use_aiter or per_rank(shared) else shared
    return Routing(
        experts=_count_experts(runner) if bias is None else len(bias),
        top_k=config.top_k - shared,
        shared_experts=in_gate,
        shared_weight=_shared_weight(in_gate, asked, factor),
        num_groups=config.num_expert_group if grouped else 1,
        topk_groups=config.topk_group if grouped else 1,
        renormalize=config.renormalize,
        scale=scale,
        scoring=scoring,
        has_bias=bias is not None,
    )


def _count_experts(runner: Runner) -> int:
    for name in _EXPERT_COUNTS:
        if count := getattr(runner.model_config.hf_text_config, name, None):
            return count
    raise ValueError(f"the model's config has none of {', '.join(_EXPERT_COUNTS)}")


def _shape(r: Routing) -> Shape:
    sizes = r.experts, r.top_k, r.num_groups, r.topk_groups
    return *sizes, r.renormalize, r.scoring, r.shared_experts, r.has_bias


def _scale(biased_groups: bool, scoring: str, asked: bool | None, factor: float | None) -> float:
    """Return the factor that the gate applies.

    With aiter on, two kinds of gate scale, asked or not.
    """
    scales = asked or (topk._use_aiter and (biased_groups or scoring == "sqrtsoftplus"))
    return float(factor) if scales and factor is not None else 1.0


def _shared_weight(shared: int, asked: bool | None, factor: float | None) -> float:
    """Return the shared expert's weight, which undoes the routed scale if the model applies it."""
    return 1 / factor if shared and factor and not asked else 1.0


def _gate(
    default_scoring: str, stock: Callable[..., Routed], /, *args: Any, **kwargs: Any
) -> Routed:
    call = by_name(stock, args, kwargs)
    scoring = call.get("scoring_func", default_scoring)
    if reason := _call_refusal(call, scoring):
        hand_back("router", reason)
        return stock(*args, **kwargs)
    bias, asked = call.get("correction_bias"), call.get("apply_routed_scaling_factor_on_output")
    biased_groups = "num_expert_group" in call and bias is not None
    factor, planned = call.get("routed_scaling_factor"), _call_shape(call, scoring)
    key, compiling, tokens = plans[planned], is_dynamo_compiling(), call["gating_output"].shape[0]
    # A compiled graph cannot go back to SGLang's gate, so it is ours only if every batch is.
    if ENGINE in (PLANS[key].backends if compiling else [step_now(key, tokens).backend]):
        return stock(*args, **kwargs)
    if (partials := call.get("router_logits_partials")) is not None:  # of split-K, not yet summed
        topk.rocm_router_reduce_partials(partials, call["gating_output"])
    options, shared = planned[1:6], planned[6]
    scales = _scale(biased_groups, scoring, asked, factor), _shared_weight(shared, asked, factor)
    run = _route_op if compiling else _route
    return run(call["gating_output"], bias, *options, shared, *scales)


def _call_shape(call: dict[str, Any], scoring: str) -> Shape:
    groups, kept = call.get("num_expert_group") or 1, call.get("topk_group") or 1
    if groups == kept:  # as in `Routing`, groups that are all kept count as one
        groups = kept = 1
    experts, has_bias = call["gating_output"].shape[1], call.get("correction_bias") is not None
    shared = 0 if topk._use_aiter else call.get("num_fused_shared_experts") or 0
    sizes = int(experts), call["topk"] - shared, groups, kept
    return *sizes, bool(call["renormalize"]), scoring, shared, has_bias


def _call_refusal(call: dict[str, Any], scoring: str) -> str | None:
    for name, value in call.items():
        if name not in _UNDERSTOOD and value is not None:
            return f"it passes {name}"
    if call.get("num_token_non_padded") is not None and _gate_masks_padding(scoring):
        return "it counts on the gate to mask padding rows"
    bias = call.get("correction_bias")
    if bias is not None and bias.shape != call["gating_output"].shape[1:]:
        return "its bias is not one value for each logit of a token"
    return None if _call_shape(call, scoring) in plans else "no router of its shape is ours"


def _route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    top_k: int,
    groups: int,
    kept: int,
    renormalize: bool,
    scoring: str,
    shared: int,
    scale: float,
    shared_weight: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    routing = _cached_routing(
        experts=logits.shape[1],
        top_k=top_k,
        num_groups=groups,
        topk_groups=kept,
        renormalize=renormalize,
        scale=scale,
        scoring=scoring,
        has_bias=bias is not None,
        shared_experts=shared,
        shared_weight=shared_weight,
    )
    backend = step_now(plans[_shape(routing)], logits.shape[0]).backend
    return run_router(backend, logits, None if bias is None else bias.data, routing)


_cached_routing = functools.cache(Routing)
_route_op = torch.library.custom_op("rocm_moe::sglang_route", _route, mutates_args=())


@_route_op.register_fake
def _(logits: torch.Tensor, bias: Any, top_k: int, *rest: Any) -> Routed:
    *_, shared, _, _ = rest
    return empty_outputs(logits, top_k + shared)
