"""The file that `rocm-moe tune` writes and ROCM_MOE_TUNING names. docs/cli.md has its format.

Every later release must open it. So fields and operators that are not known here are passed over
and kept, and `FORMAT_VERSION` rises only when an older release would misread the file.
"""

from __future__ import annotations

import errno
import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from ..planning.tuning import Measurement, TimedStep, Tuning, same_model
from ..runtime.device import Device
from ..runtime.files import LOCK_SECONDS, MIB, InputError, read_json, update_file

FORMAT = "rocm-moe-tuning"
FORMAT_VERSION = 1
MAX_BYTES = 64 * MIB
_OWN_FIELDS = ("format", "format_version", "entries")
_KINDS = {
    str: "text",
    int: "a whole number above 0",
    float: "a number above 0",
    bool: "true or false",
    dict: "an object",
    list: "a list that is not empty",
}
_REQUIRED: Any = object()


def load_tuning(path: Path | None) -> Tuning:
    """Read the file that ROCM_MOE_TUNING names, if any. An unreadable one stops the start."""
    try:
        return read_tuning(path) if path else Tuning()
    except InputError as error:
        raise InputError(f"ROCM_MOE_TUNING: {error}") from None


def read_tuning(path: Path) -> Tuning:
    document = _document(path)
    digest = hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
    return Tuning(tuple(entry.measurement for entry in _stored(path, document)), digest)


class Stored(NamedTuple):
    """An entry as it stands in a file, unknown fields included, and as this release reads it."""

    fields: dict[str, Any]
    measurement: Measurement

    def for_device(self, gpu: Device) -> Stored:
        origin = self.fields.get("measured_on", self.measurement.device.name)
        named = {"device": asdict(gpu), "measured_on": origin}
        return Stored(self.fields | named, replace(self.measurement, device=gpu))


def read_stored(path: Path) -> tuple[list[Stored], dict[str, Any]]:
    """Return a file's entries, and its notes: the top-level fields that this release ignores."""
    document = _document(path)
    notes = {name: value for name, value in document.items() if name not in _OWN_FIELDS}
    return _stored(path, document), notes


def record(path: Path, measurement: Measurement, wait: float = LOCK_SECONDS) -> None:
    """Add a measurement to the file, in place of any for the same device and problem."""
    add_entries(path, [Stored(as_json(measurement), measurement)], wait=wait)


def add_entries(
    path: Path,
    entries: list[Stored],
    spare: Sequence[Stored] = (),
    notes: Mapping[str, Any] | None = None,
    wait: float = LOCK_SECONDS,
) -> tuple[int, int]:
    """Add entries to a file. Return how many it then has, and how many a later one replaced.

    `spare` entries and `notes` are added where there is no other. The file is locked and read
    again, so that runs which share it keep each other's entries.
    """
    kept: list[Stored] = []
    replaced = 0

    def merged() -> str:
        nonlocal replaced
        new = {"format": FORMAT, "format_version": FORMAT_VERSION, "entries": []}
        document: dict[str, Any] = _document(path) if path.exists() else new
        everything = [*spare, *_stored(path, document), *entries]
        devices: dict[str, list[Device]] = defaultdict(list)  # of the entries kept, by problem
        for at, entry in reversed(list(enumerate(everything))):
            m = entry.measurement
            later = devices[json.dumps((m.operator, m.problem), sort_keys=True)]
            if any(same_model(m.device, other) for other in later):
                replaced += at >= len(spare)
            else:
                later.append(m.device)
                kept.append(entry)
        for name, value in (notes or {}).items():
            document.setdefault(name, value)
        return _readable_text(path, document | {"entries": [e.fields for e in kept[::-1]]})

    update_file(path, merged, wait)
    return len(kept), replaced


def _readable_text(path: Path, document: dict[str, Any]) -> str:
    """Return a document as a file's text, unless reading that file would fail.

    The refusal is an OSError, as for a full disk: an InputError says that the file is at fault.
    """
    text = json.dumps(document, indent=1) + "\n"  # ASCII, so its length is its size
    if len(text) > MAX_BYTES:
        reason = f"not written, as it would be over the limit of {MAX_BYTES // MIB} MiB"
        raise OSError(errno.EFBIG, reason, str(path))
    try:
        _stored(path, json.loads(text))
    except InputError as error:
        raise OSError(errno.EINVAL, f"not written, as it could not be read: {error}") from None
    return text


def as_json(measurement: Measurement) -> dict[str, Any]:
    fields = asdict(measurement)
    head = {name: fields.pop(name) for name in ("operator", "problem")}
    steps = {
        name: [{k: v for k, v in step.items() if v is not None or k == "launch"} for step in listed]
        for name in ("steps", "eager_steps")
        if (listed := fields.pop(name))
    }
    return head | {"backend": measurement.backend} | fields | steps


def _document(path: Path) -> dict[str, Any]:
    document = read_json(path, MAX_BYTES)
    if document.get("format") != FORMAT:
        raise InputError(f"{path} is not a tuning file: its format is not {FORMAT!r}")
    version = _Fields(str(path), document).get("format_version", int)
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade rocm-moe-plugin, or tune again into another file"
        )
    if not isinstance(document.get("entries"), list):
        raise InputError(f"{path}: entries must be a list; got {document.get('entries')!r:.60}")
    return document


def _stored(path: Path, document: dict[str, Any]) -> list[Stored]:
    entries = enumerate(document["entries"])
    return [Stored(e, _measurement(_Fields(f"{path}: entries[{at}]", e))) for at, e in entries]


def _measurement(entry: _Fields) -> Measurement:
    gpu = _Fields(f"{entry.where}.device", entry.get("device", dict))
    measurement = Measurement(
        entry.get("operator", str),
        entry.get("problem", dict),
        Device(gpu.get("name", str), gpu.get("arch", str), gpu.get("compute_units", int)),
        entry.get("layout", str),
        _steps(entry, "steps", _REQUIRED),
        entry.get("default", str),
        entry.get("engine_kernel", str, None),
        entry.get("complete", bool, True),
        entry.get("versions", dict, {}),
        _steps(entry, "eager_steps", ()),
    )
    if (said := entry.get("backend", str, measurement.backend)) != measurement.backend:
        raise InputError(
            f"{entry.where}: backend is {said!r}, but its steps name {measurement.backends!r:.80}"
        )
    return measurement


def _steps(entry: _Fields, name: str, default: Any) -> tuple[TimedStep, ...]:
    listed = enumerate(entry.get(name, list, default))
    steps = tuple(_step(_Fields(f"{entry.where}.{name}[{at}]", step)) for at, step in listed)
    if any(a.tokens >= b.tokens for a, b in pairwise(steps)):
        raise InputError(f"{entry.where}: the {name}' tokens must rise")
    return steps


def _step(step: _Fields) -> TimedStep:
    return TimedStep(
        step.get("tokens", int),
        step.get("backend", str),
        step.get("launch", dict, None),
        step.get("us", float),
        step.get("default_us", float),
        step.get("host_us", float, None),
        step.get("default_host_us", float, None),
    )


class _Fields:
    def __init__(self, where: str, fields: object) -> None:
        if not isinstance(fields, dict):
            raise InputError(f"{where} must be an object; got {fields!r:.60}")
        self.where, self._fields = where, fields

    def get(self, name: str, kind: type, default: Any = _REQUIRED) -> Any:
        value: Any = self._fields.get(name)
        if value is None and default is not _REQUIRED:
            return default
        if kind in (int, float) and type(value) in (int, float):
            if 0 < value < 1e15 and kind(value) == value:
                return kind(value)
        elif type(value) is kind and value != []:
            return value
        raise InputError(f"{self.where}: {name} must be {_KINDS[kind]}; got {value!r:.60}")
