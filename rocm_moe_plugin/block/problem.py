"""An MoE block but for its tensors, and which backends can run it. Needs no torch."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..experts.problem import BACKENDS as EXPERTS
from ..experts.problem import ExpertsProblem
from ..formats.spec import EXPERTS_LAYOUTS, PLAIN
from ..planning.selection import Backend, Backends, Host
from ..topk.problem import BACKENDS as ROUTERS
from ..topk.problem import Routing

MAX_NORM_HIDDEN = 8192  # a program holds a token and two rows of the gate in registers


@dataclass(frozen=True, kw_only=True)
class MoeProblem:
    routing: Routing  # with any shared experts that are stored after the routed ones
    experts: ExpertsProblem
    # Of a shared expert in tensors of its own, with the routed experts' format and width.
    shared_layouts: tuple[str, str] | None = None
    gate_dtype: str = "bfloat16"
    bias_dtype: str | None = "float32"
    has_gate_bias: bool = False
    has_gate_input: bool = False  # the gate reads another tensor than the experts do
    has_shared_gate: bool = False
    has_expert_scale: bool = False
    takes_logits: bool = False  # the engine runs the gate, and the block starts at the router
    # If the gate's launch may take the RMSNorm before the block: what that adds to its weight.
    norm_offset: float | None = None
    max_tokens: int = 8192

    def __post_init__(self) -> None:
        routing, p = self.routing, self.experts
        known = routing.experts + routing.shared_experts
        if (known, routing.columns) != (p.global_experts or p.experts, p.top_k):
            raise ValueError(f"a router for {routing} does not fit {p}")

    @property
    def all_experts(self) -> ExpertsProblem:
        """The experts as the kernels see them, with the shared one as one more pick."""
        p, more = self.experts, int(self.shared_layouts is not None)
        known = p.global_experts and p.global_experts + more
        return replace(
            p,
            experts=p.experts + more,
            top_k=p.top_k + more,
            global_experts=known,
            max_tokens=self.max_tokens,
        )

    def __str__(self) -> str:
        first = "router" if self.takes_logits else "gate"
        return f"{first}, {self.experts}{', shared expert' if self.shared_layouts else ''}"


def _triton_refusal(problem: MoeProblem, layout: str, host: Host) -> str | None:
    if problem.routing.shared_experts and problem.shared_layouts:
        return "takes shared experts stacked with the routed ones or apart, but not both"
    refusal = ROUTERS.refusal("triton", problem.routing, PLAIN, host)
    return refusal or EXPERTS.refusal("triton", problem.all_experts, layout, host)


BACKENDS: Backends[MoeProblem] = Backends(
    __package__, "fused_moe", [Backend("triton", _triton_refusal, EXPERTS_LAYOUTS)]
)
