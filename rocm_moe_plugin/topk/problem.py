"""What a router computes, and which backends can run it. Needs no torch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real

from ..planning.selection import Backend, Backends, Host

SCORINGS = ("sigmoid", "softmax", "sqrtsoftplus")

MAX_EXPERTS = 1024
MAX_TOP_K = 32
# For these expert counts, aiter's softmax kernel has no tie-break across lanes at any batch size:
# two experts with equal logits are both struck out, and only one of them is picked.
_AITER_SOFTMAX_LOSES_TIES = (64, 128, 256, 384, 640)


@dataclass(frozen=True)
class Routing:
    """A router's settings, validated. Keeping every group is the same as having one group.

    An engine may store its shared experts after the routed ones. Each token's `top_k` picks are
    then followed by `shared_experts` more, with ids from `experts` up. Their weight is
    `shared_weight`, which is neither renormalised nor scaled.
    """

    experts: int
    top_k: int
    num_groups: int = 1
    topk_groups: int = 1
    renormalize: bool = True
    scale: float = 1.0
    scoring: str = "sigmoid"
    has_bias: bool = True
    shared_experts: int = 0
    shared_weight: float = 1.0

    def __post_init__(self) -> None:
        for name in ("experts", "top_k", "num_groups", "topk_groups", "shared_experts"):
            value, least = getattr(self, name), 0 if name == "shared_experts" else 1
            if isinstance(value, bool) or not isinstance(value, Integral):
                raise TypeError(f"{name} must be an int; got {value!r}")
            if int(value) < least:
                raise ValueError(f"{name} must be at least {least}; got {value}")
            object.__setattr__(self, name, int(value))
        if self.renormalize not in (True, False):
            raise TypeError(f"renormalize must be True or False; got {self.renormalize!r}")
        for name in ("scale", "shared_weight"):
            value = getattr(self, name)
            if not isinstance(value, Real):
                raise TypeError(f"{name} must be a float; got {value!r}")
            if not math.isfinite(value):
                raise ValueError(f"{name} must be finite; got {value}")
            object.__setattr__(self, name, float(value))
        object.__setattr__(self, "renormalize", bool(self.renormalize))
        if self.scoring not in SCORINGS:
            raise ValueError(f"scoring must be one of {', '.join(SCORINGS)}; got {self.scoring!r}")
        self._check_groups()
        if self.topk_groups == self.num_groups:
            object.__setattr__(self, "num_groups", 1)
            object.__setattr__(self, "topk_groups", 1)

    def _check_groups(self) -> None:
        if self.experts % self.num_groups:
            raise ValueError(f"num_groups={self.num_groups} must divide the {self.experts} experts")
        if self.topk_groups > self.num_groups:
            raise ValueError(
                f"topk_groups={self.topk_groups} must be at most num_groups={self.num_groups}"
            )
        candidates = self.topk_groups * self.group_size
        if self.top_k > candidates:
            raise ValueError(
                f"top_k={self.top_k} must be at most the {candidates} experts that can win "
                f"(topk_groups={self.topk_groups} of {self.group_size} each)"
            )

    @property
    def group_size(self) -> int:
        return self.experts // self.num_groups

    @property
    def columns(self) -> int:
        """The width of the router's outputs."""
        return self.top_k + self.shared_experts

    def __str__(self) -> str:
        groups = (
            f" in {self.topk_groups} of {self.num_groups} groups" if self.num_groups > 1 else ""
        )
        shared = f", plus {self.shared_experts} shared" if self.shared_experts else ""
        return f"top-{self.top_k} of {self.experts} experts{groups}{shared}"


@dataclass(frozen=True, kw_only=True)
class RouterProblem:
    routing: Routing
    max_tokens: int = 8192
    logits_dtypes: tuple[str, ...] = ("float32", "bfloat16")  # those that may arrive
    bias_dtype: str | None = "float32"
    grouped: bool = True  # the engine uses its grouped router, as some models do for one group

    def __str__(self) -> str:
        return str(self.routing)


def _aiter_refusal(routing: Routing, layout: str, host: Host) -> str | None:
    """Return why aiter cannot route. It checks little itself: it misroutes silently, or aborts."""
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
