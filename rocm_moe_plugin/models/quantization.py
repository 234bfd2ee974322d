"""Which quantisation scheme a checkpoint gives each of its layers."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping

from ..formats.spec import MXFP4
from . import schemes
from .config import Config
from .schemes import NOT_QUANTIZED, Scheme

_FIRST_PART = {  # the engines fuse these linears, and a checkpoint names their parts
    "qkv_proj": "q_proj",
    "gate_up_proj": "gate_proj",
    "fused_qkv_a_proj": "q_a_proj",
    "fused_wqa_wkv": "wq_a",
    "in_proj_qkvz": "in_proj_qkv",
}
_IGNORE_LISTS = ("ignored_layers", "modules_to_not_convert", "ignore", "exclude", "exclude_modules")
_MULTIMODAL_ROOTS = ("language_model.model.", "model.language_model.")


class Quantization:
    """A `quantization_config` as one list of rules, of which the first that matches decides."""

    def __init__(self, config: Config) -> None:
        declared = config.section("quantization_config", "compression_config")
        if declared.has("quantization"):  # ModelOpt's own file, pasted in
            declared = Config(
                declared.name, {**declared.outer, **declared.section("quantization").outer}
            )
        self.method: str = declared.word("quant_method")
        if declared.has("quant_algo"):
            self.method = "modelopt"
        self._config = config
        self._linears, self._experts, rules = self._read(declared, config)
        lists = (declared.get(name, default=[]) for name in _IGNORE_LISTS)
        ignored = [(name, NOT_QUANTIZED) for name in next(filter(None, lists), [])]
        self._rules = _Rules(declared, [*ignored, *rules])

    def _read(
        self, declared: Config, config: Config
    ) -> tuple[Scheme, Scheme, Iterable[tuple[object, Scheme]]]:
        """Return the schemes of the linears and the experts that no rule names, and the rules."""
        named: Mapping[str, Scheme] = {}
        if not declared.outer:
            default = Scheme("not quantised, going by config.json")
        elif self.method == "fp8":
            default = schemes.fp8(declared)
            stored = declared.word("store_dtype", "expert_dtype", "routed_experts_quant_method")
            if (stored or config.word("expert_dtype")) in ("fp4", "mxfp4"):
                return default, Scheme.of(MXFP4), ()
        elif self.method in ("mxfp4", "gpt_oss_mxfp4"):  # which leaves every linear in 16 bits
            return NOT_QUANTIZED, Scheme.of(MXFP4), ()
        elif self.method == "compressed-tensors":
            named = {
                str(target): scheme
                for group in declared.sections("config_groups").values()
                for scheme in [schemes.compressed_tensors(group)]
                for target in group.get("targets", default=["Linear"])
            }
            default = named.get("Linear", NOT_QUANTIZED)  # a class's name yields to a layer's
            return (
                default,
                named.get("RoutedExperts", named.get("FusedMoE", default)),
                named.items(),
            )
        elif self.method == "quark":
            default = schemes.quark(declared.section("global_quant_config"))
            layers = declared.sections("layer_quant_config")
            named = {name: schemes.quark(layer) for name, layer in layers.items()}
        elif self.method == "modelopt":
            layers = declared.sections("quantized_layers")
            named = {name: schemes.modelopt(layer) for name, layer in layers.items()}
            default = NOT_QUANTIZED if named else schemes.modelopt(declared)
        else:
            default = Scheme(f"quantised by {self.method or 'a method that it does not name':.40}")
        return default, default, named.items()

    def linear(self, layer: int, name: str) -> Scheme:
        """Return the scheme of a linear such as "self_attn.qkv_proj"."""
        module, _, last = name.rpartition(".")
        part = f"{module}.{_FIRST_PART.get(last, last)}"
        return self._rules.find(self._paths(layer, name, part)) or self._linears

    def experts(self, layer: int) -> Scheme:
        """Return the scheme of a layer's routed experts."""
        family = self._config.family
        paths = self._paths(layer, f"{family.moe}.experts", family.checkpoint_expert)
        return self._rules.find(paths) or self._experts

    def _paths(self, layer: int, *names: str) -> list[str]:
        """Return every full path under which a checkpoint may know one of a layer's modules."""
        nested = self._config.text is not self._config.outer
        roots = ("model.", "", *(_MULTIMODAL_ROOTS if nested else ()))
        return [f"{root}layers.{layer}.{name}" for root in roots for name in dict.fromkeys(names)]


class _Rules:
    """Module names, shell wildcards and "re:" patterns. One covers a module and all within it."""

    def __init__(self, declared: Config, rules: Iterable[tuple[object, Scheme]]) -> None:
        self._schemes: list[Scheme] = []
        self._names: dict[str, int] = {}  # a checkpoint may list tens of thousands
        self._patterns: list[tuple[int, re.Pattern[str]]] = []
        for index, (text, scheme) in enumerate(rules):
            self._schemes.append(scheme)
            if not isinstance(text, str):
                raise declared.error("a layer's name must be text", text)
            if text.startswith("re:"):
                try:
                    self._patterns.append((index, re.compile(text[3:])))
                except (re.error, OverflowError, RecursionError) as error:
                    raise declared.error(f"a layer pattern is not valid ({error})", text) from None
            elif "*" in text:
                either = "|".join(map(fnmatch.translate, (text, f"{text}.*")))
                self._patterns.append((index, re.compile(either)))
            else:
                self._names.setdefault(text.rstrip("."), index)

    def find(self, paths: list[str]) -> Scheme | None:
        """Return the scheme of the first rule that covers any of these paths."""
        matches = [self._names[run] for path in paths for run in _runs(path) if run in self._names]
        matches += [index for index, pattern in self._patterns if any(map(pattern.match, paths))]
        return self._schemes[min(matches)] if matches else None


def _runs(path: str) -> Iterator[str]:
    """Yield each run of whole parts: "mlp.gate" is in "0.mlp.gate", but not in "mlp.gate_proj"."""
    parts = path.split(".")
    for start in range(len(parts)):
        for stop in range(start + 1, len(parts) + 1):
            yield ".".join(parts[start:stop])
