"""A shard as an engine would load it, or why the engine would refuse this TP and EP."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ..formats.spec import BLOCK, BLOCK_FP8
from ..models.shard import Shard, shard_of
from ..planning.selection import Host
from ..runtime.files import InputError
from .deployment import Deployment


class LoadError(InputError):
    """The engine would not load the model. The message names options with which it would."""


def as_loaded(shard: Shard, deployment: Deployment, host: Host) -> Shard:
    """Return the shard with its shared experts as the engine holds them, or raise LoadError."""
    if (layout := deployment.shared_layout(host)) != "cut":
        shard = shard_of(shard.config, deployment.tp, deployment.ep, layout, deployment.dp)
    if deployment.engine and (refusal := _refusal(shard, deployment, host)):
        remedies = " or ".join(dict.fromkeys(_options_that_load(shard, deployment, host)))
        raise LoadError(
            f"{deployment.policy.name} refuses to load {shard.name} with {_options(deployment)}: "
            + (f"{refusal}; use {remedies}" if remedies else refusal)
        )
    return shard


def _refusal(shard: Shard, deployment: Deployment, host: Host) -> str | None:
    if deployment.engine == "sglang":  # vLLM gives the first ranks one expert more
        if shard.routing and shard.routing.experts % deployment.ep:
            return f"it needs an EP that divides the {shard.routing.experts} experts"
        if deployment.ep > deployment.tp:
            return "its TP counts all the ranks, so EP cannot be larger"
    cut = _cut_block(shard, deployment, host)
    return cut and f"{cut}, which cuts a {BLOCK}-wide scale block"


def _cut_block(shard: Shard, deployment: Deployment, host: Host) -> str | None:
    """Return the first weight that tensor parallelism cuts where the engine cannot."""
    for (_, k), layers in shard.linears.items():
        if k % BLOCK and (cut := next(filter(shard.row_parallel.__contains__, layers), None)):
            return f"each rank would hold {k} columns of {cut.split('.', 3)[-1]}"
    finest = deployment.policy.finest_scale_block(deployment.server(host))
    is_cut = deployment.tp * deployment.copies > deployment.ep
    for shape in shard.experts:
        if shape.format == BLOCK_FP8 and is_cut and shape.width % finest:
            return f"each rank would hold {shape.width} columns of an expert"
    return None


def _options_that_load(shard: Shard, deployment: Deployment, host: Host) -> Iterator[str]:
    """Yield expert parallelism over all the ranks, and the largest lower TP, if they work."""
    ranks, ep = deployment.tp, deployment.ep
    if deployment.engine == "sglang":
        ranks = max(ranks, ep)
    less_tp = [(tp, min(ep, tp)) for tp in range(ranks - 1, 0, -1) if ranks % tp == 0]
    for candidates in [(ranks, ranks)], less_tp:
        for other in (replace(deployment, tp=tp, ep=ep) for tp, ep in candidates):
            with suppress(InputError):
                cut = shard_of(
                    shard.config, other.tp, other.ep, other.shared_layout(host), other.dp
                )
                if not _refusal(cut, other, host):
                    yield _options(other)
                    break


def _options(deployment: Deployment) -> str:
    return f"--tp {deployment.tp}" + (f" --ep {deployment.ep}" if deployment.ep > 1 else "")
