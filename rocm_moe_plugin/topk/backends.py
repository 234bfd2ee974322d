"""The router's backends and their guards. Needs no torch."""

from __future__ import annotations

from ..selection import Backend, Backends, Host
from .routing import Routing

MAX_EXPERTS = 1024
MAX_TOP_K = 32
# For these expert counts, aiter's softmax kernel has no tie-break across lanes at any batch size:
# two experts with equal logits are both struck out, and only one of them is picked.
_AITER_SOFTMAX_LOSES_TIES = (64, 128, 256, 384, 640)


def _aiter_refusal(routing: Routing, layout: str, host: Host) -> str | None:
    """Why aiter cannot route. It checks little itself: it misroutes silently, or aborts."""
    kernel_refusal = _grouped_topk_refusal if routing.scoring == "sigmoid" else _topk_gating_refusal
    return kernel_refusal(routing, host) or _size_refusal(routing)


def _topk_gating_refusal(routing: Routing, host: Host) -> str | None:
    # This binding came with aiter 0.1.20. Before that, softmax silently ignored `need_renorm`.
    if reason := host.aiter_refusal("topk_gating_fwd"):
        return reason
    if routing.num_groups > 1:
        return f"routes groups by sigmoid only, not {routing.scoring}"
    if routing.scoring == "softmax" and routing.experts in _AITER_SOFTMAX_LOSES_TIES:
        return f"its softmax kernel for {routing.experts} experts loses one when two logits tie"
    return None


def _grouped_topk_refusal(routing: Routing, host: Host) -> str | None:
    if reason := host.aiter_refusal("biased_grouped_topk"):
        return reason
    if not routing.has_bias:
        return "needs a correction bias"
    return aiter_groups_refusal(routing)


def aiter_groups_refusal(routing: Routing) -> str | None:
    """Return why aiter's `biased_grouped_topk` would misroute these groups, or None."""
    if routing.num_groups not in (1, 8):
        return f"scores 1 or 8 groups correctly, not {routing.num_groups}"
    if routing.num_groups == 8 and routing.group_size % 4:  # it loads four experts at a time
        return f"needs groups of a multiple of 4 experts, not {routing.group_size}"
    return None


def _triton_refusal(routing: Routing, layout: str, host: Host) -> str | None:
    return _size_refusal(routing) or host.triton_refusal()


def _sgl_kernel_refusal(routing: Routing, layout: str, host: Host) -> str | None:
    if routing.scoring != "sigmoid":
        return f"scores by sigmoid only, not {routing.scoring}"
    if routing.num_groups == 1:
        return host.sgl_kernel_refusal("topk_sigmoid")
    if not (routing.has_bias and routing.renormalize):
        return "routes groups only with a bias and renormalised weights"
    if routing.experts.bit_count() > 1 or not 8 <= routing.group_size <= 32:
        return "routes groups only of 8, 16 or 32 experts, and a power of two in all"
    if routing.num_groups > host.device.wave_size:
        return f"routes at most {host.device.wave_size} groups, not {routing.num_groups}"
    return host.sgl_kernel_refusal("moe_fused_gate")


def contract_refusal(backend: str) -> str | None:
    """Return why a backend is not chosen unasked: it lacks what `select_experts` promises."""
    if backend in ("aiter", "sgl_kernel"):
        return "it may give a row of NaNs invalid ids, and lose tiny scores"
    return None


def _size_refusal(routing: Routing) -> str | None:
    if routing.experts > MAX_EXPERTS:
        return f"takes at most {MAX_EXPERTS} experts, not {routing.experts}"
    if routing.columns > MAX_TOP_K:
        shared = f" and {routing.shared_experts} shared" if routing.shared_experts else ""
        return f"takes top_k up to {MAX_TOP_K}, not {routing.top_k}{shared}"
    return None


BACKENDS: Backends[Routing] = Backends(
    __package__,
    "select_experts",
    [
        Backend("aiter", _aiter_refusal),
        Backend("triton", _triton_refusal),
        Backend("sgl_kernel", _sgl_kernel_refusal),
    ],
)
