"""What the package costs beside its kernels: host time, and memory.

`python -m benchmarks.overheads gfx942` needs no GPU. It gives the host times on Triton's AMD back
end, whose launches then go to a HIP runtime that drops them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import cycle, islice, permutations
from statistics import fmean, median
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch

from rocm_moe_plugin import (
    blockscale_linear,
    fused_experts,
    fused_moe,
    prepare_weight,
    select_experts,
)
from rocm_moe_plugin.block.dispatch import LayerWeights, MoeWeights, run_moe
from rocm_moe_plugin.block.operator import MOE
from rocm_moe_plugin.engines.plans import PLANS
from rocm_moe_plugin.experts.dispatch import run_experts
from rocm_moe_plugin.gemm.linear.dispatch import run_linear
from rocm_moe_plugin.gemm.operands import quantize
from rocm_moe_plugin.measure.race.entrant import Entrant
from rocm_moe_plugin.measure.timer import host_us
from rocm_moe_plugin.runtime import device
from rocm_moe_plugin.topk.dispatch import run_router
from rocm_moe_plugin.topk.problem import Routing

from .blockscale_linear import OTHER_SHAPES, SHAPES
from .timing import extra_bytes

TOKENS, HIDDEN, EXPERTS, WIDTH, TOP_K = 768, 3072, 256, 384, 8  # a MiniMax-M2.5 TP4 prefill
ROUNDS = 9
STEPS, WARM_STEPS = 60, 2
CALLS_IN_QUEUE = 16
GPU = torch.device("cuda")
Call = Callable[[], object]


def _side_by_side(calls: dict[str, Call]) -> dict[str, float]:
    """Return each call's host time: the median of several rounds, in which they alternate."""
    for call in calls.values():
        call()
    rounds = [host_us([[call] for call in calls.values()]) for _ in range(ROUNDS)]
    medians = (sorted(times)[ROUNDS // 2] for times in zip(*rounds, strict=True))
    return {name: round(us, 1) for name, us in zip(calls, medians, strict=True)}


def _mm(where: torch.device) -> Call:
    x, w = (torch.randn(n, HIDDEN, device=where, dtype=torch.bfloat16) for n in (TOKENS, EXPERTS))
    return partial(torch.mm, x, w.T)


def host_times(where: torch.device) -> dict[str, dict[str, float]]:
    """Return, by operator, the host time of the public call and of the one that adapters make."""
    fp8, bf16 = getattr(torch, device.describe(where).fp8), torch.bfloat16

    def weight(*shape: int) -> Any:
        scale = torch.ones(*shape[:-2], shape[-2] // 128, shape[-1] // 128, device=where)
        return prepare_weight(torch.empty(shape, dtype=fp8, device=where), scale, layout="plain")

    x, gate = (torch.randn(n, HIDDEN, device=where, dtype=bf16) for n in (TOKENS, EXPERTS))
    w, pair = (
        weight(2048, HIDDEN),
        (weight(EXPERTS, 2 * WIDTH, HIDDEN), weight(EXPERTS, HIDDEN, WIDTH)),
    )
    logits, (q, scale) = torch.randn(TOKENS, EXPERTS, device=where), quantize(x, fp8)
    picks = select_experts(logits, None, TOP_K, backend="torch")
    routing, ours = Routing(EXPERTS, TOP_K, has_bias=False), {"backend": "triton"}
    calls = {
        "router": (
            partial(select_experts, logits, None, TOP_K, **ours),
            partial(run_router, "triton", logits, None, routing),
        ),
        "linear, FP8 input": (
            partial(blockscale_linear, q, w, x_scale=scale, **ours),
            partial(run_linear, "triton", q, scale, w, None, bf16),
        ),
        "linear": (
            partial(blockscale_linear, x, w, **ours),
            partial(run_linear, "triton", x, None, w, None, bf16),
        ),
        "experts": (
            partial(fused_experts, x, *pair, *picks, **ours),
            partial(run_experts, "triton", x, None, *pair, *picks, None),
        ),
        "block": (
            partial(fused_moe, x, gate, None, *pair, TOP_K, **ours),
            partial(
                run_moe,
                "triton",
                x,
                LayerWeights(lambda: "block", partial(MoeWeights, gate, None, *pair)),
                routing,
            ),
        ),
    }
    yardstick = {"torch.mm": _mm(where)} if where.type == "cuda" else {}
    return {
        name: _side_by_side({"public": public, "planned": planned} | yardstick)
        for name, (public, planned) in calls.items()
    }


@torch.no_grad()
def served_host_times(
    entrants: Iterable[Entrant], tokens: int, where: torch.device = GPU
) -> dict[str, dict[str, float]]:
    """Return the host times of an engine's loaded layers: ours, the engine's, and the hand-off.

    "added" is what we add to an eager batch that is the engine's, as a mean over a model's layers,
    where a captured batch would be ours. A linear that vLLM compiles has none, since such a batch
    runs vLLM's own graph. A block's is uncompiled.
    """
    times: dict[str, dict[str, float]] = {}
    turns, plans, mm = [], {}, _mm(where)
    for entrant in entrants:
        race, layers = entrant.race, list(entrant.layers.values())
        if not (layers and layers[0].stock and race.plan.engine_layout):
            continue
        ours = race.plan_on("triton")
        plans[entrant.key] = ours.with_eager(ours.giving_up(range(tokens, tokens + 1)))
        case = race.operator.checks.timed_case()
        for form in range(entrant.forms):
            batch = next(case.inputs(race.problem, tokens, form, torch.Generator(where)))
            title = f"{race.title}, {race.operator.input_forms[form]} input"
            with patch.dict(PLANS, {entrant.key: ours}):
                times[title] = _side_by_side({"ours": layers[-1].timed(*batch), "torch.mm": mm})
            if not layers[0].stock_on_host:
                turns += [(i, title, race.operator, each, batch) for i, each in enumerate(layers)]

    sides: dict[str, dict[Any, Call]] = {"engine": {}, "wrapped": {}}
    with patch.dict(PLANS, plans):
        for index, title, operator, layer, batch in sorted(turns, key=lambda turn: turn[0]):
            for side, bind in zip(sides, (layer.stock, layer.timed), strict=True):
                call = bind(*batch)
                sides[side][title, index] = partial(_summed, call) if operator is MOE else call
            call()  # the next layer is then bound as a forward pass finds it, bypassed or not
        stock, wrapped = in_steps(sides).values()
    for title, found in times.items():
        if own := [layer for layer in stock if layer[0] == title]:
            found["engine"] = round(fmean(median(stock[layer]) for layer in own), 1)
            found["added"] = round(fmean(paired_difference(wrapped[i], stock[i]) for i in own), 1)
    return times


def _summed(block: Call) -> object:
    """Return a block's result. Ours has added its shared expert, and vLLM's op has not."""
    return torch.add(*result) if isinstance(result := block(), tuple) else result


def in_steps(sides: dict[str, dict[Any, Call]]) -> dict[str, dict[Any, list[float]]]:
    """Return each call's host times, by side and layer.

    A step calls each of one side's layers once, so that their code is as cold as in a model. The
    sides' steps take every order in turn, since a call is faster after one that shares its code.
    """
    samples: Any = {side: {layer: [] for layer in calls} for side, calls in sides.items()}
    for order in islice(cycle(permutations(sides)), WARM_STEPS + STEPS):
        for side in order:
            for turn, (layer, call) in enumerate(sides[side].items()):
                if turn % CALLS_IN_QUEUE == 0:
                    torch.cuda.synchronize()  # a full queue would make the host wait
                start = perf_counter()
                call()
                samples[side][layer].append((perf_counter() - start) * 1e6)
    return {
        side: {layer: us[WARM_STEPS:] for layer, us in layers.items()}
        for side, layers in samples.items()
    }


def paired_difference(times: Sequence[float], baseline: Sequence[float]) -> float:
    """Return the median difference of times that were taken in pairs. The host's drift cancels."""
    return round(median(a - b for a, b in zip(times, baseline, strict=True)), 1)


def _weight(n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    values = torch.randn(n, k, device="cuda", dtype=torch.bfloat16).to(torch.float8_e4m3fn)
    return values, torch.ones(-(-n // 128), k // 128, device="cuda")


def measure() -> dict[str, Any]:
    x = torch.randn(4096, 18432, device="cuda", dtype=torch.bfloat16)
    plain = _weight(2112, 7168)
    workspace = 0
    for n, k in (*SHAPES, *OTHER_SHAPES):
        weight = prepare_weight(*_weight(n, k))
        for m in (1, 16, 64, 256, 2048):
            peak = extra_bytes(partial(blockscale_linear, x[:m, :k], weight, backend="triton"))
            # Less the output, and the FP8 input with its scales.
            workspace = max(workspace, peak - 2 * m * n - m * k * 33 // 32)
    shuffling = extra_bytes(partial(prepare_weight, *plain, layout="bpreshuffle"))
    return {
        "host": host_times(x.device),
        "workspace_bytes": workspace,
        "prepare_weight_peak_weights": round(shuffling / plain[0].nbytes, 2),
    }


if __name__ == "__main__":
    import emulator
    from emulator.hip import stubbed_launches

    with stubbed_launches(emulator.install(sys.argv[1]).device), patch("torch.cuda.synchronize"):
        for operator, us in host_times(torch.device("cpu")).items():
            print(f"{operator}: {us['public']} us in public, {us['planned']} once planned")
