"""How each engine matches a module against the names in a `quantization_config`.

The rules differ by engine and by checkpoint format: a parent's name covers its children in one,
and nothing in the next. The tests compare each with the layers that the real engine builds.
"""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from .config import Config

T = TypeVar("T")
Name = tuple[str, ...]  # a module's full name, in each spelling that the engine takes for it


class MixedPartsError(ValueError):
    """The parts that an engine fuses into one weight are quantised differently."""


class Module(NamedTuple):
    name: Name
    parts: tuple[Name, ...] = ()  # the checkpoint's linears that the engine fuses into it
    is_experts: bool = False


class Entries:
    """A list of names and patterns. It may have tens of thousands, so names are indexed."""

    def __init__(self, declared: Config, entries: Iterable[object]) -> None:
        self.names: dict[str, int] = {}  # with each one's place in the list
        self._patterns: dict[str, re.Pattern[str]] = {}
        for entry in entries:
            if not isinstance(entry, str):
                raise declared.error("a layer's name must be text", entry)
            self.names.setdefault(entry, len(self.names))
            try:
                if entry.startswith("re:"):
                    self._patterns[entry] = re.compile(entry[3:])
            except (re.error, OverflowError, RecursionError) as error:
                raise declared.error(f"a layer pattern is not valid ({error})", entry) from None
        self._lines = "".join(f"\n{entry}" for entry in self.names)
        self._wildcards = [entry for entry in self.names if re.search(r"[*?[]", entry)]

    @functools.cached_property
    def _unrooted(self) -> set[str]:
        return {entry.removeprefix("model.").rstrip(".") for entry in self.names}

    def has(self, name: Name) -> bool:
        return any(each in self.names for each in name)

    def first_match(self, name: Name) -> str | None:
        """Return the first entry that is this name, or a "re:" pattern that matches its start."""
        found = [entry for entry, regex in self._patterns.items() if any(map(regex.match, name))]
        found += [each for each in name if each in self.names]
        return min(found, key=self.names.__getitem__, default=None)

    def matches(self, name: Name) -> bool:
        return self.first_match(name) is not None

    def has_suffix(self, name: Name) -> bool:
        """Return whether an entry is the name's last few dotted parts."""
        return any(self.has(_suffixes(each)) for each in name)

    def has_run(self, name: Name) -> bool:
        """Return whether an entry, less any "model.", is a run of the name's dotted parts."""
        return any(run in self._unrooted for each in name for run in _runs(each))

    def has_substring(self, name: Name) -> bool:
        return any(entry in each for entry in self.names for each in name)

    def has_wildcard(self, name: Name) -> bool:
        return any(fnmatch.filter(name, entry) for entry in self._wildcards)

    def has_child(self, name: Name) -> bool:
        return any(f"\n{each}." in self._lines for each in name)

    def contains(self, name: Name) -> bool:
        """Return whether the name lies anywhere within an entry."""
        return any(each in self._lines for each in name)


def _suffixes(name: str) -> Name:
    parts = name.split(".")
    return tuple(".".join(parts[start:]) for start in range(len(parts)))


def _runs(name: str) -> Iterable[str]:
    parts = name.split(".")
    return (run for stop in range(len(parts)) for run in _suffixes(".".join(parts[: stop + 1])))


def agreed(values: Iterable[T]) -> T:
    """Return the value that all the parts of a fused weight have."""
    first, *others = values
    if any(value != first for value in others):
        raise MixedPartsError
    return first


def _whole_or_parts(test: Callable[[Name], bool], module: Module) -> bool:
    return test(module.name) or (bool(module.parts) and agreed(map(test, module.parts)))


def _within_experts(entries: Entries, name: Name) -> bool:
    """Whether an entry lies within routed or shared experts: one weight stands for them all."""
    return "experts" in name[0] and entries.contains(name)


def _vllm_fp8(entries: Entries, module: Module) -> bool:
    if module.parts:
        return _whole_or_parts(entries.has, module)
    return entries.has(module.name) or _within_experts(entries, module.name)


def _sglang_fp8(entries: Entries, module: Module) -> bool:
    if module.parts:
        return _whole_or_parts(entries.has_run, module)
    unrooted = tuple(name.removeprefix("model.") for name in module.name)
    return entries.has_run(module.name) or _within_experts(entries, unrooted)


def _vllm_compressed(entries: Entries, module: Module) -> bool:
    return _whole_or_parts(entries.matches, module)


def _sglang_compressed(entries: Entries, module: Module) -> bool:
    return _whole_or_parts(lambda name: entries.has_suffix(name) or entries.matches(name), module)


def _quark(entries: Entries, module: Module) -> bool:
    has_child = module.is_experts and entries.has_child(module.name)
    return has_child or _whole_or_parts(entries.matches, module)


def _vllm_modelopt(entries: Entries, module: Module) -> bool:
    def excludes(name: Name) -> bool:
        is_matched = entries.has_substring(name) or entries.has_wildcard(name)
        return is_matched or _vllm_fp8(entries, Module(name))

    every_part = bool(module.parts) and all(map(excludes, module.parts))
    return every_part or _vllm_fp8(entries, module) or excludes(module.name)


def _sglang_modelopt(entries: Entries, module: Module) -> bool:
    pieces = *module.name, *module.name[0].split(".")
    if entries.has(pieces) or entries.has_wildcard(pieces):
        return True
    # An entry that ends in one of MLA's linears excludes that linear in every layer.
    latent = "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"
    tails = [name for name in latent if name in pieces[-1]]
    if tails and any(entry.rpartition(".")[2] in tails for entry in entries.names):
        return True
    return not module.is_experts and _sglang_fp8(entries, module)


def _awq(entries: Entries, module: Module) -> bool:
    return _whole_or_parts(entries.has_substring, module)


# Whether a module stays in 16 bits, by engine and `quant_method`.
IGNORES: dict[tuple[str, str], Callable[[Entries, Module], bool]] = {
    ("vllm", "fp8"): _vllm_fp8,
    ("vllm", "compressed-tensors"): _vllm_compressed,
    ("vllm", "quark"): _quark,
    ("vllm", "modelopt"): _vllm_modelopt,
    ("vllm", "mxfp8"): _vllm_modelopt,
    ("vllm", "awq"): _awq,
    ("sglang", "fp8"): _sglang_fp8,
    ("sglang", "compressed-tensors"): _sglang_compressed,
    ("sglang", "quark"): _quark,
    ("sglang", "modelopt"): _sglang_modelopt,
    ("sglang", "mxfp8"): _sglang_fp8,
    ("sglang", "awq"): _awq,
}
