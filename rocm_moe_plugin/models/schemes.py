"""How each quantisation tool describes a layer's weights, and which of our formats that is."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

from ..formats.spec import (
    BLOCK,
    BLOCK_FP8,
    CHANNEL_FP8,
    MXFP4,
    MXFP8,
    NVFP4,
    TENSOR_FP8,
    UNQUANTIZED,
    WeightFormat,
    int4,
)
from .config import Config

Inputs = Literal["16-bit", "dynamic", "static"]  # whether and how activations are quantised


@dataclass(frozen=True)
class Scheme:
    title: str  # completes "the weights are ..."
    format: WeightFormat | None = None  # None: no kernel of ours reads them
    four_bit_inputs: bool = False  # the checkpoint asks for FP4 activations

    @property
    def padding(self) -> int | None:
        """What the engines round each rank's width up to, so that it holds whole groups."""
        return MXFP4.group if self.format == MXFP4 else None

    @classmethod
    def of(cls, format: WeightFormat, *, four_bit_inputs: bool = False) -> Scheme:
        return cls(format.title, format, four_bit_inputs)


NOT_QUANTIZED = Scheme("not quantised", UNQUANTIZED)
_MODELOPT_FP8 = {
    "FP8": TENSOR_FP8,
    "FP8_BLOCK_SCALES": BLOCK_FP8,
    "FP8_PB_WO": BLOCK_FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": CHANNEL_FP8,
    "MXFP8": MXFP8,
}


def fp8(declared: Config) -> Scheme:
    """Read `quant_method: fp8`, which DeepSeek, Qwen, GLM and MiniMax use."""
    static = declared.word("activation_scheme", default="dynamic") != "dynamic"
    block = declared.get("weight_block_size", default=[])
    return _fp8("block" if block else "tensor", block, "static" if static else "dynamic")


def compressed_tensors(group: Config) -> Scheme:
    """Read one of compressed-tensors' `config_groups`."""
    weights, activations = group.section("weights"), group.section("input_activations")
    if not weights.outer:
        return NOT_QUANTIZED
    kind = weights.word("type", default="int").replace("float", "fp")
    element = f"{kind}{weights.size('num_bits', default=8)}"
    size, strategy = _group_size(weights), weights.word("strategy")
    strategy = strategy or ("group" if size else "tensor")
    inputs = _inputs(activations, static=not activations.outer.get("dynamic"))
    if element == "fp8" and size == MXFP8.group and inputs == "dynamic":
        return Scheme.of(MXFP8)
    if element == "fp8":
        block = weights.outer.get("block_structure")
        if isinstance(block, str):  # early releases wrote "128x128"
            block = [int(side) for side in re.findall(r"[0-9]{1,6}", block)]
        return _fp8(strategy, block, inputs)
    if element == "fp4":
        return _fp4(size, four_bit_inputs=activations.size("num_bits", default=16) == 4)
    if element != "int4":
        return Scheme(f"{element.upper():.20}")
    # "weight" and "static" order the columns only while calibrating, and store no g_idx.
    if str(weights.outer.get("actorder")).lower() in ("true", "group", "dynamic"):
        return Scheme("INT4 with activation order")
    if inputs != "16-bit":
        return Scheme("INT4 with quantised inputs")
    if strategy != "group":
        return Scheme(f"per-{strategy:.20} INT4")
    return _integers(4, size, zero_points=not weights.get("symmetric", default=True))


def awq(declared: Config) -> Scheme:
    """Read `quant_method: awq`."""
    if (version := declared.word("version", default="gemm")) != "gemm":
        return Scheme(f"in AWQ's {version:.20} layout")
    size = _group_size(declared, "q_group_size" if declared.has("q_group_size") else "group_size")
    zero_points = declared.get("zero_point", default=True)
    return _integers(declared.size("bits", "w_bit", default=4), size, zero_points=zero_points)


def gptq(declared: Config) -> Scheme:
    """Read `quant_method: gptq`."""
    size = _group_size(declared)
    if size and declared.get("desc_act", default=False):
        return Scheme("GPTQ with activation order")
    if not declared.get("sym", default=True):  # no engine loads its experts on ROCm
        return Scheme("GPTQ with zero points")
    return _integers(declared.size("bits", default=4), size, zero_points=False)


def auto_round(declared: Config) -> Scheme:
    """Read `quant_method: auto-round`, with any entry of its `extra_config` laid over it."""
    if (bits := declared.size("bits", default=4)) >= 16:
        return NOT_QUANTIZED
    if (kind := declared.word("data_type", default="int")) != "int":
        return Scheme(f"{kind:.20} in AutoRound's layout")
    return _integers(bits, _group_size(declared), zero_points=not declared.get("sym", default=True))


def _integers(bits: int, group_size: int, *, zero_points: bool) -> Scheme:
    if bits != 4:
        return Scheme(f"INT{bits}")
    if spec := int4(group_size, zero_points=zero_points):
        return Scheme.of(spec)
    return Scheme(f"INT4 in groups of {group_size}" if group_size else "per-channel INT4")


def quark(declared: Config) -> Scheme:
    """Read Quark's `global_quant_config`, or an entry of its `layer_quant_config`."""
    weights, activations = (_first_stage(declared, name) for name in ("weight", "input_tensors"))
    element = weights.word("dtype", default="bfloat16")
    if element in ("bfloat16", "float16"):
        return NOT_QUANTIZED
    if element == "fp8_e4m3" and _group_size(weights) == MXFP8.group:
        return Scheme.of(MXFP8)
    if element == "fp8_e4m3":
        inputs = _inputs(activations, static=not activations.get("is_dynamic", default=False))
        strategy = weights.word("qscheme", default="per_tensor").removeprefix("per_")
        return _fp8(strategy, weights.get("block_size", default=[]), inputs)
    if element == "fp4":
        four_bit = activations.word("dtype") == "fp4"
        return _fp4(_group_size(weights), four_bit_inputs=four_bit)
    return Scheme(f"{element.upper():.20} in Quark's layout")


def modelopt(declared: Config) -> Scheme:
    """Read ModelOpt's `quant_algo`, for the whole model or one of its `quantized_layers`."""
    algorithm = declared.word("quant_algo").upper()
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        return _fp4(_group_size(declared) or 16, four_bit_inputs=algorithm == "NVFP4")
    if algorithm in _MODELOPT_FP8:
        return Scheme.of(_MODELOPT_FP8[algorithm])
    return Scheme(f"quantised by {algorithm or 'ModelOpt':.40}")


def _fp8(strategy: str, block: object, inputs: Inputs) -> Scheme:
    if strategy == "tensor" and inputs != "16-bit":
        return Scheme.of(TENSOR_FP8)
    if strategy not in ("block", "channel", "tensor"):
        return Scheme(f"per-{strategy:.20} FP8")
    if inputs != "dynamic":
        return Scheme(
            f"FP8 with {'static input scales' if inputs == 'static' else '16-bit inputs'}"
        )
    if strategy == "channel":
        return Scheme.of(CHANNEL_FP8)
    if block == [BLOCK, BLOCK]:
        return Scheme.of(BLOCK_FP8)
    return Scheme(f"FP8 in blocks of {block!r:.40}")


def _fp4(group_size: int, *, four_bit_inputs: bool) -> Scheme:
    for format in MXFP4, NVFP4:
        if format.group == group_size:
            return Scheme.of(format, four_bit_inputs=four_bit_inputs)
    return Scheme(f"FP4 in groups of {group_size}")


def _inputs(activations: Config, *, static: bool) -> Inputs:
    if not activations.outer:
        return "16-bit"
    return "static" if static else "dynamic"


def _group_size(weights: Config, name: str = "group_size") -> int:
    """Return the values to a scale, or 0 if there are no groups, which is also spelt -1."""
    return 0 if weights.outer.get(name) == -1 else weights.size(name, default=0)


def _first_stage(declared: Config, name: str) -> Config:
    """Return a Quark tensor's description. A list's later items quantise the scales (NVFP4)."""
    stages = declared.outer.get(name)
    if isinstance(stages, list):
        declared = replace(declared, outer={name: next(iter(stages), None)})
    return declared.section(name)
