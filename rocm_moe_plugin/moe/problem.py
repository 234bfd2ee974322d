"""An MoE block in serving: everything about it but its tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..experts.problem import ExpertsProblem
from ..topk.routing import Routing


@dataclass(frozen=True, kw_only=True)
class MoeProblem:
    routing: Routing  # with any shared experts that are stored after the routed ones
    experts: ExpertsProblem
    # Of a shared expert in tensors of its own, with the routed experts' format and width.
    shared_layouts: tuple[str, str] | None = None
    gate_dtype: str = "bfloat16"
    bias_dtype: str | None = "float32"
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
        return f"gate, {self.experts}{', shared expert' if self.shared_layouts else ''}"
