"""A routing problem: everything about a router but its tensors."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real

SCORINGS = ("sigmoid", "softmax", "sqrtsoftplus")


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
