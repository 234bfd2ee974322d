"""Planning an MoE block's gate, router and experts as one call."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from sglang.srt.layers.moe import topk

from ...block.operator import MOE
from ...forecast import fusion_rules
from ...forecast.fusion_rules import Block, Part
from ...models.families import served_family
from .. import block_norm, skipped_code
from ..block_site import BlockSite, block_sites
from ..discovery import Found, Planned
from ..planner import Gather, Planner
from ..plans import PLANS
from . import compat, policy
from .experts_op import served_experts
from .hooks import Wrappers
from .protocols import Runner
from .release import READ_CODE
from .served_block import ServedAfterGate, ServedLayers, ServedMethod, own_kernels_from
from .server_facts import architecture, compute_device, option


def wrappers(planner: Planner) -> Wrappers:
    """Return no wrapper, since only loaded layers are changed."""
    return {}


def find(planner: Planner, runner: Runner, off: str | None) -> Iterator[Found]:
    """Yield a model's blocks. `off` is why none is to be fused."""
    text_config = runner.model_config.hf_text_config
    family = served_family(architecture(runner), text_config).built_by("sglang")
    for site in (
        () if runner.is_draft_worker else block_sites(runner.model, family, text_config.model_type)
    ):
        plan = functools.partial(_plan, planner, runner, site, off)
        yield Found(MOE.name, site.name, fusion_rules.SHAPE, plan)


def _plan(
    planner: Planner, runner: Runner, site: BlockSite, off: str | None, gather: Gather
) -> Planned | str:
    if planner.is_guest:
        off = off or skipped_code.unread(skipped(site), READ_CODE)
    if isinstance(posed := off or _refusal(site) or _pose(planner, runner, site), str):
        return posed
    decision = planner.plan(MOE, posed.problem, posed.kernel, compute_device(runner), gather)
    by_layers = ServedAfterGate if site.record.takes_logits else ServedLayers
    block = (ServedMethod if site.record.method else by_layers)(site, posed, decision.key)
    planner.enter(decision, site.name, block.bind, compared=block.bind_module, margin=block.margins)
    return decision.entry, block


def skipped(site: BlockSite) -> Iterator[skipped_code.Skipped]:
    """Yield SGLang's functions that a fused call skips, or that are handed a `Deferred`."""
    module, record = site.module, site.record
    if record.method:
        yield module, f"{record.method}|_append_shared_to_topk_output|_compute_router_logits"
    else:
        yield module, "forward|forward_normal.*|gate_and_topk"
    yield type(module.topk), "forward_(cuda|hip|native)"
    yield topk, "select_experts|_post_process_topk_ids"
    yield module.experts, "forward|forward_impl|run_moe_core"
    yield module.experts.dispatcher, "dispatch"
    if record.takes_logits:
        yield module, "_forward_(unfused|routed|routed_deferred)|_ep_front_overlap"
        yield getattr(module, "_hip", None), "forward_routed_a8w4|shard_front"
    if record.has_gate_input:
        yield site.model.get_submodule(site.name.rpartition(".")[0]), "forward|_next_stream"
        yield site.find(record.gate.rpartition(".")[0]), "forward"
        yield module.topk.topk_config, "custom_routing_function"


def _refusal(site: BlockSite) -> str | None:
    module, method = site.module, site.record.method
    is_deepseeks = type(module).__name__ == "DeepseekV2MoE"
    if is_deepseeks and compat.read(site.gate, "e_score_correction_bias_vl") is not None:
        return "image tokens have a bias of their own"
    if own_kernels_from(module) is None:
        return "this SGLang's block does not say when it reads the router's picks itself"
    if method and not hasattr(module, method):
        return f"this SGLang's block has no {method}"
    if method and module.experts.reduce_results:
        return "its experts add up the ranks' results themselves"
    return None


def _pose(planner: Planner, runner: Runner, site: BlockSite) -> Block | str:
    experts, router = served_experts(site.module.experts), site.module.topk
    parts = site.parts(
        None if hasattr(router, "tid2eid") else getattr(router.topk_config, "rocm_moe_part", None),
        Part(experts.problem, PLANS[experts.key]) if experts else None,
    )
    norm_stays = policy.option_refusal("norm_quant", functools.partial(option, runner))
    if not (norm_stays or planner.is_guest or planner.settings.mode("norm_quant") == "off"):
        parts = parts._replace(takes_norm=block_norm.is_as_recorded(site))
    block = fusion_rules.block_problem(parts, planner.settings)
    if isinstance(block, str) or not experts:
        return block
    return fusion_rules.rescaled(block, experts.scale, shared_too=True)
