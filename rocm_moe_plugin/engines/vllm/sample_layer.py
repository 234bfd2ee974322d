"""The two sample layers on which ours race a kernel of vLLM's that repacks its weights.

vLLM pads a layer as it builds it, so the race comes before any weight is loaded. Each sample is a
twin of the half-built layer, which a copy of its quantisation method completes.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

from ...experts.case import ExpertsCheck
from ...experts.problem import ExpertsProblem
from ...planning.selection import EngineKernel
from ...topk.dispatch import run_router
from ...topk.problem import Routing
from .. import sample_race
from ..planner import Planner
from ..plans import PLANS
from ..sample_race import KEY, Sides, empty_twin, load
from . import cache_key, four_bit, options
from .experts_kernel import experts_class
from .layer_facts import part_name, remember_layer
from .race_workspace import race_workspace

UNPICKED = -30.0  # a logit far below that of any pick


def after_race(
    planner: Planner,
    layer: Any,
    method: Any,
    problem: ExpertsProblem,
    engine: EngineKernel,
    where: torch.device,
) -> EngineKernel:
    """Return vLLM's kernel as the race on a sample of this layer leaves it."""
    config = get_current_vllm_config()
    given = {
        "enable_sleep_mode": config.model_config.enable_sleep_mode,
        "enable_cumem_allocator": config.model_config.enable_cumem_allocator,
        "enable_eplb": config.parallel_config.enable_eplb,
        "weight_transfer_config": config.weight_transfer_config,
    }
    if reason := options.sample_refusal(given):
        return replace(engine, keep=reason)
    build = functools.partial(_sides, layer, method)
    with race_workspace() as renew:
        engine = sample_race.after_race(planner, problem, engine, where, build, renew)
    if not engine.keep:  # a graph that was compiled at another start may pad their input
        cache_key.traced[f"{layer.layer_name}.routed_experts"] = "as loaded"
    return engine


def _sides(layer: Any, method: Any, sample: ExpertsProblem, drawn: ExpertsCheck) -> Sides:
    ours, vllms = (_twin(layer, method, sample, drawn.weights[0].data.device) for _ in range(2))
    four_bit.take_over(ours.quant_method)
    ours.quant_method.experts_cls = experts_class(TritonExperts, sample, KEY)
    _complete(vllms, sample, drawn, shares=False)
    _complete(ours, sample, drawn, shares=True)
    bind_ours = _bind_ours_with_router if vllms.quant_method.is_monolithic else _bind
    return Sides(functools.partial(bind_ours, ours), functools.partial(_bind, vllms))


def _twin(layer: Any, method: Any, sample: ExpertsProblem, where: torch.device) -> Any:
    """Return a layer with no weights yet, which has all of the sample's experts to itself."""
    twin, config = empty_twin(layer), copy.copy(layer.moe_config)
    config.moe_parallel_config = config.moe_parallel_config.make_no_parallel()
    config.num_experts = config.num_local_experts = config.num_logical_experts = sample.experts
    config.intermediate_size = config.intermediate_size_per_partition = sample.width
    config.intermediate_size_per_partition_unpadded = sample.width
    twin.top_k = config.experts_per_token = sample.top_k
    twin.global_num_experts = twin.local_num_experts = sample.experts
    twin._expert_map = twin.expert_mask = twin.hash_indices_table = None
    twin.apply_router_weight_on_input = False
    bias = torch.zeros(sample.experts, dtype=torch.float32, device=where)
    twin.e_score_correction_bias = None if layer.e_score_correction_bias is None else bias
    if twin.num_expert_group:  # a sample has too few experts for its groups
        twin.num_expert_group = twin.topk_group = 1
    twin.moe_config, twin.quant_method = config, copy.copy(method)
    twin.quant_method.moe = config
    remember_layer(config, twin)
    return twin


def _complete(twin: Any, sample: ExpertsProblem, drawn: ExpertsCheck, *, shares: bool) -> None:
    """Have a twin's method pad, create and process its weights. `shares` spares a copy."""
    config, method = twin.moe_config, twin.quant_method
    sizes = sample.hidden, sample.width, config.in_dtype, config.moe_parallel_config
    hidden, width = method.maybe_roundup_sizes(*sizes)
    twin.hidden_size = config.hidden_dim = hidden
    twin.intermediate_size_per_partition = config.intermediate_size_per_partition = width
    method.create_weights(
        layer=twin,
        num_experts=sample.experts,
        hidden_size=hidden,
        intermediate_size_per_partition=width,
        params_dtype=twin.params_dtype,
        weight_loader=lambda *_, **__: None,  # the twin's own would keep it alive
    )
    halves = 1 if sample.activation.interleaved else sample.activation.projections
    for gemm, weight, projections in zip(("w13", "w2"), drawn.weights, (halves, 1), strict=True):
        tensors = {part_name(twin, gemm, part): values for part, values in weight.parts().items()}
        if sample.has_bias:
            tensors[f"{gemm}_bias"] = drawn.biases[f"{gemm}_bias"]
        for name, values in tensors.items():
            load(getattr(twin, name), values, projections, shares=shares)
    method.process_weights_after_loading(twin)


def _bind(
    twin: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
) -> Callable[[], torch.Tensor]:
    """Return a twin's call, on input that is padded already, as a model's norm leaves it."""
    hidden = x.shape[1]
    if padding := twin.moe_config.hidden_dim - hidden:
        x = torch.nn.functional.pad(x, (0, padding))
    if twin.quant_method.is_monolithic:
        logits = _logits(twin, weights, ids)
        return lambda: twin.forward_monolithic(x, logits)[:, :hidden]
    return lambda: twin.forward_modular(x, weights, ids)[:, :hidden]


def _bind_ours_with_router(
    twin: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
) -> Callable[[], torch.Tensor]:
    """Return the call of our router and our experts, to set beside a kernel that does both."""
    logits, bias = _logits(twin, weights, ids), twin.e_score_correction_bias
    routing = Routing(
        experts=twin.global_num_experts,
        top_k=twin.top_k,
        renormalize=twin.renormalize,
        scale=twin.routed_scaling_factor,
        scoring=twin.scoring_func,
        has_bias=bias is not None,
    )
    return lambda: twin.forward_modular(x, *run_router(PLANS[KEY].backend, logits, bias, routing))


def _logits(twin: Any, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Return logits from which every router makes these picks."""
    logits = weights.new_full((len(ids), twin.global_num_experts), UNPICKED)
    return logits.scatter_(1, ids.long(), weights.log()).to(twin.moe_config.router_logits_dtype)
