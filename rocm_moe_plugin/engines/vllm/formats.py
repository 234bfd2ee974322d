"""The weight formats of experts in vLLM: one table, for the hooks and for `explain`.

Imports neither vLLM nor torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...experts.problem import ExpertsProblem
from ...forecast.policy import ServerFacts
from ...formats.spec import (
    BLOCK,
    BLOCK_FP8,
    BLOCK_FP8_BY_SIZE,
    CHANNEL_FP8,
    INT4_BY_GROUP,
    MXFP4,
    WeightFormat,
)
from . import compat

ROUTING_EXPERTS = "AiterW4A16ExpertsMonolithic"  # aiter's Triton MXFP4 experts, which also route


class Stored(NamedTuple):
    """What one of vLLM's quantisation methods loads."""

    format: WeightFormat
    input_bits: int = 16  # of the activations that the checkpoint asks for


# From a quantisation method and its config: what it loads, why we cannot read that, or None.
Reader = Callable[[Any, Any], "Stored | str | None"]


@dataclass(frozen=True, kw_only=True)
class Row:
    """How vLLM loads and runs experts of one kind."""

    title: str
    formats: Collection[WeightFormat]
    quant_methods: tuple[str, ...]  # of the checkpoints that reach our hooks
    # vLLM either asks `select_fp8_moe_backend` with a weight's and an input's `QuantKey`, and then
    # prepares the weights itself; or it builds one of these classes, whose post-load step we take.
    from_keys: Callable[[Any, Any], WeightFormat | None] = lambda weight, inputs: None
    readers: Mapping[str, Reader] = field(default_factory=dict)
    triton: str  # the class that it runs where it has no better one
    vendor: Callable[[ExpertsProblem, ServerFacts], str | None]  # that better one
    dtype: str  # as `FusedMoEQuantConfig` or the names of its tuning files have it
    repacks: bool = False  # without us it changes the loaded bytes for every kernel


def _block_fp8(weight: Any, inputs: Any) -> WeightFormat | None:
    rows, columns = weight.scale.group_shape
    is_square = rows == columns and tuple(inputs.scale.group_shape) == (1, BLOCK)
    return BLOCK_FP8_BY_SIZE.get(rows) if is_square else None


def _channel_fp8(weight: Any, inputs: Any) -> WeightFormat | None:
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticChannelSym

    return CHANNEL_FP8 if weight == kFp8StaticChannelSym else None


def _mxfp4(method: Any, config: Any) -> Stored:
    return Stored(MXFP4, 8 if compat.read(method, "activation_key") else 16)


def _quark_mxfp4(method: Any, config: Any) -> Stored | None:
    input_bits = {None: 16, "mxfp4": 4}.get(method.input_dtype, 8)
    return Stored(MXFP4, input_bits) if method.weight_dtype == "mxfp4" else None


def _compressed_mxfp4(method: Any, config: Any) -> Stored:
    inputs = [scheme["input_activations"] for scheme in config.target_scheme_map.values()]
    return Stored(MXFP4, min((args.num_bits for args in inputs if args), default=16))


def _compressed_int4(method: Any, config: Any) -> Stored | str | None:
    scheme = method.weight_quant
    if method.num_bits != 4:
        return None
    if not scheme.symmetric:
        return "these INT4 weights have zero points"
    if scheme.actorder in ("group", "dynamic"):
        return "these INT4 weights are grouped in activation order"
    if scheme.group_size not in INT4_BY_GROUP:
        return f"it reads INT4 in groups of 32, 64 or 128, not {scheme.group_size or 'a row'}"
    return Stored(INT4_BY_GROUP[scheme.group_size])


def _aiter_fp8(problem: ExpertsProblem, server: ServerFacts) -> str | None:
    names = {BLOCK_FP8: "AiterFp8BlockExperts", CHANNEL_FP8: "AiterFp8ChannelExperts"}
    return names.get(problem.format) if server.runs_aiter else None


def _aiter_mxfp4(problem: ExpertsProblem, server: ServerFacts) -> str | None:
    if routes_in_experts(server):
        return ROUTING_EXPERTS
    if not server.runs_aiter or server.host.device.arch != "gfx950":
        return None
    is_packed = server.quant_method == "compressed-tensors" and not server.four_bit_inputs
    is_kimi_k3 = problem.activation.kind == "situ"  # vLLM reads it as if its method were "mxfp4"
    return "AiterMxfp4Mxfp8Experts" if is_packed and not is_kimi_k3 else "AiterMxfp4Experts"


def _hip_int4(problem: ExpertsProblem, server: ServerFacts) -> str | None:
    if (arch := server.host.device.arch) == "gfx1100":
        return "Rdna3WNA16Experts"
    is_plain_mlp = problem.activation.kind == "silu" and not problem.has_bias
    fits = problem.format.group == 128 and is_plain_mlp and server.ep == 1
    return "RDNAHybridW4A16Experts" if fits and arch.startswith("gfx115") else None


_FP8_METHODS = "fp8", "compressed-tensors", "quark", "modelopt_mixed"
TABLE = (
    Row(
        title="INT4",
        formats=INT4_BY_GROUP.values(),
        quant_methods=("compressed-tensors",),
        readers={"CompressedTensorsWNA16MoEMethod": _compressed_int4},
        triton="TritonWNA16Experts",
        vendor=_hip_int4,
        dtype="int4_w4a16",
    ),
    Row(
        title="MXFP4",
        formats=[MXFP4],
        quant_methods=("fp8", "compressed-tensors", "quark", "mxfp4"),
        readers={
            "GptOssMxfp4MoEMethod": lambda method, config: Stored(MXFP4),
            "Mxfp4MoEMethod": _mxfp4,
            "PackedMxfp4MoEMethod": _mxfp4,
            "CompressedTensorsW4A8Mxfp4MoEMethod": _mxfp4,
            "CompressedTensorsW4A4Mxfp4MoEMethod": _compressed_mxfp4,
            "QuarkOCP_MX_MoEMethod": _quark_mxfp4,
        },
        triton="vLLM's Triton or emulation kernel",
        vendor=_aiter_mxfp4,
        dtype="mxfp4",
        repacks=True,
    ),
    Row(
        title="block FP8",
        formats=BLOCK_FP8_BY_SIZE.values(),
        quant_methods=_FP8_METHODS,
        from_keys=_block_fp8,
        triton="TritonExperts",
        vendor=_aiter_fp8,
        dtype="fp8_w8a8",
    ),
    Row(
        title="per-channel FP8",
        formats=[CHANNEL_FP8],
        quant_methods=_FP8_METHODS,
        from_keys=_channel_fp8,
        triton="TritonExperts",
        vendor=_aiter_fp8,
        dtype="fp8_w8a8",
    ),
)
ROWS = {spec: row for row in TABLE for spec in row.formats}
OTHER_FORMAT = f"they are not {', '.join(row.title for row in TABLE[:-1])} or {TABLE[-1].title}"


def from_keys(weight: Any, inputs: Any) -> WeightFormat | None:
    """Return the format that vLLM's FP8 selector is asked about, if it is one of ours."""
    if not (weight and inputs) or inputs.scale.static:
        return None
    return next(filter(None, (row.from_keys(weight, inputs) for row in TABLE)), None)


def from_method(method: Any, config: Any) -> Stored | str | None:
    """Return what a method loads, why we cannot read that, or None if no row has its class.

    The class must be the very one: a model's own subclass may do anything with the weights.
    """
    readers = (row.readers.get(type(method).__name__) for row in TABLE)
    read = next(filter(None, readers), None)
    return read(method, config) if read else None


def as_loaded(spec: WeightFormat, width: int, quant_method: str) -> WeightFormat:
    """Return a checkpoint's format on one rank. Where TP cuts a scale block, vLLM may refine it."""
    if spec != BLOCK_FP8 or quant_method != "fp8":
        return spec
    return BLOCK_FP8_BY_SIZE.get(math.gcd(BLOCK, width), spec)


def padded_width(spec: WeightFormat, width: int, *, interleaved: bool) -> int:
    """Return a rank's width as it is allocated. gpt-oss deals out whole groups to its ranks."""
    return width + -width % (spec.group or 1) if spec == MXFP4 and interleaved else width


def tuning_key(spec: WeightFormat) -> tuple[str, int]:
    """Return the type and block size (0 for none) under which vLLM files its Triton tuning."""
    return ROWS[spec].dtype, spec.scale_rows if spec.scale_rows > 1 else 0


def routes_in_experts(server: ServerFacts) -> bool:
    """Return whether vLLM would take `ROUTING_EXPERTS`, as it does on gfx942."""
    experts, method = server.experts, server.quant_method
    if not (experts and experts.format == MXFP4 and experts.activation.kind != "situ"):
        return False
    takes_them = (
        method == "compressed-tensors"
        or (method == "quark" and server.four_bit_inputs)
        or server.architecture == "GptOssForCausalLM"
    )
    return takes_them and server.runs_aiter and server.host.device.arch == "gfx942"
