"""What follows `--`: a server's flags, or its whole command with the variables before it."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..forecast.policy import Policy
from ..runtime.files import MIB, InputError, read_text

_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_LAUNCHER = re.compile(r"(.*/)?(env|exec|python[\d.]*|-[mu]|serve|(?P<engine>vllm|sglang)(\..+)?)")
_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_NUMBER = re.compile(r"(-1|\d{1,9}(?:\.\d{1,3})?)([kK]?)")
# What both engines have, under the names of our own options. `Policy.option_kinds` has the rest.
_KINDS = {
    **dict.fromkeys(("tp", "ep", "dp", "max_tokens"), int),
    **dict.fromkeys(("config", "dtype", "load_format", "quantization"), str),
    "overrides": dict,
}
_SPELLINGS = {
    **dict.fromkeys(("tp_size", "tensor_parallel_size"), "tp"),
    **dict.fromkeys(("ep_size", "expert_parallel_size"), "ep"),
    **dict.fromkeys(("dp_size", "data_parallel_size"), "dp"),
    **dict.fromkeys(("max_num_batched_tokens", "chunked_prefill_size"), "max_tokens"),
    **dict.fromkeys(("hf_overrides", "json_model_override_args"), "overrides"),
    "q": "quantization",
}


class ServeLine(NamedTuple):
    flags: list[str]  # with their values
    variables: Mapping[str, str]
    engine: str | None = None
    model: str | None = None


def split(words: Sequence[str]) -> ServeLine:
    """Return the parts of a line like `A=1 vllm serve MODEL -tp 8`. All are optional."""
    words = list(words)
    if len(words) == 1 and " " in words[0]:  # pasted between quotes
        try:
            words = shlex.split(words[0].replace("\\\n", " "))
        except ValueError as error:
            raise InputError(f"what follows `--` is no command line: {error}") from None
    variables, engine, model = {}, None, None
    while words and (not words[0].startswith("-") or words[0] in ("-m", "-u")):
        word = words.pop(0)
        if assignment := _VARIABLE.fullmatch(word):
            variables[assignment[1]] = assignment[2]
        elif launcher := _LAUNCHER.fullmatch(word):
            engine = launcher["engine"] or engine
        elif engine and not model:
            model = word
        else:
            raise InputError("give `--` an engine's flags, or a `vllm serve` or SGLang command")
    flags = []
    for name, values, spelt in _flags(words):
        if name in ("model", "model_path") and values:
            model = values[0]
        else:
            flags += spelt
    return ServeLine(flags, variables, engine, model)


def options(flags: Sequence[str], engine: Policy) -> dict[str, Any]:
    """Return the values of the flags that change a choice, by name. Any other is ignored."""
    found = _options(flags, engine)
    if path := found.pop("config", None):
        return _options(_flags_in(Path(os.path.expanduser(path))), engine) | found
    return found


def _options(flags: Sequence[str], engine: Policy) -> dict[str, Any]:
    kinds, found = {**_KINDS, **engine.option_kinds}, dict[str, Any]()
    for spelling, values, (flag, *_) in _flags(flags):
        name, *path = spelling.split(".")
        if level := re.fullmatch(r"O(\d)", name):
            name, values = "O", [level[1]]
        name = engine.option_spellings.get(name) or _SPELLINGS.get(name, name)
        flag = flag.partition("=")[0]
        if kinds.get(negated := name.removeprefix("no_")) is bool:
            found[negated] = name == negated and [v.lower() for v in values] != ["false"]
        elif name in kinds and len(values) != 1:
            raise InputError(f"{flag} takes one value; got {len(values)}")
        elif kinds.get(name) is dict and path:
            _set(found.setdefault(name, {}), path, values[0])
        elif name in kinds:
            value = _value(flag, kinds[name], values[0])
            found[name] = found.get(name, {}) | value if kinds[name] is dict else value
    return found


def _flags(words: Sequence[str]) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield each flag's name with underscores, its values, and its words as they were typed."""
    starts = [index for index, word in enumerate(words) if _FLAG.fullmatch(word)]
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        flag, *values = spelt = list(words[start:end])
        name, has_value, value = flag.lstrip("-").partition("=")
        # vLLM's -ep is a switch, and SGLang's --ep a number.
        name = "enable_expert_parallel" if flag == "-ep" else name.replace("-", "_")
        yield name, [value] * bool(has_value) + values, spelt


def _value(flag: str, kind: type, text: str) -> Any:
    if kind is str:
        return text if flag == "--config" else text.lower()
    if kind is int:
        if not (number := _NUMBER.fullmatch(text)) or ("." in text and not number[2]):
            raise InputError(f"{flag} takes a whole number; got {text!r:.40}")
        return int(float(number[1]) * {"": 1, "k": 1000, "K": 1024}[number[2]])
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (RecursionError, ValueError):
        pass
    raise InputError(f"{flag} takes a JSON object")  # which may hold a secret


def _set(table: dict[str, Any], path: Sequence[str], text: str) -> None:
    """Set a value by a dotted flag like `-cc.pass_config.fuse_norm_quant=false`."""
    for key in path[:-1]:
        inner = table.get(key)
        table[key] = table = inner if isinstance(inner, dict) else {}
    try:
        table[path[-1]] = json.loads(text.lower() if text in ("True", "False") else text)
    except (RecursionError, ValueError):
        table[path[-1]] = text


def _flags_in(path: Path) -> list[str]:
    """Return the options of an engine's YAML file as flags."""
    import yaml

    try:
        fields = yaml.safe_load(read_text(path, MIB)[0]) or {}
    except (RecursionError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)  # its message would quote the file
        where = f", at line {mark.line + 1}" if mark else ""
        raise InputError(f"--config {path} is not YAML{where}") from None
    if not isinstance(fields, dict):
        raise InputError(f"--config {path} must hold options and their values")
    kept = {name: value for name, value in fields.items() if not isinstance(value, list | None)}
    return [
        f"--{name}={json.dumps(value, default=str) if isinstance(value, dict) else value}"
        for name, value in kept.items()
    ]
