"""The MoE blocks that a server would fuse, from the plans of their layers."""

from __future__ import annotations

from collections import defaultdict
from itertools import chain
from typing import NamedTuple

from ..engines.block_policy import Block, Part, Parts
from ..models.shard import Shard
from ..selection import Host
from ..tuning.aiter_tables import AiterTables
from .deployment import Deployment, Work


class Blocks(NamedTuple):
    works: list[Work]
    refused: dict[str, list[str]]  # by reason, the blocks whose layers run apart


def blocks_of(
    works: list[Work], shard: Shard, deployment: Deployment, host: Host, tables: AiterTables
) -> Blocks:
    """Return the blocks of a loaded shard, given the `works` of its other layers."""
    if not (gate := shard.config.family.fused_gate):
        return Blocks([], {})
    planned: dict[tuple[str, str], Part] = {}
    for work in works:
        if plan := deployment.before_race(work, host, tables)[0]:
            planned |= {(work.operator_name, n): Part(work.problem, plan) for n in work.layers}
    layers = {*chain(*shard.linears.values(), *shard.unserved.values())}
    off, situation = deployment.switched_off("block", host), deployment.situation(host)
    posed: dict[Block | str, list[str]] = defaultdict(list)
    for experts in chain(*shard.routers.values()):
        name = experts.removesuffix(".experts")
        shared = (f"{name}.shared_experts.{gemm}_proj" for gemm in ("gate_up", "down"))
        parts = Parts(
            planned.get(("router", experts)),
            planned.get(("experts", experts)),
            [planned.get(("linear", layer)) for layer in shared if layer in layers],
            gate if gate == "float32" else shard.dtype,
        )
        posed[off or deployment.policy.block(parts, shard.dtype, situation)].append(name)
    blocks = Blocks([], {})
    for block, names in posed.items():
        if isinstance(block, str):
            blocks.refused[block] = names
        else:
            blocks.works.append(Work("block", block.problem, tuple(names), block.kernel))
    return blocks
