"""The MoE blocks and the norms that a server would fuse, from the plans of its other layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, product
from typing import NamedTuple

from ..aiter_tables.installed import AiterTables
from ..models.families import fused_block, path_from
from ..models.shard import Shard
from ..norm_quant.problem import NormQuantProblem
from ..planning.report import Entry, left_to_engine
from ..planning.selection import Host
from . import fusion_rules
from .deployment import Deployment, Work
from .fusion_rules import NORMS, Norm, Part, Parts, readers_of

# By an operator's name and a layer's. Experts have two parts if the ranks hold unequal numbers.
Planned = dict[tuple[str, str], list[Part]]
Posed = Iterator[tuple[Work | Entry, str]]  # for each layer, its work or why it has none; its name


class Fusions(NamedTuple):
    works: list[Work]
    refused: dict[Entry, list[str]]  # the blocks and norms that are not fused


def fusions_of(
    works: list[Work], shard: Shard, deployment: Deployment, host: Host, tables: AiterTables
) -> Fusions:
    """Return the blocks and norms of a loaded shard, given the `works` of its other layers."""
    planned: Planned = defaultdict(list)
    for work in works:
        if plan := deployment.before_race(work, host, tables)[0]:
            for name in work.layers:
                planned[work.operator_name, name].append(Part(work.problem, plan))
    layers: dict[Work | Entry, dict[str, None]] = defaultdict(dict)
    blocks = _blocks(planned, shard, deployment, host)
    norms = _norms(works, planned, shard, deployment, host) if _fuses_norms(deployment) else ()
    for posed, name in chain(blocks, norms):
        layers[posed][name] = None
    return Fusions(
        [replace(w, layers=tuple(names)) for w, names in layers.items() if isinstance(w, Work)],
        {entry: list(names) for entry, names in layers.items() if isinstance(entry, Entry)},
    )


def _fuses_norms(deployment: Deployment) -> bool:
    return not deployment.guest_note or deployment.policy.releases.guest_fuses_norms


def _blocks(planned: Planned, shard: Shard, deployment: Deployment, host: Host) -> Posed:
    family = shard.config.family
    if not (module := fused_block(family, shard.config.text.get("model_type"))):
        return
    layers = {*chain(*shard.linears.values(), *shard.unserved.values())}
    off, server = deployment.switched_off("block", host), deployment.server(host)
    if deployment.copies > 1:
        off = off or fusion_rules.EXCHANGED

    norm_stays = not _fuses_norms(deployment) or deployment.switched_off("norm_quant", host)
    takes_norm = not norm_stays and deployment.policy.runs_norm_apart(server)

    def parts_of(operator: str, layer: str) -> Sequence[Part | None]:
        return planned[operator, layer] or (None,)

    unserved = (names for (operator, _), names in shard.unserved.items() if operator == "router")
    gated = shard.fused_experts if module.shared_gate else 0
    for experts in chain(*shard.routers.values(), *unserved):
        name = experts.removesuffix(".experts")
        linears = (f"{name}.{family.shared_expert}.{gemm}_proj" for gemm in ("gate_up", "down"))
        shared = [parts_of("linear", layer)[0] for layer in linears if layer in layers]
        gate = path_from(name, module.gate)
        gate_dtype = None if gate in shard.quantized_gates else module.gate_dtype or shard.dtype
        for routed in product(parts_of("router", experts), parts_of("experts", experts)):
            parts = Parts(module, gate_dtype, *routed, shared, gated, takes_norm)
            block = off or deployment.policy.block(parts, shard.dtype, server)
            if isinstance(block, str):
                yield left_to_engine("block", fusion_rules.SHAPE, block), name
            else:
                yield Work("block", block.problem, (), block.kernel), name


def _norms(
    works: list[Work], planned: Planned, shard: Shard, deployment: Deployment, host: Host
) -> Posed:
    linears = {name: w.problem for w in works if w.operator_name == "linear" for name in w.layers}
    modules = {*linears, *chain(*shard.unserved.values())}
    modules |= {name.rpartition(".")[0] for name in modules}
    off, server = deployment.switched_off("norm_quant", host), deployment.server(host)
    epsilon, unusual = (
        shard.config.get("rms_norm_eps", default=1e-6),
        shard.config.family.unusual_norm,
    )
    for layer, path in product(range(shard.num_layers), NORMS):
        readers = readers_of(name := f"model.layers.{layer}.{path}", modules)
        if not (readers and (linear := linears.get(readers.linears[0]))):
            continue
        problem = NormQuantProblem(
            hidden=linear.k,
            n=linear.n,
            fp8=linear.fp8,
            dtype=shard.dtype,
            has_residual=readers.has_residual,
            max_tokens=linear.max_tokens,
        )
        norm = Norm(problem, readers, None if unusual else epsilon, unusual, shard.dtype)
        parts = (part for each in readers.linears for part in planned["linear", each])
        plans = [part.plan for part in parts if part.may_be_ours or not deployment.guest_note]
        engine = off or deployment.policy.norm(norm, plans, server)
        if isinstance(engine, str):
            yield left_to_engine("norm_quant", str(problem), engine), name
        else:
            yield Work("norm_quant", problem, (), engine), name
