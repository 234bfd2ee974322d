"""The router backends' guards, in order of preference, and the choice among them. No torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..selection import Choice, Host, first_usable
from ..tuning.measured import Tuning
from ..tuning.schedule import Schedule, UnfitError, as_followed, follow, not_followed
from .routing import Routing

MAX_EXPERTS = 1024
MAX_TOP_K = 32
# For these expert counts, aiter's softmax kernel has no tie-break across lanes at any batch size:
# two experts with equal logits are both struck out, and only one of them is picked.
_AITER_SOFTMAX_LOSES_TIES = (64, 128, 256, 384, 640)


def _aiter_refusal(routing: Routing, host: Host) -> str | None:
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
    if routing.num_groups not in (1, 8):
        return f"scores 1 or 8 groups correctly, not {routing.num_groups}"
    if routing.num_groups == 8 and routing.group_size % 4:  # it loads four experts at a time
        return f"needs groups of a multiple of 4 experts, not {routing.group_size}"
    return None


def _triton_refusal(routing: Routing, host: Host) -> str | None:
    return _size_refusal(routing) or host.triton_refusal()


def _sgl_kernel_refusal(routing: Routing, host: Host) -> str | None:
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


def _size_refusal(routing: Routing) -> str | None:
    if routing.experts > MAX_EXPERTS:
        return f"takes at most {MAX_EXPERTS} experts, not {routing.experts}"
    if routing.top_k > MAX_TOP_K:
        return f"takes top_k up to {MAX_TOP_K}, not {routing.top_k}"
    return None


GUARDS: dict[str, Callable[[Routing, Host], str | None]] = {
    "aiter": _aiter_refusal,
    "triton": _triton_refusal,
    "sgl_kernel": _sgl_kernel_refusal,
}


def refusal(backend: str, routing: Routing, host: Host) -> str | None:
    """Why this backend cannot route, or None if it can."""
    if backend == "torch":
        return None
    return GUARDS[backend](routing, host) if backend in GUARDS else "has no router"


def choose_router(
    routing: Routing,
    host: Host,
    *,
    last_resort: str = "torch",
    prefer: str | None = None,
    failed: Mapping[str, str] | None = None,
    tuning: Tuning | None = None,
    engine: str | None = None,
) -> Choice:
    """Return the first backend that its guard allows and that has not `failed`.

    A `tuning` file's winner comes first. That may be the `engine`: "vLLM" or "SGLang".
    """
    failed = failed or {}

    def unable(backend: str) -> str | None:
        return failed.get(backend) or refusal(backend, routing, host)

    default = first_usable(GUARDS, unable, last_resort, prefer)
    measurement = tuning.find("router", tuning_key(routing), host.device) if tuning else None
    if measurement is None:
        return default
    try:
        if len(measurement.backends) > 1:
            raise UnfitError("a router cannot change backends")
        schedule: Schedule[None] = follow(
            measurement, default, unable, engine=engine, prefer=prefer, failed=failed
        )
    except UnfitError as reason:
        return not_followed(default, reason)
    return as_followed(measurement, schedule, GUARDS, unable)


def tuning_key(routing: Routing) -> dict[str, Any]:
    """The fields that identify a router in a tuning file. The scale does not affect speed.

    Stored keys are compared whole, so add a field only where it differs from its default.
    """
    return {
        "experts": routing.experts,
        "top_k": routing.top_k,
        "num_groups": routing.num_groups,
        "topk_groups": routing.topk_groups,
        "renormalize": routing.renormalize,
        "scoring": routing.scoring,
        "has_bias": routing.has_bias,
    }
