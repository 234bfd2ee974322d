"""Which quantisation scheme an engine gives each of a checkpoint's layers."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ..formats.spec import MXFP4, UNQUANTIZED
from ..runtime.files import InputError
from . import targets
from .config import Config
from .matching import IGNORES, Entries, MixedPartsError, Module, Name
from .schemes import NOT_QUANTIZED, Scheme
from .targets import Lookup

_PARTS = {  # the engines fuse these linears, and a checkpoint names their parts
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_wqa_wkv": ("wq_a", "wkv"),
    "wqkv_a": ("wq_a", "wkv"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_IGNORE_LISTS = {
    "fp8": ("ignored_layers", "modules_to_not_convert"),
    "compressed-tensors": ("ignore",),
    "quark": ("exclude",),
    "modelopt": ("ignore", "exclude_modules"),
    "mxfp8": ("ignored_layers", "modules_to_not_convert"),
    "awq": ("modules_to_not_convert",),
}
_READERS = {
    "fp8": targets.fp8,
    "quark": targets.quark,
    "modelopt": targets.modelopt,
    "mxfp8": targets.mxfp8,
    "awq": targets.awq,
    "gptq": targets.gptq,
    "auto-round": targets.auto_round,
}
_MULTIMODAL_ROOTS = ("language_model.model.", "model.language_model.")
_VLLM_ALIASES = {"gpt_oss_mxfp4": "mxfp4", "deepseek_v4_fp8": "fp8"}
_SGLANG_MODELOPT = {"FP8": "modelopt_fp8", "MXFP8": "mxfp8"}  # its method for a `quant_algo`


class Quantization:
    """A `quantization_config`, as `config.engine` reads it."""

    def __init__(self, config: Config) -> None:
        declared = config.section("quantization_config", "compression_config")
        if declared.has("quantization"):  # ModelOpt's own file, pasted in
            declared = Config(
                declared.name, {**declared.outer, **declared.section("quantization").outer}
            )
        method = declared.word("quant_method")
        if method.startswith("modelopt") or (not method and declared.has("quant_algo")):
            method = "modelopt"
        self._lookup = _lookup(_VLLM_ALIASES.get(method, method), declared, config)
        self._config = config
        self.method: str = _VLLM_ALIASES.get(method, method) if config.engine == "vllm" else method
        if method == "modelopt" and declared.has("quantized_layers"):
            self.method = "modelopt_mixed"
        elif method == "modelopt" and config.engine == "sglang":
            self.method = _SGLANG_MODELOPT.get(declared.word("quant_algo").upper(), method)

    def linear(self, layer: int, name: str) -> Scheme:
        """Return the scheme of a linear such as "self_attn.qkv_proj"."""
        config, (parent, _, last) = self._config, name.rpartition(".")
        if parent == config.family.self_attention and not config.family.quantizes_attention:
            return NOT_QUANTIZED
        parts = config.family.fused_parts.get(last, _PARTS.get(last, ()))
        if config.engine == "sglang" and last == "fused_qkv_a_proj":
            name += "_with_mqa"
        spelt = tuple(self._spellings(layer, f"{parent}.{part}") for part in parts)
        return self._scheme(Module(self._spellings(layer, name), spelt))

    def experts(self, layer: int) -> Scheme:
        """Return the scheme of a layer's routed experts."""
        name = self._spellings(layer, self._config.family.experts)
        return self._scheme(Module(name, is_experts=True))

    def _scheme(self, module: Module) -> Scheme:
        try:
            return self._lookup(module)
        except MixedPartsError:
            raise InputError(
                f"{self._config.name}: the parts of {module.name[0]} are not quantised alike, "
                "and the engine, which fuses them, refuses that"
            ) from None

    def _spellings(self, layer: int, name: str) -> Name:
        """Return a module's full name, as the engine and as checkpoints spell it."""
        config = self._config
        roots: tuple[str, ...] = ("model.",)
        if config.text is not config.outer:  # SGLang builds some with no prefix of their own
            roots = _MULTIMODAL_ROOTS + (roots if config.engine == "sglang" else ())
        names = [f"{root}layers.{layer}.{name}" for root in roots]
        for engines, checkpoints in config.family.spellings.items():
            names += [name.replace(engines, checkpoints) for name in names if engines in name]
        return tuple(names)


def _lookup(method: str, declared: Config, config: Config) -> Lookup:
    """Return the function that gives a module's scheme, in a checkpoint of this `quant_method`."""
    if not declared.outer:
        return lambda module: Scheme("not quantised, going by config.json", UNQUANTIZED)
    if method == "mxfp4":  # which leaves every linear in 16 bits
        return lambda module: Scheme.of(MXFP4) if module.is_experts else NOT_QUANTIZED
    if method not in _IGNORE_LISTS:
        if method in _READERS:
            return _READERS[method](declared, config)
        return lambda module: Scheme(
            f"quantised by {method or 'a method that it does not name':.40}"
        )
    ignored = _ignore_list(method, declared, config)
    if method == "compressed-tensors":
        return targets.CompressedTensors(declared, config, ignored).scheme
    scheme = _READERS[method](declared, config)
    return lambda module: NOT_QUANTIZED if ignored(module) else scheme(module)


def _ignore_list(method: str, declared: Config, config: Config) -> Callable[[Module], bool]:
    """Return the function that tells whether a module stays in 16 bits."""
    lists = [declared.get(name, default=[]) for name in _IGNORE_LISTS[method] if declared.has(name)]
    if (config.engine, method) == ("vllm", "fp8"):  # elsewhere even an empty list hides the next
        lists = list(filter(None, lists))
    entries = Entries(declared, next(iter(lists), []))
    ignored = functools.partial(IGNORES[config.engine, method], entries)
    if not (config.is_sketch and method == "fp8"):
        return ignored
    in_every_layer = Entries(declared, (name for name in entries.names if "layers." not in name))
    return lambda module: ignored(module) or IGNORES["sglang", method](in_every_layer, module)
