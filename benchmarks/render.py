"""Write a benchmark's tables and plot to benchmarks/results, and its summary to the manual.

python -m benchmarks.render [benchmarks/results/benchmark.json]
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from . import expert_formats, format_tables
from .blockscale_linear import HELD_OUT
from .fused_experts import SHARDS
from .grouped_gemm import TRAINING
from .markdown import RESULTS, ROOT, fill, table
from .overheads import paired_difference

RECORDED = RESULTS / "benchmark.json"
PAGES = (RESULTS / "README.md", ROOT / "docs/performance.md", ROOT / "README.md")

Result = dict[str, Any]
OURS, SHUFFLED = "ours", "ours, shuffled"
VLLM_ROUTERS = ("vLLM grouped_topk", "vLLM topk_sigmoid")
CUDA_GEMMS = ("DeepGEMM", "vLLM CUTLASS", "cuBLAS")


@dataclass(frozen=True)
class Comparison:
    """Our speed-up over the fastest of `peers`, in each cell that `covers` picks."""

    work: str
    against: str
    operator: str
    covers: Callable[[Result], bool]
    peers: Sequence[str]
    ours: str = OURS

    def speedups(self, results: Result) -> list[float]:
        cells = [cell["us"] for cell in results.get(self.operator, ()) if self.covers(cell)]
        rivals = [[us[peer] for peer in self.peers if peer in us] for us in cells]
        return [
            min(times) / us[self.ours] for us, times in zip(cells, rivals, strict=True) if times
        ]


def _router(scores: str, against: str, *peers: str) -> Comparison:
    return Comparison(
        f"router, {scores} scores",
        against,
        "select_experts",
        lambda cell: cell["scores"] == scores,
        peers,
    )


def _is_held_out(cell: Result) -> bool:
    return (cell["n"], cell["k"]) in HELD_OUT


def _held_out_linear(work: str, *tokens: int, ours: str = OURS) -> Comparison:
    return Comparison(
        f"linear, {work}, held out",
        "best of DeepGEMM, CUTLASS",
        "blockscale_linear",
        lambda cell: _is_held_out(cell) and cell["m"] in tokens,
        CUDA_GEMMS[:2],
        ours,
    )


def _linear(
    listed: bool, decode: bool, ours: str, against: str, peers: Sequence[str] = ()
) -> Comparison:
    layout = "shuffled" if ours == SHUFFLED else "auto layout"
    work = f"linear, {'decode' if decode else 'prefill'}, {layout}"
    return Comparison(
        work if listed else f"{work}, other shapes",
        against,
        "blockscale_linear",
        lambda cell: (
            (cell["listed"], cell["m"] <= 64, _is_held_out(cell)) == (listed, decode, False)
        ),
        peers or [against],
        ours,
    )


def _experts(work: str, *tokens: int, peer: str = "vLLM fused_experts") -> Comparison:
    """Compare on the two main shards at these token counts or, given none, on the other shards."""

    def covers(cell: Result) -> bool:
        return cell["tokens"] in tokens if cell["shard"] in SHARDS else not tokens

    return Comparison(f"experts, {work}", peer, "fused_experts", covers, [peer])


def _grouped(work: str, weights: str, peer: str = "torch._grouped_mm") -> Comparison:
    return Comparison(
        f"grouped GEMM, {work}", peer, "grouped_gemm", lambda c: c["weights"] == weights, [peer]
    )


COMPARISONS = [
    _router("typical", "best of vLLM's two and SGLang's Triton", *VLLM_ROUTERS, "SGLang Triton"),
    _router(
        "typical", "the same and SGLang's CUDA", *VLLM_ROUTERS, "SGLang Triton", "SGLang default"
    ),
    _router("spread", "best of vLLM's two and SGLang's Triton", *VLLM_ROUTERS, "SGLang Triton"),
    _router("typical", "aiter", "aiter"),
    _linear(True, True, SHUFFLED, "best of DeepGEMM, CUTLASS, cuBLAS", CUDA_GEMMS),
    _linear(True, True, OURS, "best of DeepGEMM, CUTLASS, cuBLAS", CUDA_GEMMS),
    _held_out_linear("decode", 1, 16, 64),
    _held_out_linear("decode, shuffled", 1, 16, 64, ours=SHUFFLED),
    _held_out_linear("1 token", 1),
    _linear(True, True, SHUFFLED, "vLLM Triton"),
    _linear(True, False, OURS, "vLLM Triton"),
    _linear(True, False, OURS, "DeepGEMM"),
    _linear(True, False, SHUFFLED, "vLLM Triton"),
    *(
        _linear(False, decode, OURS, peer)
        for decode in (True, False)
        for peer in ("vLLM Triton", "vLLM CUTLASS")
    ),
    *(_linear(True, decode, OURS, "aiter") for decode in (True, False)),
    _experts("1 token", 1),
    _experts("2 to 8 tokens", 2, 4, 8),
    _experts("16 and 64 tokens", 16, 64),
    _experts("256 tokens", 256),
    _experts("1024 and 8192 tokens", 1024, 8192),
    _experts("other shards"),
    _experts("1 to 8192 tokens", 1, 16, 64, 256, 1024, 8192, peer="aiter"),
    _grouped("bf16, 16 rows a group", "bf16"),
    _grouped(TRAINING, TRAINING),
    _grouped(TRAINING, TRAINING, "Primus-Turbo"),
]


def _cells(cells: Sequence[Result], keys: Sequence[str], **extras: Callable[[Result], str]) -> str:
    """Return a table of each contender's time, the fastest in bold, and a column for each extra."""
    names = list(dict.fromkeys(name for cell in cells for name in cell["us"]))

    def time(us: dict[str, float], name: str) -> str:
        if name not in us:
            return ""
        mark = "**" if len(us) > 1 and us[name] == min(us.values()) else ""
        digits = 2 if us[name] < 10 else 1 if us[name] < 1000 else 0
        return f"{mark}{us[name]:.{digits}f}{mark}"

    rows = [
        [
            *(cell[key] for key in keys),
            *(time(cell["us"], name) for name in names),
            *(extra(cell) for extra in extras.values()),
        ]
        for cell in cells
    ]
    return table([*keys, *names, *extras], rows, 1)


def _best_swept(cell: Result) -> Result:
    """Return the cell with one time, the lowest, for all the tile sizes that were swept."""
    us = {name: time for name, time in cell["us"].items() if not name.startswith("vLLM Triton (")}
    if swept := [time for name, time in cell["us"].items() if name not in us]:
        us["vLLM Triton, best swept"] = min(swept)
    return cell | {"us": us}


def _provenance(results: Result) -> str:
    rows = [
        [
            ", ".join(f"`{part}`" for part in run["parts"]),
            run["card"],
            f"{run['date']}, `{run['commit']}`",
            ", ".join(f"{name} {version}" for name, version in run["versions"].items()),
            f"{run['copy_bytes_per_s'] / 1e12:.2f} TB/s",
            f"{run['empty_launch_us']} µs",
        ]
        for run in results["runs"]
    ]
    header = ["parts", "card", "date, commit", "versions", "a large copy", "an empty launch"]
    return table(header, rows, 4)


def _summary(results: Result) -> str:
    rows = [
        [
            c.work,
            c.against,
            len(ratios),
            f"**{geometric_mean(ratios):.2f}x**",
            f"{min(ratios):.2f}x",
        ]
        for c in COMPARISONS
        if (ratios := c.speedups(results))
    ]
    return table(["work", "against", "cells", "geometric mean", "worst cell"], rows, 2)


def _serving_runs(engines: Sequence[Result]) -> dict[tuple[str, str], Result]:
    """Return the runs by shard and mode, with a key of its own for each prompt's first token."""
    return {
        (run["shard"], run["mode"]): run
        | {f"first_token_us_{prompt}": us for prompt, us in run["first_token_us"].items()}
        for run in engines
        if "failed" not in run
    }


def _measured(engines: Sequence[Result]) -> set[str]:
    """Return the keys that every run has."""
    return set.intersection(*map(set, _serving_runs(engines).values()))


def _headline(engines: Sequence[Result]) -> str:
    """Return the plugin's speed-up in a step, over each mode that lacks the plugin."""
    steps = {
        "decode, batch 1": "decode_elapsed_us_batch_1",
        "batch 4": "decode_elapsed_us_batch_4",
        "batch 16": "decode_elapsed_us_batch_16",
        "first token, prompt of 256": "first_token_us_256",
        "of 4096": "first_token_us_4096",
    }
    steps = {label: key for label, key in steps.items() if key in _measured(engines)}
    runs = _serving_runs(engines)
    rows = [
        [shard, mode, *(f"{run[key] / runs[shard, 'plugin'][key]:.2f}x" for key in steps.values())]
        for (shard, mode), run in runs.items()
        if mode not in ("plugin", "guest") and (shard, "plugin") in runs
    ]
    return table(["shard", "against", *steps], rows, 2)


def _serving(engines: Sequence[Result]) -> str:
    measures = {
        "decode_elapsed_us_batch_1": "decode step, batch 1, µs",
        "decode_elapsed_us_batch_4": "decode step, batch 4, µs",
        "decode_elapsed_us_batch_16": "decode step, batch 16, µs",
        **{
            f"first_token_us_{prompt}": f"first token, prompt of {prompt}, µs"
            for prompt in engines[0].get("first_token_us", ())
        },
        "tokens_per_s_batch_1": "wall-clock tokens/s, batch 1",
        "tokens_per_s_batch_16": "wall-clock tokens/s, batch 16",
    }
    runs = _serving_runs(engines)
    shards, modes = (list(dict.fromkeys(names)) for names in zip(*runs, strict=True))

    def figure(shard: str, mode: str, key: str) -> str:
        """Return a figure, with the plugin's speed-up over each mode that lacks the plugin."""
        if (shard, mode) not in runs:
            return ""
        value = runs[shard, mode][key]
        if mode != "plugin":
            return f"{value:.0f}"
        rivals = [rival for rival in ("portable", "default") if (shard, rival) in runs]
        ratios = (runs[shard, rival][key] / value for rival in rivals)
        gains = ", ".join(f"**{ratio if '_us' in key else 1 / ratio:.2f}x**" for ratio in ratios)
        return f"{value:.0f} ({gains})"

    rows = [
        [shard, label, *(figure(shard, mode, key) for mode in modes)]
        for shard in shards
        for key, label in measures.items()
        if key in _measured(engines)
    ]
    return table(["shard", "measure", *modes], rows, 2)


def _served_host_times(engines: Sequence[Result]) -> str:
    times = _serving_runs(engines)["DeepSeek-V3 TP8", "plugin"]["host_us"]
    names = "ours", "torch.mm", "engine", "added"
    columns = [name for name in names if any(name in us for us in times.values())]
    rows = [[layer, *(us.get(name, "") for name in columns)] for layer, us in times.items()]
    return table(["layer", *columns], rows, 1)


def _trained_layer(cells: Sequence[Result]) -> str:
    return _cells(cells, ("operator", "input", "tokens"))


def _warm_start(entries: Sequence[Result]) -> str:
    (start,) = entries
    stages = start["load_seconds"], start["ready_seconds"]
    load, ready = (paired_difference(stage["on"], stage["off"]) for stage in stages)
    return (
        f"In vLLM, with Triton's cache warm, the self-check of a DeepSeek-V3 TP8 shard for up to "
        f"{start['max_tokens']} tokens runs {start['kernels']} kernels in {start['seconds']:.1f} s."
        f" The plugin adds {load} s to loading the model, and {ready} s to the whole start."
    )


def _overheads(entries: Sequence[Result]) -> str:
    (measured,) = entries
    rows = [[name, *us.values()] for name, us in measured["host"].items()]
    return (
        table(["eager call", "public", "once planned", "`torch.mm`"], rows, 1)
        + f"\n\nOver all the shapes, the largest workspace of a linear is "
        f"{measured['workspace_bytes'] / 2**20:.1f} MiB, beside its quantised input. Shuffling "
        f"peaks at {measured['prepare_weight_peak_weights']} times the weight's size."
    )


def sections(results: Result) -> dict[str, str]:
    """Return the pages' generated sections by name. One that was not measured says so."""

    def share(part: str) -> Callable[[Result], float]:
        rate = next(run["copy_bytes_per_s"] for run in results["runs"] if part in run["parts"])
        return lambda cell: cell["bytes_moved"] / cell["us"][OURS] * 1e6 / rate

    def bandwidth(part: str) -> Callable[[Result], str]:
        return lambda cell: f"{share(part)(cell):.1%}"

    def format_bandwidth(cells: Sequence[Result]) -> str:
        return format_tables.bandwidth(cells, share("expert_formats"))

    def peak_memory(cell: Result) -> str:
        return " / ".join(f"{size / 2**20:.0f}" for size in cell["peak_bytes"].values())

    def section(part: str, write: Callable[[Sequence[Result]], str]) -> str:
        return write(results[part]) if part in results else "Not measured."

    def router(cells: Sequence[Result]) -> str:
        return _cells(cells, ("scores", "experts", "groups", "tokens"))

    def linear(cells: Sequence[Result]) -> str:
        return _cells([cell for cell in cells if cell["listed"]], ("n", "k", "m"))

    def norms(cells: Sequence[Result]) -> str:
        return _cells(cells, ("hidden", "residual", "tokens"), bandwidth=bandwidth("norm_quant"))

    def experts(cells: Sequence[Result]) -> str:
        return _cells(cells, ("shard", "routing", "tokens"), bandwidth=bandwidth("fused_experts"))

    def formats(cells: Sequence[Result]) -> str:
        def held_out(cell: Result) -> str:
            return "yes" if cell["shard"] in expert_formats.HELD_OUT else ""

        extras = {"bandwidth": bandwidth("expert_formats"), "held out": held_out}
        return _cells(list(map(_best_swept, cells)), ("shard", "tokens"), **extras)

    def grouped(cells: Sequence[Result]) -> str:
        cells = [cell for cell in cells if cell["weights"] != TRAINING]
        return _cells(cells, ("weights", "n", "k"), bandwidth=bandwidth("grouped_gemm"))

    def training(cells: Sequence[Result]) -> str:
        cells = [cell for cell in cells if cell["weights"] == TRAINING]
        return _cells(cells, ("groups", "n", "k"), **{"peak MiB": peak_memory})

    return {
        "provenance": _provenance(results),
        "summary": _summary(results),
        "format_speedups": section("expert_formats", format_tables.speedups),
        "format_bandwidth": section("expert_formats", format_bandwidth),
        "layout_costs": section("expert_formats", format_tables.layout_costs),
        "headline": section("serving", _headline),
        "serving": section("serving", _serving),
        "served_host": section("serving", _served_host_times),
        "trained": section("trained_layer", _trained_layer),
        "router": section("select_experts", router),
        "linear": section("blockscale_linear", linear),
        "norm_quant": section("norm_quant", norms),
        "experts": section("fused_experts", experts),
        "block": section("fused_moe", lambda cells: _cells(cells, ("shard", "tokens"))),
        "formats": section("expert_formats", formats),
        "grouped": section("grouped_gemm", grouped),
        "training": section("grouped_gemm", training),
        "warm_start": section("warm_start", _warm_start),
        "overheads": section("overheads", _overheads),
    }


def plot(results: Result, path: Path) -> None:
    from matplotlib.figure import Figure

    shown = [(c, ratios) for c in COMPARISONS if (ratios := c.speedups(results))][::-1]
    figure = Figure(figsize=(10, 0.42 * len(shown) + 1.2), layout="constrained")
    axes = figure.subplots()
    for y, (_, ratios) in enumerate(shown):
        axes.scatter(
            ratios, [y] * len(ratios), s=18, alpha=0.5, c=["C0" if r >= 1 else "C3" for r in ratios]
        )
        axes.scatter(geometric_mean(ratios), y, marker="|", s=300, c="black")
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_yticks(range(len(shown)), [f"{c.work}\nvs {c.against}" for c, _ in shown], fontsize=8)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 0.7, 1, 1.5, 2, 3, 5], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.set(
        title=results["runs"][0]["card"],
        xlabel="the peer's time over ours: each cell, and their geometric mean",
    )
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    loaded = json.loads(Path(sys.argv[1] if sys.argv[1:] else RECORDED).read_text())
    for page in PAGES:
        fill(page, sections(loaded))
    plot(loaded, RESULTS / "speedups.png")
