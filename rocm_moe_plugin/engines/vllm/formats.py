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
    BPRESHUFFLE,
    CHANNEL_FP8,
    INT4_BY_GROUP,
    MXFP4,
    MXFP8,
    NVFP4,
    PLAIN,
    TENSOR_FP8,
    UNQUANTIZED,
    WeightFormat,
    int4,
    with_whole_groups,
)
from ...runtime.device import E4M3FN
from ..mx_sharing import INTERLEAVED, SEPARATED, Sharing, rounded_up
from . import compat

ROUTING_EXPERTS = "AiterW4A16ExpertsMonolithic"  # aiter's Triton MXFP4 experts, which also route
ROUTING_MXFP8_EXPERTS = "AiterTritonMxfp8ExpertsMonolithic"
EMULATED_MXFP4 = "OCP_MXQuantizationEmulationTritonExperts"
_AITER_MXFP4, _AITER_MXFP4_MXFP8 = "AiterMxfp4Experts", "AiterMxfp4Mxfp8Experts"
_AITER_MXFP8 = "AiterMxfp8Experts"
_ROUTING_TRITON_KERNELS = "OAITritonMxfp4ExpertsMonolithic"
_UNFUSED_TRITON_KERNELS = "UnfusedOAITritonExperts"
# These repack MXFP4, and are raced on a sample. Compiled kernels are not: their tables are tuned
# for a model's own number of experts, and they may abort on another.
SAMPLED = _ROUTING_TRITON_KERNELS, "OAITritonExperts", _UNFUSED_TRITON_KERNELS, ROUTING_EXPERTS
_SITU_MODES = {"a4w4": SEPARATED, "a8w4": INTERLEAVED, "a16w4": Sharing(BPRESHUFFLE, 16)}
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
    repacks: bool = False  # without us it may change the loaded bytes for its kernel
    must_race: bool = False  # ours have lost to a kernel of its own, so no rule replaces one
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
    return _AITER_MXFP8 if on_aiter else "Mxfp8NativeTritonExperts"


def _mxfp4_kernel(problem: ExpertsProblem, server: ServerFacts) -> str:
    if compat.takes_marlin(server):
        return "MarlinExperts"
    if routes_in_experts(server):
        return _ROUTING_TRITON_KERNELS if _runs_gpt_oss_triton(server) else ROUTING_EXPERTS
    if not server.runs_aiter or server.host.device.arch != "gfx950":
        is_v4 = server.architecture.startswith("DeepseekV4") and server.quant_method == "fp8"
        return _UNFUSED_TRITON_KERNELS if is_v4 else EMULATED_MXFP4
    has_own_policy = _is_gpt_oss(server) or problem.activation.kind in ("situ", "relu2")
    return _AITER_MXFP4 if has_own_policy or _is_separated(server) else _AITER_MXFP4_MXFP8


def _is_gpt_oss(server: ServerFacts) -> bool:
    return server.architecture == "GptOssForCausalLM"


def _runs_gpt_oss_triton(server: ServerFacts) -> bool:
    """Return whether gpt-oss goes to the `triton_kernels` package, which routes it too."""
    is_mxfp4 = server.experts is not None and server.experts.format == MXFP4
    return is_mxfp4 and _is_gpt_oss(server) and not (server.runs_aiter or server.four_bit_inputs)


def _is_separated(server: ServerFacts) -> bool:
    is_asked = server.environ.get("VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4", "").lower() in ("1", "true")
    return server.four_bit_inputs or is_asked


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
            "CompressedTensorsW4A16FlydslMoEMethod": lambda *_: Stored(INT4_BY_GROUP[32]),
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
        triton=EMULATED_MXFP4,
        vendor=_mxfp4_kernel,
        dtype="mxfp4",
        repacks=True,
        must_race=True,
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


def sharing(
    kernel: str,
    problem: ExpertsProblem,
    named: str | None,  # the backend that the user asks for
    *,
    input_bits: int,  # that the checkpoint asks for
    separated: bool,  # vLLM gives aiter FP4 activations, whatever its own policy
    situ_mode: str,
) -> Sharing | None:
    """Return how one of vLLM's classes holds MX experts, if ours are to read those bytes."""
    if kernel == _AITER_MXFP8:
        return INTERLEAVED
    if named not in (None, "aiter"):  # then MXFP4 stays as the checkpoint has it, with no padding
        return None
    if kernel == EMULATED_MXFP4:
        return Sharing(PLAIN, 16 if input_bits == 16 else 4)
    if kernel not in (_AITER_MXFP4, _AITER_MXFP4_MXFP8):
        return None
    if separated:  # aiter is then given no biases, and gpt-oss's rows as they were loaded
        return None if problem.has_bias or problem.activation.interleaved else SEPARATED
    by_kind = {"situ": _SITU_MODES.get(situ_mode), "relu2": _SITU_MODES["a16w4"]}
    return by_kind.get(problem.activation.kind, INTERLEAVED)


def expected_sharing(problem: ExpertsProblem, server: ServerFacts) -> Sharing | None:
    """Return `sharing` for a server that is not running."""
    row = ROWS.get(problem.format)
    if not (row and server.host.device.is_amd and (kernel := row.vendor(problem, server))):
        return None
    if kernel.startswith("AiterMx") and compat.has_unread_layouts(server.release):
        return None
    if _is_gpt_oss(server) and server.quant_method == "quark" and kernel != EMULATED_MXFP4:
        return None  # AMD's have FP8 or FP4 activations, for which its kernels are not read
    mode = server.environ.get("VLLM_ROCM_USE_AITER_MOE_SITUV2", "auto").lower()
    return sharing(
        kernel,
        problem,
        server.settings.preferred("experts"),
        input_bits=4 if server.four_bit_inputs else 16,
        separated=_is_separated(server),
        situ_mode={"auto": "a4w4", "1": "a4w4", "0": "a16w4"}.get(mode, mode),
    )


def _padding_steps(problem: ExpertsProblem, layout: str, server: ServerFacts) -> tuple[int, int]:
    """Return the multiples to which vLLM rounds the hidden size and the width of MX experts."""
    if layout == PLAIN or problem.format != MXFP4:
        return 1, 1
    if server.four_bit_inputs:
        return 256, 128
    is_fine = problem.activation.kind in ("silu", "situ") and server.quant_method != "quark"
    return (128, 128) if is_fine else (256, 256)


def as_loaded(problem: ExpertsProblem, server: ServerFacts) -> ExpertsProblem:
    """Return experts as a rank holds them. vLLM refines scales that TP cuts, and pads for aiter."""
    spec, width = problem.format, problem.width
    if shared := expected_sharing(problem, server):
        steps = _padding_steps(problem, shared.layout, server)
        problem = shared.pose(problem, *map(rounded_up, (problem.hidden, width), steps))
        width = problem.width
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
    """Return whether vLLM would take a class of experts that also routes, as on gfx942."""
    experts, method = server.experts, server.quant_method
    if server.host.device.is_amd and _runs_gpt_oss_triton(server):
        return True
    if not (experts and server.runs_aiter and server.host.device.arch == "gfx942"):
        return False
    if experts.format == MXFP8:
        is_alone = server.ep == 1 and not server.shared_experts
        return is_alone and experts.activation.kind in ("silu", "swigluoai")
    if compat.takes_marlin(server) or not compat.aiter_triton_routes(server):
        return False
    takes_them = (
        method == "compressed-tensors"
        or (method == "quark" and server.four_bit_inputs)
        or _is_gpt_oss(server)
    )
    return takes_them and experts.format == MXFP4 and experts.activation.kind != "situ"
