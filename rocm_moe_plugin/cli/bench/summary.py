"""A result as text for the terminal, as Markdown for a bug report, and as a plot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from ...planning.report import batch_sizes, counted
from ...planning.selection import ENGINE
from ..output import columns, printable
from .client import Workload
from .comparison import MEASURES, Cell, Comparison, Figure

UNITS = {"tpot_ms": "ms", "ttft_ms": "ms", "tokens_per_s": "tokens/s"}


@dataclass
class Setup:
    """What was run, and where."""

    model: str
    engine: str
    command: str
    workload: Workload
    versions: dict[str, str]
    variables: dict[str, str]
    notes: list[str]
    start_seconds: dict[str, list[float]]
    device: str = "an unknown device"  # until the plugin's report names it

    def __str__(self) -> str:
        return f"{self.model} in {self.engine} on {self.device}"


def text(setup: Setup, comparison: Comparison) -> list[str]:
    """Return the result's lines. The verdict is last, where a terminal leaves the eye."""
    load, starts = setup.workload, setup.start_seconds
    rounds = len(comparison.cells[0].off.rounds)
    return [
        str(setup),
        f"{load.input_tokens} tokens in and {load.output_tokens} out. Medians of {rounds} rounds "
        f"from {counted(len(starts['on']), 'start')}, ± their standard deviation.",
        "",
        *_speed(comparison.cells),
        "",
        f"Agreement: {comparison.agreement}.",
        *(f"  But {fault}." for fault in comparison.agreement.faults),
        f"Start-up: {median(starts['off']):.0f} s off, {median(starts['on']):.0f} s on.",
        *_kernels(comparison),
        *(f"Note: {note}." for note in setup.notes),
        "",
        f"Verdict: {comparison.verdict()[1]}.",
    ]


def _speed(cells: Sequence[Cell]) -> list[str]:
    def figure(one: Figure) -> str:
        digits = 2 if one.median < 100 else 1 if one.median < 1000 else 0
        return f"{one.median:7.{digits}f} ±{one.noise:.1%}"

    rows = [["", "concurrency", "plugin off".rjust(13), "plugin on".rjust(13), "speed-up"]]
    for cell in cells:
        first = cell.concurrency == cells[0].concurrency
        change = "within noise" if cell.change == "same" else cell.change
        rows.append(
            [
                f"{MEASURES[cell.measure]}, {UNITS[cell.measure]}" if first else "",
                f"{cell.concurrency:11}",
                figure(cell.off),
                figure(cell.on),
                f"{cell.speedup:.2f}x {change}",
            ]
        )
    return columns(rows)


def _kernels(comparison: Comparison) -> list[str]:
    shapes = defaultdict(list)
    for entry in comparison.changed:
        backends = dict.fromkeys(each["backend"] for each in _batches(entry)) or [entry["backend"]]
        for backend in (name for name in backends if name != ENGINE):
            runs = ", ".join(filter(None, [backend, entry["layout"]]))
            shapes[entry["operator"], runs].append(_layers(entry, backend))
    rows = [[operator, runs, "; ".join(names)] for (operator, runs), names in shapes.items()]
    heading = f"Kernels: the plugin runs {len(comparison.changed)} of {len(comparison.entries)}"
    return [f"{heading}; report.json says why.", *columns(rows)]


def _batches(entry: dict[str, Any]) -> list[dict[str, Any]]:
    return entry["batches"] + entry["eager_batches"]


def _layers(entry: dict[str, Any], backend: str) -> str:
    """Return an entry's shape and layers, and the batch sizes that a race left to `backend`."""
    own = sorted((b["first"], b["last"]) for b in _batches(entry) if b["backend"] == backend)
    sizes = batch_sizes(range(first, last + 1) for first, last in own)
    return f"{entry['shape']} (x{len(entry['layers'])}{f', M={sizes}' if own else ''})"


def bug_report(setup: Setup, headline: str, lines: Sequence[str]) -> str:
    """Return Markdown with a result or a failure, and all that it takes to repeat it."""
    versions = ", ".join(f"{name} {version}" for name, version in setup.versions.items())
    variables = [f"{name}={value}" for name, value in setup.variables.items()]
    block = [f"$ {setup.command}", "", *lines, "", versions, *variables]
    indented = "\n".join(f"    {printable(line)}".rstrip() for line in block)
    return f"**rocm-moe bench:** {printable(headline)}\n\n{indented}\n"


def plot(setup: Setup, comparison: Comparison, path: Path) -> bool:
    """Draw each measure off and on, a dot for each round. Return False without matplotlib."""
    try:
        from matplotlib import figure
    except ImportError:
        return False

    page = figure.Figure(figsize=(12, 4), layout="constrained")
    page.suptitle(f"{setup}\n{comparison.verdict()[1]}", fontsize=10, parse_math=False)
    for axes, (measure, name) in zip(page.subplots(1, 3), MEASURES.items(), strict=True):
        cells = [cell for cell in comparison.cells if cell.measure == measure]
        for x, cell in enumerate(cells):
            for offset, side, color in (-0.2, "off", "darkgrey"), (0.2, "on", "tab:red"):
                one = getattr(cell, side)
                label = None if x else f"plugin {side}"
                axes.bar(x + offset, one.median, 0.38, color=color, label=label)
                axes.plot([x + offset] * len(one.rounds), one.rounds, "k.", markersize=3)
            top = max(*cell.off.rounds, *cell.on.rounds)
            gain = "within noise" if cell.change == "same" else f"{cell.speedup:.2f}x"
            axes.annotate(gain, (x, top), (0, 4), textcoords="offset points", ha="center")
        axes.set_xticks(range(len(cells)), [str(cell.concurrency) for cell in cells])
        axes.set(xlabel="concurrency", ylabel=f"{name}, {UNITS[measure]}", ymargin=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    page.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    page.savefig(path, dpi=110)
    return True
