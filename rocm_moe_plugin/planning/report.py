"""The start-up report: which backend runs each shape, and why not a better one."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from .. import __version__
from ..runtime.device import Device
from ..runtime.files import write_atomically
from .selection import ENGINE, Plan

FORMAT_VERSION = 1
PROGRESS = "rocm-moe-plugin has run %d of %d races"  # in the log, for `rocm-moe warm`
PLUGIN = "the plugin"  # what is passed over when no backend is considered


class Swap(NamedTuple):
    """A race that a backend won, for batches of `first` to `last` tokens. Times are at `last`."""

    first: int
    last: int
    input: str
    backend: str
    us: float
    default: str
    default_us: float
    host_us: float | None = None
    default_host_us: float | None = None


class Batches(NamedTuple):
    """The backend that serves batches of `first` to `last` tokens after a race."""

    first: int
    last: int
    input: str
    backend: str


@dataclass(frozen=True)
class Entry:
    """One decision, which any number of layers share."""

    operator: str
    shape: str
    backend: str
    passed_over: tuple[tuple[str, str], ...] = ()
    layout: str | None = None
    notes: tuple[str, ...] = ()
    swaps: tuple[Swap, ...] = ()
    batches: tuple[Batches, ...] = ()
    eager_swaps: tuple[Swap, ...] = ()  # the two above are for calls that a graph captures
    eager_batches: tuple[Batches, ...] = ()

    @property
    def runs(self) -> str:
        return f"{self.backend}, {self.layout}" if self.layout else self.backend

    def remarks(self) -> tuple[str, ...]:
        """Return the reasons, one line for backends that share one, and then the notes."""
        backends = defaultdict(list)
        for backend, reason in self.passed_over:
            backends[reason].append(backend)
        reasons = (f"not {' or '.join(names)}: {reason}" for reason, names in backends.items())
        return (*reasons, *self.notes)

    def as_json(self, layers: Iterable[str]) -> dict[str, Any]:
        raced = "swaps", "batches", "eager_swaps", "eager_batches"
        return asdict(self) | {
            "passed_over": dict(self.passed_over),
            "notes": list(self.notes),
            **{name: [each._asdict() for each in getattr(self, name)] for name in raced},
            "layers": list(layers),
        }


def left_to_engine(operator: str, shape: str, reason: str) -> Entry:
    """Return the entry for a layer that the plugin does not plan at all."""
    return Entry(operator, shape, ENGINE, ((PLUGIN, reason),))


def joined(spans: Iterable[range]) -> list[tuple[int, int]]:
    """Return the first and last value of ascending ranges, joining those that meet or overlap."""
    runs: list[tuple[int, int]] = []
    for span in spans:
        first, last = runs.pop() if runs and span[0] <= runs[-1][1] + 1 else (span[0], span[-1])
        runs.append((first, max(last, span[-1])))
    return runs


def batches_of(plan: Plan, forms: Sequence[str], limit: int) -> tuple[Batches, ...]:
    """Return each backend's runs of batch sizes, for 16-bit input and then for FP8 input."""
    return tuple(
        Batches(*joined(sizes for sizes, _ in own)[0], form, backend)
        for form in forms
        for backend, own in groupby(plan.spans(limit, form != forms[0]), lambda s: s[1].backend)
    )


def batch_sizes(spans: Iterable[range]) -> str:
    """Return ascending ranges as text, like "1-16,64"."""
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in joined(spans))


@dataclass
class RaceCost:
    """What the start-up race took on this rank."""

    cache: str
    timing_seconds: float = 0.0
    compiling_seconds: float = 0.0
    seconds: float = 0.0  # in all, waiting for other ranks included
    unfinished: str | None = None  # why some race is left for the next start


@dataclass
class Report:
    engine: str
    device: Device | None = None
    rank: int = 0
    checked_kernels: int = 0
    check_seconds: float = 0.0
    layers: dict[str, Entry] = field(default_factory=dict)
    race: RaceCost | None = None
    guest: str | None = None  # why the plugin is a guest in this release, and what that costs

    def entries(self) -> dict[Entry, list[str]]:
        """Return each decision and its layers, routers first."""
        entries = defaultdict(list)
        for layer, entry in self.layers.items():
            entries[entry].append(layer)
        return dict(sorted(entries.items(), key=lambda item: item[0].operator != "router"))

    def text(self) -> str:
        """Return the report for the log. Shapes with the same outcome share a line."""
        groups = defaultdict(list)
        for entry, layers in self.entries().items():
            names = "/".join(dict.fromkeys(layer.rpartition(".")[2] for layer in layers))
            outcome = entry.operator, entry.runs, entry.remarks()
            groups[outcome].append(f"{entry.shape} ({names} x{len(layers)})")
        lines = [
            f"rocm-moe-plugin {__version__} is on in {self.engine}, rank {self.rank}, "
            f"on {self.device}; self-check of {self.checked_kernels} kernels took "
            f"{self.check_seconds:.1f} s, compiling included"
        ]
        if self.guest:
            lines.append(f"  guest: {self.guest}")
        if self.race:
            swapped = sum(bool(entry.swaps or entry.eager_swaps) for entry in self.entries())
            lines.append(
                f"  race: another kernel was faster for {swapped} of {len(self.entries())} shapes; "
                f"it took {self.race.seconds:.1f} s, and is remembered in {self.race.cache}"
            )
        for (operator, runs, remarks), shapes in groups.items():
            lines.append(f"  {operator}: {runs}: {', '.join(shapes)}")
            lines += [f"      {remark}" for remark in remarks]
        if not groups:
            lines.append("  this model has no MoE router and no FP8 block-scale linear")
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "plugin_version": __version__,
            "engine": self.engine,
            "guest": self.guest,
            "rank": self.rank,
            "device": asdict(self.device) if self.device else None,
            "self_check": {"kernels": self.checked_kernels, "seconds": self.check_seconds},
            "race": asdict(self.race) if self.race else None,
            "entries": [entry.as_json(layers) for entry, layers in self.entries().items()],
        }

    def write(self, path: Path) -> Path:
        """Write the JSON to `report.json` on rank 0, and to `report.rank3.json` on rank 3."""
        if self.rank:
            path = path.with_name(f"{path.stem}.rank{self.rank}{path.suffix}")
        write_atomically(path, json.dumps(self.as_json(), indent=2) + "\n")
        return path


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
