"""Planning a whole MoE block, from the gate to the sum with the shared expert, as one call.

The block is planned after its layers, reads the weights as they have laid them out, and races
them. Only if it is to serve some batch size is the model changed, before vLLM traces it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ...block.operator import MOE
from ...forecast import fusion_rules
from ...forecast.fusion_rules import Block, Part
from ...models.families import served_family
from ...runtime.tensors import dtype_name
from .. import block_norm, skipped_code
from ..block_site import BlockSite, block_sites
from ..discovery import Found, Planned, attempt
from ..patches import Patch, require
from ..planner import Gather, Planner
from ..plans import PLANS
from . import block_norm_op, compat, guest_norm, norm_pad_pass, options, policy
from .flydsl import RacedMethod
from .layer_facts import compute_device, is_compiled, is_resident, routing_of
from .loaded_experts import served_experts
from .protocols import VllmConfig
from .release import READ_CODE
from .served_block import ServedAfterGate, ServedBlock, shared_expert, shared_linears
from .served_linear import served_linear

_GATING_ROUTER = "AiterSharedRoutedFusedMoERouter"
_PLAIN_EXPERTS = "RoutedExperts", "GptOssRoutedExperts"  # the second only loads otherwise


def patches(planner: Planner) -> list[Patch]:
    """Return a patch for the compiler: layers change once loaded. Raises if vLLM lacks a seam."""
    for name in "_forward_impl", "_select_forward", "_encode_layer_name":
        require(MoERunner, name)
    block_norm_op.norms.clear()
    return [] if planner.is_guest else [norm_pad_pass.patch()]


def find(planner: Planner, model: Any, vllm_config: VllmConfig, off: str | None) -> Iterator[Found]:
    """Yield a model's blocks. `off` is why none is to be fused."""
    text_config = vllm_config.model_config.hf_text_config
    family = served_family(vllm_config.model_config.architecture, text_config)
    for site in block_sites(model, family, text_config.model_type):
        plan = functools.partial(_plan, planner, site, vllm_config, off)
        yield Found(MOE.name, site.name, fusion_rules.SHAPE, plan)


def _plan(
    planner: Planner, site: BlockSite, vllm_config: VllmConfig, off: str | None, gather: Gather
) -> Planned | str:
    if reason := off or _refusal(site, vllm_config):
        return reason
    if planner.is_guest:
        norm = _guest_takes_norm(planner, site, vllm_config, gather)
    else:
        norm = _takes_norm(planner, site, vllm_config)
    if isinstance(posed := _pose(planner, site, vllm_config, takes_norm=norm is True), str):
        return posed
    code = skipped(site, takes_shared=bool(posed.problem.shared_layouts))
    if planner.is_guest and (reason := skipped_code.unread(code, READ_CODE)):
        return reason
    where = compute_device(site.gate.weight.device)
    decision = planner.plan(MOE, posed.problem, posed.kernel, where, gather)
    served = ServedAfterGate if posed.problem.takes_logits else ServedBlock
    block = served(site, posed, decision.key, vllm_config)
    if is_resident(block.weights().w13.data):
        planner.enter(
            decision,
            site.name,
            block.bind,
            compared=block.bind_module,
            margin=block.margins,
            stock=block.bind_stock,
            settled=block.offer,
        )
    else:
        block.offer()
    notes = (f"vLLM keeps the norm before it: {norm}",) if isinstance(norm, str) else ()
    return replace(decision.entry, notes=(*decision.entry.notes, *notes)), block


def skipped(site: BlockSite, *, takes_shared: bool) -> Iterator[skipped_code.Skipped]:
    """Yield vLLM's functions that a fused call skips or counts on, but for kernels' launches."""
    runner = site.module.experts
    if not site.record.takes_logits:  # otherwise nothing changes outside the runner's op
        yield site.module, "forward"
        yield runner, "forward|_select_forward"
        yield moe_runner, "_moe_forward(_shared)?"
    yield runner, "_forward_impl|_apply_quant_method"
    yield runner, "_maybe_(dispatch|combine|apply_shared_experts|apply_routed_scale_to_output)"
    yield runner.router, "_?select_experts"
    yield runner.routed_experts, "forward_modular"
    if takes_shared:
        yield shared_expert(runner), "forward"
    if site.record.has_gate_input:
        yield site.find(site.record.gate.rpartition(".")[0]), "forward|routing_function"


def _refusal(site: BlockSite, vllm_config: VllmConfig) -> str | None:
    if not _runs_plain_op(runner := site.module.experts, site.record.runner):
        return f"the model runs it through its own {type(runner).__name__}"
    if (kind := type(runner.routed_experts).__name__) not in _PLAIN_EXPERTS:
        return f"the model runs it through its own {kind}"
    parallel = runner.moe_config.moe_parallel_config
    if parallel.dp_size > 1 or parallel.pcp_size > 1 or runner.moe_config.is_sequence_parallel:
        return fusion_rules.EXCHANGED
    if parallel.enable_eplb:
        return options.EPLB
    if compat.records_routing(vllm_config) or runner.router.capture_fn is not None:
        return options.RECORDED
    return options.LORA if vllm_config.lora_config else skipped_code.hooked([site.gate])


def _runs_plain_op(runner: Any, subclass: str | None) -> bool:
    """Return whether a runner is vLLM's own, or the named subclass with the same code in its op."""
    kind, inside = type(runner), ("_forward_impl", "_apply_quant_method")
    return kind is MoERunner or (
        kind.__name__ == subclass and all(getattr(kind, n) is getattr(MoERunner, n) for n in inside)
    )


def _pose(
    planner: Planner, site: BlockSite, vllm_config: VllmConfig, *, takes_norm: bool
) -> Block | str:
    runner, experts = site.module.experts, served_experts(site.module.experts.routed_experts)
    router = getattr(runner.router, "rocm_moe_plan", None)
    routed = Part(experts.problem, PLANS[experts.plan]) if experts and experts.is_fusable else None
    if isinstance(method := runner.routed_experts.quant_method, RacedMethod):
        routed = Part(method.problem, PLANS[method.key])
    parts = site.parts(router and router.part, routed)
    parts = parts._replace(takes_norm=takes_norm)
    if (shared := shared_expert(runner)) and not skipped_code.hooked(shared.modules()):
        parts = parts._replace(shared=list(map(_linear_part, shared_linears(runner))))
    if type(runner.router).__name__ == _GATING_ROUTER and runner.router.renormalize:
        parts = parts._replace(gated_picks=int(runner.shared_expert_gate is not None))
    dtype = dtype_name(runner.moe_config.in_dtype)
    block = policy.fused_block(parts, dtype, planner.settings, is_guest=planner.is_guest)
    if isinstance(block, str):
        return block
    takes_logits = block.problem.takes_logits
    columns = block.problem.experts.hidden if takes_logits else site.gate.weight.shape[1]
    if columns + block.problem.experts.hidden_padding != runner.moe_config.hidden_dim:
        return policy.PADDED_BLOCK
    routing = block.problem.routing
    stacked = routing.shared_experts  # then the runner scales their part too
    if parts.router and stacked != routing_of(runner.router, routing.experts).shared_experts:
        return "its router does not pick the fused shared experts"
    if takes_logits or (shared and not block.problem.shared_layouts):
        return block  # the runner adds the two results, and scales ours
    return fusion_rules.rescaled(block, runner.routed_scaling_factor, shared_too=bool(stacked))


def _takes_norm(planner: Planner, site: BlockSite, vllm_config: VllmConfig) -> bool:
    return _runs_norm_apart(planner, site, vllm_config) and block_norm.is_as_recorded(site)


def _guest_takes_norm(
    planner: Planner, site: BlockSite, vllm_config: VllmConfig, gather: Gather
) -> bool | str:
    """Return whether every rank may take the norm, or what one could not prove of it."""

    def prove(_: Gather) -> bool | str:
        offset = site.record.norm_offset
        if offset is None or not _runs_norm_apart(planner, site, vllm_config):
            return False
        return guest_norm.block_refusal(site, offset) or block_norm.is_as_recorded(site)

    heard = gather(own := attempt(planner, "the norm before a block", prove))
    if own is True and (reasons := [each for each in heard if isinstance(each, str)]):
        return f"on another rank, {reasons[0]}"
    return all(heard) if own is True else own


def _runs_norm_apart(planner: Planner, site: BlockSite, vllm_config: VllmConfig) -> bool:
    """Return whether the norm before a block is a launch that vLLM fuses with no other."""
    passes = vllm_config.compilation_config.pass_config
    if planner.settings.mode("norm_quant") == "off":
        return False
    if passes.fuse_allreduce_rms or compat.shards_norms(passes) or not is_compiled(vllm_config):
        return False
    return is_resident(site.gate.weight)


def _linear_part(layer: Any) -> Part | None:
    served = served_linear(layer)
    return Part(served.problem, PLANS[served.plan]) if served and served.plan else None
