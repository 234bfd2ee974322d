"""Summaries of `expert_formats`: a row for each format, and a column for each range of tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any

from .cells import OURS
from .expert_formats import EVERY_SHARD, HELD_OUT
from .markdown import table

Cell = dict[str, Any]
TOKENS = {
    "1 token": range(1, 2),
    "2 to 8": range(2, 9),
    "16 to 256": range(16, 257),
    "prefill": range(257, 1 << 20),
}
FORMATS = {
    "INT4, GPTQ": ("int4_g32", "int4_g128"),
    "AWQ": ("int4_g128_zero",),
    "MXFP4": ("mxfp4",),
    "NVFP4": ("nvfp4",),
    "MXFP8": ("mxfp8",),
    "per-channel FP8": ("fp8_channel",),
    "per-tensor FP8": ("fp8_tensor",),
    "bf16": ("16-bit",),
}
PEERS = "vLLM Triton", "Marlin", "triton_kernels", "vLLM emulation"


def _groups(cells: Iterable[Cell]) -> Iterator[tuple[str, list[Cell]]]:
    """Yield each format's label and cells, with the held-out shards apart."""
    groups: dict[str, list[Cell]] = {
        label + suffix: [] for label in FORMATS for suffix in ("", ", held out")
    }
    for cell in cells:
        for label, names in FORMATS.items():
            if EVERY_SHARD[cell["shard"]].format in names:
                groups[label + ", held out" * (cell["shard"] in HELD_OUT)].append(cell)
    yield from ((label, group) for label, group in groups.items() if group)


def _columns(
    cells: Sequence[Cell],
    figure: Callable[[Cell], float],
    form: Callable[[float], str],
    worst: Callable[[list[float]], float] = min,
) -> Iterator[str]:
    """Yield each range's geometric mean and, if it has several cells, its worst."""
    for tokens in TOKENS.values():
        values = [figure(cell) for cell in cells if cell["tokens"] in tokens]
        mean = form(geometric_mean(values)) if values else ""
        yield f"{mean} ({form(worst(values))})" if len(values) > 1 else mean


def _time_over(first: str, second: str) -> Callable[[Cell], float]:
    return lambda cell: cell["us"][first] / cell["us"][second]


def speedups(cells: Sequence[Cell]) -> str:
    """Return a table of our speed-up over each peer."""
    rows = [
        [label, peer, *_columns(group, _time_over(peer, OURS), "{:.2f}x".format)]
        for peer in PEERS
        for label, group in _groups(cell for cell in cells if peer in cell["us"])
    ]
    return table(["experts", "against", *TOKENS], rows, 2)


def bandwidth(cells: Sequence[Cell], share: Callable[[Cell], float]) -> str:
    """Return a table of our share of a copy's rate."""
    rows = [[label, *_columns(group, share, "{:.0%}".format)] for label, group in _groups(cells)]
    return table(["experts", *TOKENS], rows, 1)


def layout_costs(cells: Sequence[Cell]) -> str:
    """Return a table of our time on each of aiter's layouts, over that on the plain one."""
    rows = []
    for label, group in _groups(cells):
        names = dict.fromkeys(n for cell in group for n in cell["us"] if n.startswith(f"{OURS}, "))
        for name in names:
            timed = [cell for cell in group if name in cell["us"]]
            costs = _columns(timed, _time_over(name, OURS), "{:.2f}".format, worst=max)
            rows.append([label, f"`{name.removeprefix(f'{OURS}, ')}`", *costs])
    return table(["experts", "layout", *TOKENS], rows, 2)
