"""`explain` on one screen: what changes, what does not and why, and the next command."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..planning.report import counted

MAX_LINES, WIDTH = 25, 100
_MORE = "... --verbose lists every shape and note"
Entry = Mapping[str, Any]  # as in the JSON


def digest(
    head: Sequence[str], entries: Sequence[Entry], notes: Sequence[str], step: str | None
) -> list[str]:
    """Return at most `MAX_LINES` lines. The head and the command are not wrapped."""
    lines = list(head)
    tail = ["", f"next: {step}"] if step else []
    items = [*_sections(entries), [""] * bool(notes), *(_wrapped(f"note: {n}") for n in notes)]
    room = MAX_LINES - len(tail)
    if sum(map(len, [lines, *items])) > room:
        tail, room = [_MORE, *tail], room - 1
    for item in items:
        if len(lines) + len(item) > room:
            break
        lines += item
    return [*lines, *tail]


def _sections(entries: Sequence[Entry]) -> Iterator[list[str]]:
    """Yield the lines of each outcome that some layers share, the first of a kind under a title."""
    kinds: dict[str, Counter[tuple[str, str]]] = {
        title: Counter() for title in ("changes:", "raced at the next start:", "stays:")
    }
    changes, raced, stays = kinds.values()
    for entry in entries:
        if entry["changes"]:
            kind, text = changes, _winners(entry)
        elif entry["contenders"]:
            kind, text = raced, f"{' and '.join(entry['contenders'])}, against the engine's kernel"
        else:
            kind, text = stays, _reason(entry)
        kind[entry["operator"], text] += len(entry["layers"])
    yield [""]
    for title, outcomes in kinds.items():
        for index, ((operator, text), layers) in enumerate(outcomes.items()):
            item = _wrapped(f"  {operator} ({counted(layers, 'layer')}): {text}")
            yield item if index else [title, *item]


def _winners(entry: Entry) -> str:
    if won := dict.fromkeys(swap["backend"] for swap in entry["swaps"]):
        return f"{' and '.join(won)}, at the batch sizes that it has won"
    return f"{entry['backend']}{', if it wins its race' * bool(entry['contenders'])}"


def _reason(entry: Entry) -> str:
    """Return why our own kernel is passed over, or else why any is."""
    reasons = entry["passed_over"]
    if entry["batches"]:
        return "the engine's kernel won its race"
    if entry["backend"] != "engine":
        return f"the engine already runs it on {entry['backend']}"
    return reasons.get("triton") or next(iter([*reasons.values(), *entry["notes"]]), "")


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, subsequent_indent="    ", break_on_hyphens=False)
