"""The launch settings that `tune` may try for the MoE block. Needs no torch."""

from __future__ import annotations

from dataclasses import replace

from ..device import Device
from ..experts import tuned as experts
from ..experts.triton_launch import bucket
from ..gemm.triton_launch import MAX_SPLITS
from .problem import MoeProblem
from .triton_launch import MoeLaunch, launch_settings


def rule(problem: MoeProblem, tokens: int, device: Device) -> MoeLaunch:
    """Return the launch that is used when none was measured."""
    p = problem.all_experts
    sizes = bucket(tokens), p.experts, p.global_experts or p.experts, p.hidden, p.width, p.top_k
    return launch_settings(device, sizes, p.format, p.format)


def fits(launch: MoeLaunch, tokens: int, problem: MoeProblem) -> bool:
    """Return whether a launch is valid up to this batch size."""
    gate = launch.gate
    sides = gate.block_m, gate.block_n, gate.block_k
    return (
        all(side > 0 and side.bit_count() == 1 for side in (*sides, gate.warps))
        and (tokens <= experts.MAX_GEMV_TOKENS if gate.block_m == 1 else min(sides) >= 16)
        and 1 <= gate.splits <= MAX_SPLITS
        and gate.stages >= 1
        and experts.fits(launch.experts, tokens, problem.all_experts)
    )


def nearby_launches(
    launch: MoeLaunch, tokens: int, problem: MoeProblem, device: Device
) -> list[MoeLaunch]:
    """Return the launches that a search for faster settings tries next."""
    gate, tiles = launch.gate, launch.experts
    nearby = [
        replace(launch, experts=other)
        for other in experts.nearby_launches(tiles, tokens, problem.all_experts, device)
    ]
    for name in "splits", "block_n":
        sizes = getattr(gate, name) * 2, getattr(gate, name) // 2
        nearby += (replace(launch, gate=replace(gate, **{name: size})) for size in sizes)
    return [near for near in nearby if fits(near, tokens, problem)]
