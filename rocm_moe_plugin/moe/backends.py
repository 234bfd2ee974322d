"""The MoE block's backends and their guards. Needs no torch."""

from __future__ import annotations

from ..experts.backends import BACKENDS as EXPERTS
from ..formats.spec import LAYOUTS, PLAIN
from ..selection import Backend, Backends, Host
from ..topk.backends import BACKENDS as ROUTERS
from .problem import MoeProblem


def _triton_refusal(problem: MoeProblem, layout: str, host: Host) -> str | None:
    if problem.routing.shared_experts and problem.shared_layouts:
        return "takes shared experts stacked with the routed ones or apart, but not both"
    refusal = ROUTERS.refusal("triton", problem.routing, PLAIN, host)
    return refusal or EXPERTS.refusal("triton", problem.all_experts, layout, host)


BACKENDS: Backends[MoeProblem] = Backends(
    __package__, "fused_moe", [Backend("triton", _triton_refusal, LAYOUTS)]
)
