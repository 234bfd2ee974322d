"""A model's `config.json`: finding it, and reading typed fields under each family's names."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..runtime.files import MIB, InputError, read_json
from . import hub
from .builtin import BUILTIN_MODELS
from .families import UNKNOWN, Family

MAX_BYTES = 16 * MIB
LARGEST_SIZE = 1 << 24
_TYPE_NAMES = {
    bool: "true or false",
    float: "a number",
    dict: "an object",
    list: "a list",
    str: "text",
}


@dataclass(frozen=True)
class Config:
    """A JSON object whose fields are checked as they are read. A null field counts as absent."""

    name: str
    outer: Mapping[str, Any]
    family: Family = UNKNOWN
    engine: str = "vllm"  # whose reading of it counts
    # No engine loads it, for want of `architectures` or `model_type`: it only lists shapes.
    is_sketch: bool = field(default=False, kw_only=True)
    files: tuple[Path, ...] = field(default=(), kw_only=True)  # that it was read from
    stands_in: str | None = field(default=None, kw_only=True)  # why a built-in model is used

    @property
    def text(self) -> Mapping[str, Any]:
        """The language model's fields, which a multimodal model keeps in `text_config`."""
        inner = self.outer.get("text_config")
        return inner if isinstance(inner, dict) else self.outer

    def _find(self, names: tuple[str, ...]) -> tuple[str, Any]:
        family, text = self.family, self.text
        if fixed := next((name for name in names if name in family.fixed), None):
            return fixed, family.fixed[fixed]
        implied = {name: family.implied.get(name) for name in names if name not in text}
        for fields in (text, self.outer, implied, family.defaults):
            for name in names:
                if fields.get(name) is not None:
                    return name, fields[name]
        return names[0], None

    def has(self, *names: str) -> bool:
        return self._find(names)[1] is not None

    def get(self, *names: str, default: Any) -> Any:
        """Return the first of these fields that is set. It must be of the default's type."""
        name, value = self._find(names)
        if value is None:
            return default
        if isinstance(default, float) and type(value) is int and abs(value) <= LARGEST_SIZE:
            value = float(value)
        if type(value) is not type(default) or (type(value) is float and not math.isfinite(value)):
            raise self.error(f"{name} must be {_TYPE_NAMES[type(default)]}", value)
        return value

    def word(self, *names: str, default: str = "") -> str:
        """Return a field that names one of a set of choices, in lower case."""
        return str(self.get(*names, default=default)).strip().lower()

    def size(self, *names: str, default: int | None = None, most: int = LARGEST_SIZE) -> int:
        """Return a whole number. It is required if there is no default, and may be 0 if that is."""
        name, value = self._find(names)
        if value is None and default is None:
            raise InputError(f"{self.name} has no {' or '.join(names)}")
        if value is None:
            value = default
        least = 0 if default == 0 else 1
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.error(f"{name} must be a whole number from {least} to {most}", value)
        return int(value)

    def of_layer(self, name: str, layer: int) -> Any:
        """Return a layer's item in a list that has one for each layer, or None."""
        items = self.get(name, default=[])
        return items[layer] if layer < len(items) else None

    def section(self, *names: str) -> Config:
        """Return a nested object, which is empty if it is absent."""
        return Config(f"{self.name}, {self._find(names)[0]}", self.get(*names, default={}))

    def sections(self, name: str) -> dict[str, Config]:
        """Return the objects in a nested object, by their keys."""
        parent = self.section(name)
        return {key: parent.section(key) for key in parent.outer}

    def error(self, rule: str, value: object) -> InputError:
        return InputError(f"{self.name}: {rule}; got {value!r:.60}")


def load_config(model: str) -> Config:
    """Read a `config.json`, a folder that holds one, a Hugging Face id or a built-in model."""
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path) and os.path.exists(path / "config.json"):
        path /= "config.json"
    if os.path.exists(path) and not path.is_dir():
        return _read(str(path), path)
    found = "is a folder with no config.json" if os.path.isdir(path) else "is no file or folder"
    if hub.is_id(model) and not path.is_dir():
        try:
            return _read(model, hub.find_config(model))
        except hub.NotFoundError as reason:
            found = f"{found}, nor in the Hugging Face cache ({reason})"
    if hub.is_id(model) or "/" not in model:
        for name, fields in BUILTIN_MODELS.items():
            if _bare(model) in (_bare(name), _bare(re.sub(r"-a\d+b$", "", name))):
                return Config(name, fields, stands_in=None if model == name else f"{model} {found}")
    raise InputError(f"{model!r} {found}, nor a built-in model: {', '.join(BUILTIN_MODELS)}")


def _read(name: str, path: Path) -> Config:
    config = Config(name, read_json(path, MAX_BYTES), files=(path,))
    beside = path.with_name("hf_quant_config.json")  # where older ModelOpt exports declare theirs
    if config.has("quantization_config") or path.name != "config.json" or not beside.exists():
        return config
    declared = Config(str(beside), read_json(beside, MAX_BYTES)).get("quantization", default={})
    fields = {**config.outer, "quantization_config": {"quant_method": "modelopt", **declared}}
    return replace(config, outer=fields, files=(path, beside))


def _bare(name: str) -> str:
    """Return the same text for "kimi-k2" and "moonshotai/Kimi-K2-Instruct"."""
    return re.sub(r"-(fp8|instruct)\b|[-_. ]", "", name.rpartition("/")[2].lower())
