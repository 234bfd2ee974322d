"""Which scheme a module gets if it is not ignored: a checkpoint may give its layers several."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product

from ..formats.spec import MXFP4, MXFP8, NVFP4
from ..runtime.files import InputError
from . import schemes
from .config import Config
from .matching import Entries, Module, Name, agreed
from .schemes import NOT_QUANTIZED, Scheme

Lookup = Callable[[Module], Scheme]

_EXPERTS_CLASS = {"vllm": "RoutedExperts", "sglang": "FusedMoE"}
_EXPERTS_DTYPE = {
    "vllm": ("store_dtype", "expert_dtype"),
    "sglang": ("routed_experts_quant_method",),
}


def fp8(declared: Config, config: Config) -> Lookup:
    """Read `quant_method: fp8`, whose experts may be stored in four bits."""
    linears = experts = schemes.fp8(declared)
    stored = declared.word(*_EXPERTS_DTYPE[config.engine])
    if declared.word("moe_quant_algo") == "nvfp4":
        experts = Scheme.of(NVFP4)
    elif stored == "mxfp4" or config.word("expert_dtype") == "fp4":
        experts = Scheme.of(MXFP4)
    return lambda module: experts if module.is_experts else linears


def mxfp8(declared: Config, config: Config) -> Lookup:
    """Read `quant_method: mxfp8`, which has one scheme."""
    return lambda module: Scheme.of(MXFP8)


def awq(declared: Config, config: Config) -> Lookup:
    """Read `quant_method: awq`, which has one scheme."""
    scheme = schemes.awq(declared)
    return lambda module: scheme


def gptq(declared: Config, config: Config) -> Lookup:
    """Read GPTQ's `dynamic`, in which a pattern after "-:" leaves a module in 16 bits."""
    scheme, dynamic = schemes.gptq(declared), declared.get("dynamic", default={})
    skipped = Entries(declared, (f"re:{key[2:]}" for key in dynamic if key.startswith("-:")))
    return lambda module: NOT_QUANTIZED if skipped.matches(module.name) else scheme


def auto_round(declared: Config, config: Config) -> Lookup:
    """Read AutoRound's `extra_config`, whose keys are names or patterns, and its default."""
    default, extra = schemes.auto_round(declared), declared.sections("extra_config")
    layers = {
        key: schemes.auto_round(replace(own, outer={**declared.outer, **own.outer}))
        for key, own in extra.items()
    }
    patterns = Entries(declared, (f"re:.*(?:{key})" for key in layers if re.search(r"[*+\\]", key)))

    def scheme(module: Module) -> Scheme:
        for names in module.name, *module.parts:
            if name := next((name for name in names if name in layers), None):
                return layers[name]
        if pattern := patterns.first_match(module.name):
            return layers[pattern.removeprefix("re:.*(?:")[:-1]]
        return _first_child(layers, module.name) or default

    return scheme


class CompressedTensors:
    """Reads `config_groups`, whose targets are modules' names, patterns, or classes."""

    def __init__(self, declared: Config, config: Config, ignored: Callable[[Module], bool]) -> None:
        self._schemes = {
            str(target): scheme
            for group in declared.sections("config_groups").values()
            for scheme in [schemes.compressed_tensors(group)]
            for target in group.get("targets", default=["Linear"])
        }
        self._config, self._ignored = config, ignored
        self._targets = Entries(declared, self._schemes)
        self._linears = self._of_class("Linear")
        self._experts = self._of_class(_EXPERTS_CLASS[config.engine]) or self._schemes.get("Linear")

    def _of_class(self, name: str) -> Scheme | None:
        targets = (target for target in self._schemes if target.lower() in name.lower())
        return self._schemes.get(next(targets, name))

    def scheme(self, module: Module) -> Scheme:
        if not module.is_experts:
            return self._of_weight(module, self._linears) or NOT_QUANTIZED
        # The first expert's weights stand for all of them.
        in_vllm = self._config.engine == "vllm"
        parts = (
            self._config.family.expert_parts if in_vllm else ("gate_proj", "up_proj", "down_proj")
        )
        scheme = self._of_children(module, (f"0.{part}" for part in parts))
        if in_vllm and not scheme:  # they may be stacked in the checkpoint
            scheme = self._of_children(
                module, ("w13" if "w1" in parts else "gate_up_proj", parts[-1])
            )
        return scheme or NOT_QUANTIZED

    def _of_children(self, experts: Module, children: Iterable[str]) -> Scheme | None:
        weights = (Module(tuple(f"{name}.{child}" for name in experts.name)) for child in children)
        return agreed(self._of_weight(weight, self._experts) for weight in weights)

    def _of_weight(self, module: Module, of_class: Scheme | None) -> Scheme | None:
        """Return a weight's scheme, or None if it is neither ignored nor a target."""
        if self._ignored(module):
            return NOT_QUANTIZED
        if target := self._targets.first_match(module.name):
            return self._schemes[target]
        parts = [self._targets.first_match(part) or "" for part in module.parts]
        of_parts = self._schemes[parts[0]] if parts and all(parts) else None
        return of_parts or of_class if self._config.engine == "vllm" else of_class or of_parts


def quark(declared: Config, config: Config) -> Lookup:
    """Read Quark's `layer_quant_config`, whose keys are names or wildcards, and its default."""
    default = schemes.quark(declared.section("global_quant_config"))
    layers = {key: schemes.quark(v) for key, v in declared.sections("layer_quant_config").items()}

    def covers(key: str, name: str) -> bool:
        if "*" in key:
            return fnmatchcase(name, key)
        return name in key if config.engine == "vllm" else name == key

    def named(name: Name) -> Scheme | None:
        keys = (key for key in layers if any(covers(key, each) for each in name))
        return next(map(layers.get, keys), None)

    def scheme(module: Module) -> Scheme:
        if module.parts:
            return agreed(named(part) or default for part in module.parts)
        by_child = module.is_experts and config.engine == "sglang"
        if by_child and not named(module.name):
            _require_one_scheme(declared, layers, module.name)
        return named(module.name) or (by_child and _first_child(layers, module.name)) or default

    return scheme


def _require_one_scheme(declared: Config, layers: Mapping[str, Scheme], experts: Name) -> None:
    """Raise as SGLang does, unless entries give experts 0 to n the same projections and scheme."""
    projections, found = defaultdict(set), set()
    for key, prefix in product(layers, experts):
        if key.startswith(f"{prefix}."):
            index, _, projection = key[len(prefix) + 1 :].partition(".")
            if not (index.isdigit() and projection):
                raise InputError(f"{declared.name}: SGLang needs {key!r:.80} to name a projection")
            projections[int(index)].add(projection)
            found.add(layers[key])
    has_gap = sorted(projections) != list(range(len(projections)))
    if has_gap or len(found) > 1 or len(set(map(frozenset, projections.values()))) > 1:
        raise InputError(f"{declared.name}: the experts of {experts[0]} are not quantised alike")


def modelopt(declared: Config, config: Config) -> Lookup:
    """Read ModelOpt's `quantized_layers`, or else its one `quant_algo`."""
    layers = {key: schemes.modelopt(v) for key, v in declared.sections("quantized_layers").items()}
    default = NOT_QUANTIZED if layers else schemes.modelopt(declared)

    def scheme(module: Module) -> Scheme:
        for names in module.name, [name for part in module.parts for name in part]:
            if found := [layers[name] for name in names if name in layers]:
                return agreed(found)
        child = _first_child(layers, module.name)
        if module.is_experts and config.engine == "vllm":  # failing that, any of their neighbours'
            child = child or _first_child(layers, tuple(n.rpartition(".")[0] for n in module.name))
        return child or default

    return scheme


def _first_child(layers: Mapping[str, Scheme], name: Name) -> Scheme | None:
    prefixes = tuple(f"{each}." for each in name)
    return next((scheme for key, scheme in layers.items() if key.startswith(prefixes)), None)
