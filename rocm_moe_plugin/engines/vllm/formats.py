"""The weight formats of experts in vLLM: one table, for the hooks and for `explain`.

Imports neither vLLM nor torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from ...experts.problem import ExpertsProblem
from ...forecast.policy import ServerFacts
from ...formats.spec import (
    ASYMMETRIC_INT4_BY_GROUP,
    BLOCK,
    BLOCK_FP8,
    BLOCK_FP8_BY_SIZE,
    CHANNEL_FP8,
    INT4_BY_GROUP,
    MXFP4,
    MXFP8,
    NVFP4,
    TENSOR_FP8,
    UNQUANTIZED,
    WeightFormat,
    int4,
    with_whole_groups,
)
from ...runtime.device import E4M3FN
from . import compat

ROUTING_EXPERTS = "AiterW4A16ExpertsMonolithic"  # aiter's Triton MXFP4 experts, which also route
ROUTING_MXFP8_EXPERTS = "AiterTritonMxfp8ExpertsMonolithic"
_ACTIVATION_ORDER = "these INT4 weights are grouped in activation order"
_GPTQ_METHODS = "awq", "gptq", "auto-round"
_AITER_ACTIVATIONS = "silu", "gelu", "situ", "swigluoai"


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
    quant_methods: tuple[str, ...] | None  # of the checkpoints that reach our hooks; None: any
    # vLLM either asks `select_fp8_moe_backend` with a weight's and an input's `QuantKey`, and then
    # prepares the weights itself; or it builds one of these classes, whose post-load step we take.
    from_keys: Callable[[Any, Any], WeightFormat | None] = lambda weight, inputs: None
    readers: Mapping[str, Reader] = field(default_factory=dict)
    triton: str  # the class that it runs where it has no better one
    vendor: Callable[[ExpertsProblem, ServerFacts], str | None]  # that better one
    dtype: str | None  # as `FusedMoEQuantConfig` or the names of its tuning files have it
    expanded_from: tuple[str, ...] = ()  # the checkpoints that it makes bf16 of, to emulate them
    repacks: bool = False  # without us it changes the loaded bytes for every kernel
    # Its method keeps the post-load step, so we serve only beside a class that shares the bytes.
    keeps_method: bool = False
    plain_readers: tuple[str, ...] = ("TritonExperts",)  # its classes that read what ours do


def _block_fp8(weight: Any, inputs: Any) -> WeightFormat | None:
    rows, columns = weight.scale.group_shape
    is_square = (
        rows == columns
        and not inputs.scale.static
        and tuple(inputs.scale.group_shape) == (1, BLOCK)
    )
    return BLOCK_FP8_BY_SIZE.get(rows) if is_square else None


def _channel_fp8(weight: Any, inputs: Any) -> WeightFormat | None:
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticChannelSym

    return CHANNEL_FP8 if weight == kFp8StaticChannelSym and not inputs.scale.static else None


def _tensor_fp8(weight: Any, inputs: Any) -> WeightFormat | None:
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym

    return TENSOR_FP8 if weight == kFp8StaticTensorSym else None


def _modelopt_nvfp4(method: Any, config: Any) -> Stored:
    return Stored(NVFP4, 16 if compat.read(method, "use_a16") else 4)


def _mxfp4(method: Any, config: Any) -> Stored:
    return Stored(MXFP4, 8 if compat.read(method, "activation_key") else 16)


def _quark_mxfp4(method: Any, config: Any) -> Stored | None:
    input_bits = {None: 16, "mxfp4": 4}.get(method.input_dtype, 8)
    return Stored(MXFP4, input_bits) if method.weight_dtype == "mxfp4" else None


def _compressed_fp4(spec: WeightFormat, method: Any, config: Any) -> Stored:
    inputs = [scheme["input_activations"] for scheme in config.target_scheme_map.values()]
    return Stored(spec, min((args.num_bits for args in inputs if args), default=16))


def _compressed_int4(method: Any, config: Any) -> Stored | str | None:
    scheme = method.weight_quant
    if method.num_bits != 4:
        return None
    if scheme.actorder in ("group", "dynamic"):
        return _ACTIVATION_ORDER
    return _int4(scheme.group_size, zero_points=not scheme.symmetric)


def _gptq_or_awq(method: Any, config: Any) -> Stored | str | None:
    scheme, moe = method.quant_config, method.moe
    if scheme.weight_bits != 4:
        return None
    if scheme.full_config.get("desc_act"):
        return _ACTIVATION_ORDER
    if isinstance(stored := _int4(scheme.group_size, zero_points=scheme.has_zp), str):
        return stored
    sizes = moe.hidden_dim, moe.intermediate_size_per_partition
    return Stored(with_whole_groups(stored.format, *sizes))


def _int4(group: int | None, *, zero_points: bool) -> Stored | str:
    if spec := int4(group, zero_points=zero_points):
        return Stored(spec)
    return f"it reads INT4 in groups of 32, 64 or 128, not {max(group or 0, 0) or 'a row'}"


def _aiter(problem: ExpertsProblem, server: ServerFacts) -> str | None:
    names = {
        BLOCK_FP8: "AiterFp8BlockExperts",
        CHANNEL_FP8: "AiterFp8ChannelExperts",
        TENSOR_FP8: "AiterFp8TensorExperts",
        UNQUANTIZED: "AiterUnquantizedExperts",
    }
    takes_it = server.runs_aiter and problem.activation.kind in _AITER_ACTIVATIONS
    return names.get(problem.format) if takes_it else None


def _native_mxfp8(problem: ExpertsProblem, server: ServerFacts) -> str | None:
    if routes_in_experts(server):
        return ROUTING_MXFP8_EXPERTS
    if server.host.device.arch != "gfx950":
        return None
    on_aiter = server.runs_aiter and problem.activation.kind in ("silu", "swigluoai")
    return "AiterMxfp8Experts" if on_aiter else "Mxfp8NativeTritonExperts"


def _aiter_mxfp4(problem: ExpertsProblem, server: ServerFacts) -> str | None:
    if routes_in_experts(server):
        return ROUTING_EXPERTS
    if not server.runs_aiter or server.host.device.arch != "gfx950":
        return None
    is_packed = server.quant_method == "compressed-tensors" and not server.four_bit_inputs
    is_kimi_k3 = problem.activation.kind == "situ"  # vLLM reads it as if its method were "mxfp4"
    return "AiterMxfp4Mxfp8Experts" if is_packed and not is_kimi_k3 else "AiterMxfp4Experts"


def _hip_int4(problem: ExpertsProblem, server: ServerFacts) -> str | None:
    if server.quant_method != "compressed-tensors" or "zero" in problem.format.parts:
        return None
    if (arch := server.host.device.arch) == "gfx1100":
        return "Rdna3WNA16Experts"
    is_plain_mlp = problem.activation.kind in ("silu", "gelu") and not problem.has_bias
    fits = problem.format.group == 128 and is_plain_mlp and server.ep == 1
    return "RDNAHybridW4A16Experts" if fits and arch.startswith("gfx115") else None


_FP8_METHODS = "fp8", "compressed-tensors", "quark", "modelopt_mixed"
TABLE = (
    Row(
        title="INT4",
        formats=[*INT4_BY_GROUP.values(), *ASYMMETRIC_INT4_BY_GROUP.values()],
        quant_methods=("compressed-tensors", *_GPTQ_METHODS),
        readers={
            "CompressedTensorsWNA16MoEMethod": _compressed_int4,
            "MoeWNA16Method": _gptq_or_awq,
        },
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
            "CompressedTensorsW4A4Mxfp4MoEMethod": partial(_compressed_fp4, MXFP4),
            "QuarkOCP_MX_MoEMethod": _quark_mxfp4,
        },
        triton="vLLM's Triton or emulation kernel",
        vendor=_aiter_mxfp4,
        dtype="mxfp4",
        repacks=True,
    ),
    Row(
        title="NVFP4",
        formats=[NVFP4],
        quant_methods=(*_FP8_METHODS, "modelopt"),
        readers={
            "CompressedTensorsW4A4Nvfp4MoEMethod": partial(_compressed_fp4, NVFP4),
            "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
            "QuarkNvfp4MoEMethod": lambda method, config: Stored(NVFP4, 4),
        },
        triton="Nvfp4QuantizationEmulationTritonExperts",
        vendor=lambda problem, server: None,
        dtype="nvfp4",
        repacks=True,
    ),
    Row(
        title="block FP8",
        formats=BLOCK_FP8_BY_SIZE.values(),
        quant_methods=_FP8_METHODS,
        from_keys=_block_fp8,
        triton="TritonExperts",
        vendor=_aiter,
        dtype="fp8_w8a8",
    ),
    Row(
        title="per-channel FP8",
        formats=[CHANNEL_FP8],
        quant_methods=_FP8_METHODS,
        from_keys=_channel_fp8,
        triton="TritonExperts",
        vendor=_aiter,
        dtype="fp8_w8a8",
    ),
    Row(
        title="per-tensor FP8",
        formats=[TENSOR_FP8],
        quant_methods=(*_FP8_METHODS, "modelopt"),
        from_keys=_tensor_fp8,
        triton="TritonExperts",
        vendor=_aiter,
        dtype="fp8_w8a8",
    ),
    Row(
        title="MXFP8",
        formats=[MXFP8],
        quant_methods=(*_FP8_METHODS, "modelopt", "mxfp8"),
        readers=dict.fromkeys(
            (
                "CompressedTensorsW8A8Mxfp8MoEMethod",
                "ModelOptMxFp8FusedMoE",
                "QuarkW8A8Mxfp8MoEMethod",
            ),
            lambda method, config: Stored(MXFP8),
        ),
        triton="Mxfp8EmulationTritonExperts",
        vendor=_native_mxfp8,
        dtype="mxfp8",
        keeps_method=True,
        plain_readers=("Mxfp8EmulationTritonExperts", "Mxfp8NativeTritonExperts"),
        expanded_from=("modelopt", "modelopt_mixed", "mxfp8"),
    ),
    Row(
        title="16-bit",
        formats=[UNQUANTIZED],
        quant_methods=None,
        readers={"UnquantizedFusedMoEMethod": lambda method, config: Stored(UNQUANTIZED)},
        triton="TritonExperts",
        vendor=_aiter,
        dtype=None,
        keeps_method=True,
    ),
)
ROWS = {spec: row for row in TABLE for spec in row.formats}
OTHER_FORMAT = f"they are not {', '.join(row.title for row in TABLE[:-1])} or {TABLE[-1].title}"


def from_keys(weight: Any, inputs: Any) -> WeightFormat | None:
    """Return the format that vLLM's FP8 selector is asked about, if it is one of ours."""
    if not (weight and inputs):
        return None
    return next(filter(None, (row.from_keys(weight, inputs) for row in TABLE)), None)


def from_method(method: Any, config: Any) -> Stored | str | None:
    """Return what a method loads, why we cannot read that, or None if no row has its class.

    The class must be the very one: a model's own subclass may do anything with the weights.
    """
    readers = (row.readers.get(type(method).__name__) for row in TABLE)
    read = next(filter(None, readers), None)
    return read(method, config) if read else None


def as_loaded(problem: ExpertsProblem, server: ServerFacts) -> ExpertsProblem:
    """Return experts as a rank holds them. vLLM refines scales that TP cuts, and pads for aiter."""
    spec, width = problem.format, problem.width
    if spec == BLOCK_FP8 and server.quant_method == "fp8":
        spec = BLOCK_FP8_BY_SIZE.get(math.gcd(BLOCK, width), spec)
    elif spec.is_packed and server.quant_method in _GPTQ_METHODS:
        spec = with_whole_groups(spec, problem.hidden, width)
    elif spec == UNQUANTIZED and _aiter(problem, server):
        width += -width % (64 if width <= 192 else 128)
    return replace(problem, format=spec, width=width, fp8=fp8_type(spec, problem.fp8))


def fp8_type(spec: WeightFormat, native: str) -> str:
    """Return the type in which vLLM holds FP8 values. It leaves MXFP8 as checkpoints have it."""
    return E4M3FN if spec == MXFP8 else native


def padded_width(spec: WeightFormat, width: int, *, interleaved: bool) -> int:
    """Return a rank's width as it is allocated. gpt-oss deals out whole groups to its ranks."""
    return width + -width % (spec.group or 1) if spec == MXFP4 and interleaved else width


def tuning_key(spec: WeightFormat) -> tuple[str | None, int]:
    """Return the type and block size (0 for none) under which vLLM files its Triton tuning."""
    return ROWS[spec].dtype, spec.scale_rows if spec.scale_rows > 1 else 0


def routes_in_experts(server: ServerFacts) -> bool:
    """Return whether vLLM would take one of aiter's classes that also route, as on gfx942."""
    experts, method = server.experts, server.quant_method
    if not (experts and server.runs_aiter and server.host.device.arch == "gfx942"):
        return False
    if experts.format == MXFP8:
        is_alone = server.ep == 1 and not server.shared_experts
        return is_alone and experts.activation.kind in ("silu", "swigluoai")
    takes_them = (
        method == "compressed-tensors"
        or (method == "quark" and server.four_bit_inputs)
        or server.architecture == "GptOssForCausalLM"
    )
    return takes_them and experts.format == MXFP4 and experts.activation.kind != "situ"
