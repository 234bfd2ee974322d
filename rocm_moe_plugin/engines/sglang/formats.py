"""The weight formats of experts in SGLang: one table, for the hooks and for `explain`.

Imports neither SGLang nor torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...experts.problem import ExpertsProblem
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
    SILU,
    TENSOR_FP8,
    UNQUANTIZED,
    WeightFormat,
    int4,
    with_whole_groups,
)
from ...planning.selection import Host
from ...settings import is_on
from ..mx_sharing import INTERLEAVED, SEPARATED, Sharing, rounded_up

MXFP4_ARCHS = ("gfx950", "gfx1250")  # on which aiter has MXFP4 experts
GPTQ_METHODS = "awq", "auto-round"  # on ROCm it does not know "gptq"
_INTERLEAVE = "SGLANG_USE_AITER_MOE_GU_ITLV"
_GPT_OSS_METHODS = "mxfp4", "compressed-tensors"  # whose MXFP4 goes to `Mxfp4MoEMethod`


class NotServedError(Exception):
    """The plugin leaves a layer to SGLang. The message says why."""


# From a quantisation method and its layer: the format, or None if it is another row's.
Reader = Callable[[Any, Any], WeightFormat | None]


@dataclass(frozen=True, kw_only=True)
class Row:
    """How SGLang loads and runs experts of one kind."""

    formats: Collection[WeightFormat]
    quant_methods: tuple[str, ...] | None  # of the checkpoints that it loads them from; None: any
    readers: Mapping[str, Reader]  # by the exact class: a subclass may store something else
    aiter_methods: tuple[str, ...] | None = ()  # those on aiter's runner; None: it goes by shape
    tuning_dtype: str | None  # in the names of its Triton tuning files
    # It would expand or swizzle the bytes. So a layer is planned before that, unless those
    # are `aiter_sharing`'s.
    repacks: bool = False
    aiter_archs: tuple[str, ...] = ()  # on which aiter has a kernel for what it repacks
    archs: tuple[str, ...] = ()  # the only AMD GPUs on which it loads them, if not all
    built_alone: bool = False  # `standalone` builds its runner, for `tune`
    pads_rows: bool = False  # under SGLANG_MOE_PADDING, with columns that are not part of K
    needs_1_0: bool = False  # older releases do not mark its layout, so a trial finds it


def _read(owner: Any, name: str) -> Any:
    from . import compat

    return compat.read(owner, name)


def _block_size(method: Any) -> list[int] | None:
    from . import compat

    return None if type(method).__name__.startswith("Quark") else compat.block_size(method)


def _is_fp4(method: Any) -> bool:
    return type(method).__name__ == "Fp8MoEMethod" and _read(method, "is_fp4_expert")


def _block_fp8(method: Any, layer: Any) -> WeightFormat | None:
    if _is_fp4(method) or not (sizes := _block_size(method)):
        return None
    if list(sizes) == [1, MXFP8.group]:
        return MXFP8
    _require_dynamic_inputs(layer)
    if sizes[0] != sizes[1] or sizes[0] not in BLOCK_FP8_BY_SIZE:
        raise NotServedError(f"their scale blocks are {sizes[0]}x{sizes[1]}")
    return BLOCK_FP8_BY_SIZE[sizes[0]]


def _unblocked_fp8(method: Any, layer: Any) -> WeightFormat | None:
    if _is_fp4(method) or _block_size(method):
        return None
    if layer.w2_weight_scale.dim() == 1:
        return TENSOR_FP8
    _require_dynamic_inputs(layer)
    return CHANNEL_FP8


def _require_dynamic_inputs(layer: Any) -> None:
    if layer._parameters.get("w13_input_scale") is not None:
        raise NotServedError("their activations have static scales")


def _int4(method: Any, layer: Any) -> WeightFormat:
    is_reordered = method.actorder not in (None, "static", "weight")
    return _integers(method.num_bits, method.group_size, not _read(method, "sym"), is_reordered)


def _gptq_or_awq(method: Any, layer: Any) -> WeightFormat:
    scheme = method.quant_config
    is_reordered = bool(scheme.full_config.get("desc_act"))
    return _integers(scheme.weight_bits, layer.group_size, scheme.has_zp, is_reordered)


def _integers(bits: int, group: int, zero_points: bool, is_reordered: bool) -> WeightFormat:
    if bits != 4:
        raise NotServedError(f"their weights are INT{bits}")
    if is_reordered:
        raise NotServedError("their weights are in activation order")
    if not (spec := int4(group, zero_points=zero_points)):
        raise NotServedError(f"their INT4 groups are {group}, not 32, 64 or 128")
    return spec


def _unquantized(method: Any, layer: Any) -> WeightFormat:
    if _read(method, "w13_swiglu_interleaved"):
        raise NotServedError("SGLang has interleaved their rows for its own kernel")
    return UNQUANTIZED


def _quark_mxfp4(method: Any, layer: Any) -> WeightFormat:
    if not _read(method, "is_checkpoint_mxfp4_serialized"):
        raise NotServedError("SGLang quantises them to MXFP4 as it loads them")
    return MXFP4


_FP8_CLASSES = "Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoE", "QuarkW8A8FP8MoE"
_FP8_METHODS = "fp8", "compressed-tensors", "quark"
TABLE = (
    Row(
        formats=BLOCK_FP8_BY_SIZE.values(),
        quant_methods=(*_FP8_METHODS, "mxfp8"),
        readers=dict.fromkeys(_FP8_CLASSES, _block_fp8),
        aiter_methods=("fp8", "mxfp8"),
        built_alone=True,
        tuning_dtype="fp8_w8a8",
    ),
    Row(
        formats=[CHANNEL_FP8],
        quant_methods=_FP8_METHODS,
        readers=dict.fromkeys(_FP8_CLASSES, _unblocked_fp8),
        aiter_methods=_FP8_METHODS,
        built_alone=True,
        tuning_dtype="fp8_w8a8",
    ),
    Row(
        formats=[TENSOR_FP8],
        quant_methods=(*_FP8_METHODS, "modelopt_fp8"),
        readers=dict.fromkeys(_FP8_CLASSES, _unblocked_fp8)
        | {"ModelOptFp8MoEMethod": lambda method, layer: TENSOR_FP8},
        aiter_methods=("fp8",),
        tuning_dtype="fp8_w8a8",
        pads_rows=True,
        needs_1_0=True,
    ),
    Row(
        formats=[MXFP8],
        quant_methods=("mxfp8",),
        readers={"Fp8MoEMethod": _block_fp8},
        aiter_methods=(),  # only under --moe-runner-backend aiter
        tuning_dtype="mxfp8",
        archs=("gfx950",),  # on gfx942 it makes block FP8 of them
        needs_1_0=True,
    ),
    Row(
        formats=[UNQUANTIZED],
        quant_methods=None,
        readers={"UnquantizedFusedMoEMethod": _unquantized},
        aiter_methods=None,
        tuning_dtype=None,
        needs_1_0=True,
    ),
    Row(
        formats=[*INT4_BY_GROUP.values(), *ASYMMETRIC_INT4_BY_GROUP.values()],
        quant_methods=("compressed-tensors", *GPTQ_METHODS),
        readers={"CompressedTensorsWNA16TritonMoE": _int4, "MoeWNA16Method": _gptq_or_awq},
        tuning_dtype="int4_w4a16",
        built_alone=True,
    ),
    Row(
        formats=[MXFP4],
        quant_methods=(*_FP8_METHODS, "mxfp4"),
        readers={
            "Fp8MoEMethod": lambda method, layer: MXFP4 if _is_fp4(method) else None,
            "Mxfp4MoEMethod": lambda method, layer: MXFP4,
            "QuarkW4A4MXFp4MoE": _quark_mxfp4,
        },
        tuning_dtype=None,
        repacks=True,
        aiter_archs=MXFP4_ARCHS,
        needs_1_0=True,
    ),
    Row(
        formats=[NVFP4],
        quant_methods=("compressed-tensors",),
        readers={"CompressedTensorsW4A16Nvfp4MoE": lambda method, layer: NVFP4},
        tuning_dtype=None,
        repacks=True,
        needs_1_0=True,
    ),
)
ROWS = {spec: row for row in TABLE for spec in row.formats}


def from_method(method: Any, layer: Any) -> WeightFormat:
    """Return the format of a layer's experts, or raise `NotServedError`."""
    name = type(method).__name__
    for row in TABLE:
        if name in row.readers and (spec := row.readers[name](method, layer)):
            return spec
    raise NotServedError(f"SGLang holds them in {name}, which the plugin does not read")


def aiter_sharing(
    problem: ExpertsProblem, quant_method: str, environ: Mapping[str, str]
) -> Sharing:
    """Return how SGLang lays MX experts out for aiter on gfx950, or raise `NotServedError`."""
    kind, interleaves = problem.activation.kind, is_on({_INTERLEAVE: "1", **environ}, _INTERLEAVE)
    if problem.format == MXFP8:
        if kind != "swigluoai":
            raise NotServedError(f"SGLang gives aiter MXFP8 only as swigluoai, not as {kind}")
        return INTERLEAVED
    if quant_method == "fp8":
        return INTERLEAVED if interleaves else SEPARATED
    if kind == "situ":
        if is_on(environ, "AITER_SITUV2_A8W4"):
            return INTERLEAVED
        is_w4a4 = is_on(environ, "AITER_SITUV2_A4W4")
        return SEPARATED if is_w4a4 else INTERLEAVED._replace(input_bits=16)
    if quant_method not in _GPT_OSS_METHODS:
        return SEPARATED
    if kind != "swigluoai":
        raise NotServedError(f"SGLang has aiter compute swigluoai on them, in place of {kind}")
    return INTERLEAVED if interleaves and problem.activation.interleaved else SEPARATED


def as_aiter_has_them(
    problem: ExpertsProblem, quant_method: str, environ: Mapping[str, str]
) -> ExpertsProblem:
    """Return MX experts as SGLang pads them for aiter, or raise `NotServedError`."""
    hidden, step = problem.hidden, BLOCK
    if quant_method in _GPT_OSS_METHODS:
        hidden = rounded_up(hidden, 256)
    if quant_method in (*_GPT_OSS_METHODS, "quark") and not is_on(environ, "SGLANG_AITER_K3_OPT"):
        step = 256
    sharing = aiter_sharing(problem, quant_method, environ)
    return sharing.pose(problem, hidden, rounded_up(problem.width, step))


def has_own_mxfp4_kernel(problem: ExpertsProblem, quant_method: str, host: Host) -> bool:
    """Return whether SGLang runs MXFP4 experts on the `triton_kernels` package.

    Expanding them to bf16 does not count, since the model may not fit in four times the memory.
    """
    activation = problem.activation
    takes_it = activation == SILU or (activation.kind == "swigluoai" and activation.limit)
    has_path = quant_method == "quark" and host.device.arch.startswith(
        ("gfx942", "gfx11", "gfx120")
    )
    if not (problem.format == MXFP4 and takes_it and has_path):
        return False
    return not host.missing("triton_kernels.matmul.matmul")


def as_loaded(
    problem: ExpertsProblem, quant_method: str, arch: str, *, aiter: bool
) -> ExpertsProblem:
    """Return the experts with the padding, or the finer scale blocks, that SGLang gives them."""
    spec, step = problem.format, 1
    if spec == MXFP8 and quant_method == "mxfp8" and arch == "gfx942":  # it requantises them
        spec = BLOCK_FP8
    if quant_method == "modelopt_fp8":
        step = 16
    elif spec.quantizes_inputs and aiter and quant_method != "quark":
        step = BLOCK
    elif spec.is_packed and quant_method in GPTQ_METHODS:
        spec = with_whole_groups(spec, problem.hidden, problem.width)
    elif spec == BLOCK_FP8:
        spec = BLOCK_FP8_BY_SIZE.get(math.gcd(problem.width, BLOCK), spec)
    elif spec == MXFP4 and quant_method in _GPT_OSS_METHODS:
        step = 64
    return replace(problem, format=spec, width=math.ceil(problem.width / step) * step)


def loads(spec: WeightFormat, quant_method: str, arch: str) -> bool:
    """Return whether SGLang loads such a checkpoint's experts on this AMD GPU."""
    archs = ("gfx950",) if quant_method == "modelopt_fp8" else ROWS[spec].archs
    return arch in (archs or [arch])


def runs_on_aiter(problem: ExpertsProblem, quant_method: str, arch: str) -> bool:
    """Return whether experts that SGLang prepares itself go to aiter's runner, if that is on."""
    if (methods := ROWS[problem.format].aiter_methods) is not None:
        return quant_method in methods and arch != "gfx1250"
    lacks_activation = arch == "gfx950" and problem.activation.kind in ("swigluoai", "situ")
    return problem.width % BLOCK == 0 and arch != "gfx1250" and not lacks_activation


def tuning_key(problem: ExpertsProblem) -> tuple[int, str | None, int, bool]:
    """Return the N, type, block size and `per_channel_quant` that name a Triton tuning file."""
    spec = problem.format
    block = spec.scale_rows if spec.scale_rows > 1 else 0
    return (
        problem.width * min(spec.bits, 8) // 8,
        ROWS[spec].tuning_dtype,
        block,
        spec == CHANNEL_FP8,
    )
