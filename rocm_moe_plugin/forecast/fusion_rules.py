"""When a block, or a norm and a quantiser, may be fused. Needs no engine or torch."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..block.problem import MAX_NORM_HIDDEN, MoeProblem
from ..experts.problem import ExpertsProblem
from ..formats.spec import BLOCK, BLOCK_FP8
from ..models.families import MoeModule
from ..norm_quant.problem import NormQuantProblem
from ..planning.selection import ENGINE, EngineKernel, Ownership, Plan
from ..settings import Settings
from ..topk.problem import RouterProblem, Routing

SHAPE = "gate, router and experts"  # in the report, for a block that is not planned
EXCHANGED = "tokens are exchanged between ranks after the gate"
UNMEASURED = "nothing shows it to be faster than the kernels that it would replace"

_QKV = "fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa", "qkv_proj", "q_proj", "kv_a_proj_with_mqa"
_READERS = {  # by a norm's name, the paths from its parent to the linears that may read it
    "input_layernorm": tuple(f"self_attn.{name}" for name in _QKV),
    "q_a_layernorm": ("q_b_proj",),
    "post_attention_layernorm": ("mlp.gate_up_proj",),
}
NORMS = "input_layernorm", "self_attn.q_a_layernorm", "post_attention_layernorm"  # in a layer
LINEAR_NOT_SERVED = "the linear that it feeds is left to the engine"


class Part(NamedTuple):
    """A layer of the block, with the plan that it has before the race."""

    problem: Any
    plan: Plan

    @property
    def is_readable(self) -> bool:
        """Whether we know how its weights are laid out."""
        return self.plan.engine_layout or self.plan.backend != ENGINE

    @property
    def may_be_ours(self) -> bool:
        return self.plan.backends != {ENGINE} or bool(self.plan.contenders)


class Parts(NamedTuple):
    """A block's layers. One that the plugin has not planned is None."""

    module: MoeModule
    gate_dtype: str | None  # None: it is quantised
    router: Part | None
    experts: Part | None
    shared: Sequence[Part | None] = ()  # the two linears of a shared expert that may be fused
    gated_picks: int = 0  # stacked shared experts that the engine's router gates
    takes_norm: bool = False  # the engine runs the norm before it as a module, and by itself


class Block(NamedTuple):
    problem: MoeProblem
    kernel: EngineKernel


def block_problem(parts: Parts, settings: Settings) -> Block | str:
    """Return the block's problem and what runs without it, or why its layers must run apart."""
    router, experts = parts.router, parts.experts
    named = settings.preferred("block")
    if not (experts and experts.is_readable and (named or experts.may_be_ours)):
        return "its experts are left to the engine"
    if parts.gate_dtype is None:
        return "its gate is quantised"
    p, module = experts.problem, parts.module
    if not (router := router or _softmax_router(parts, p)) or settings.mode("router") == "off":
        return "its router is left to the engine"
    for operator in "router", "experts":
        if settings.preferred(operator) not in (None, "triton") and not named:
            return f"ROCM_MOE_{operator.upper()}={settings.mode(operator)}"
    if (stacked := p.top_k - router.problem.routing.top_k) and p.global_experts:
        return "under expert parallelism, the engine deals out the stacked shared experts' work"

    shared = [part for part in parts.shared if part and part.is_readable]
    is_alike = p.format == BLOCK_FP8 and [(s.problem.n, s.problem.k) for s in shared] == [*p.shapes]
    is_ours = named or settings.preferred("linear") in (None, "triton")
    if module.takes_logits or not (is_alike and is_ours):
        shared = []  # the engine runs it beside the block
    routing = router.problem.routing
    fits = p.hidden % BLOCK == 0 and p.hidden <= MAX_NORM_HIDDEN and not p.hidden_padding
    problem = MoeProblem(
        routing=replace(routing, shared_experts=stacked),
        experts=p,
        shared_layouts=(shared[0].plan.layout, shared[1].plan.layout) if shared else None,
        gate_dtype=parts.gate_dtype,
        bias_dtype=router.problem.bias_dtype,
        has_gate_bias=module.has_gate_bias,
        has_gate_input=module.has_gate_input,
        has_shared_gate=bool(module.shared_gate and (shared or stacked)),
        has_expert_scale=bool(module.expert_scale),
        takes_logits=module.takes_logits,
        norm_offset=module.norm_offset if parts.takes_norm and fits else None,
        max_tokens=p.max_tokens,
    )
    plans = [part.plan for part in (router, experts, *shared)]
    all_ours = all(plan.backends == {"triton"} and not plan.tuned for plan in plans)
    keep = None if all_ours else UNMEASURED
    kernel = EngineKernel(
        "the unfused block", keep=keep, weights=Ownership("engine", experts.plan.layout)
    )
    return Block(problem, kernel)


def _softmax_router(parts: Parts, p: ExpertsProblem) -> Part | None:
    """Return the engine's router if it scales or gates experts, which only the block can do."""
    if not (parts.module.expert_scale or parts.gated_picks):
        return None
    experts = (p.global_experts or p.experts) - parts.gated_picks
    routing = Routing(experts, p.top_k - parts.gated_picks, scoring="softmax", has_bias=False)
    return Part(RouterProblem(routing=routing, bias_dtype=None), Plan(ENGINE))


def rescaled(block: Block, factor: float, *, shared_too: bool) -> Block:
    """Return a block that also applies a factor which the engine applies after its router."""
    routing = block.problem.routing
    shared_weight = routing.shared_weight * (factor if shared_too else 1)
    routing = replace(routing, scale=routing.scale * factor, shared_weight=shared_weight)
    return block._replace(problem=replace(block.problem, routing=routing))


class Readers(NamedTuple):
    """Where a norm stands in its model."""

    linears: list[str]
    has_residual: bool
    has_indexer: bool  # sparse attention's, which reads the norm too


class Norm(NamedTuple):
    """The facts on which an engine's policy decides whether to fuse a norm."""

    problem: NormQuantProblem
    readers: Readers
    epsilon: float | None
    unusual: str | None  # its class, unless it is a plain RMSNorm
    weight_dtype: str

    def kind_refusal(self) -> str | None:
        return self.unusual and f"this {self.unusual} is not a plain RMSNorm"


def readers_of(name: str, modules: Container[str]) -> Readers | None:
    """Return the readers of the module `name`, if it is a norm that feeds a linear."""
    parent, _, own = name.rpartition(".")
    paths = (f"{parent}.{path}" for path in _READERS.get(own, ()))
    if not (linears := [path for path in paths if path in modules]):
        return None
    has_indexer = f"{linears[0].rpartition('.')[0]}.indexer" in modules
    return Readers(linears, own != "q_a_layernorm", has_indexer)


def feeding_norms(model: Any) -> Iterator[tuple[str, Any, Readers]]:
    """Yield the name, module and readers of each norm of a loaded model that feeds a linear."""
    modules, seen = dict(model.named_modules(remove_duplicate=False)), set()
    for name, module in modules.items():
        if module not in seen and (readers := readers_of(name, modules)):
            seen.add(module)
            yield name, module, readers
