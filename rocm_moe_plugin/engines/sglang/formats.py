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
    BLOCK,
    BLOCK_FP8,
    BLOCK_FP8_BY_SIZE,
    CHANNEL_FP8,
    INT4_BY_GROUP,
    MXFP4,
    WeightFormat,
)

MXFP4_ARCHS = ("gfx950", "gfx1250")  # on which aiter has MXFP4 experts


class NotServedError(Exception):
    """The plugin leaves a layer to SGLang. The message says why."""


# From a quantisation method and its layer: the format, or None if it is another row's.
Reader = Callable[[Any, Any], WeightFormat | None]


@dataclass(frozen=True, kw_only=True)
class Row:
    """How SGLang loads and runs experts of one kind."""

    formats: Collection[WeightFormat]
    quant_methods: tuple[str, ...]  # of the checkpoints that it loads them from
    readers: Mapping[str, Reader]  # by the exact class: a subclass may store something else
    aiter_methods: tuple[str, ...] = ()  # the quant methods that go to aiter's runner, if it is on
    tuning_dtype: str | None  # in the names of its Triton tuning files
    # It would expand or swizzle the bytes. So a layer is planned before that, and is not raced.
    repacks: bool = False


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
    _require_dynamic_inputs(layer)
    if sizes[0] != sizes[1] or sizes[0] not in BLOCK_FP8_BY_SIZE:
        raise NotServedError(f"their scale blocks are {sizes[0]}x{sizes[1]}")
    return BLOCK_FP8_BY_SIZE[sizes[0]]


def _channel_fp8(method: Any, layer: Any) -> WeightFormat | None:
    if _is_fp4(method) or _block_size(method):
        return None
    _require_dynamic_inputs(layer)
    if layer.w2_weight_scale.shape[:2] != layer.w2_weight.shape[:2]:
        raise NotServedError("their weights have one scale for each tensor")
    return CHANNEL_FP8


def _require_dynamic_inputs(layer: Any) -> None:
    if layer._parameters.get("w13_input_scale") is not None:
        raise NotServedError("their activations have static scales")


def _int4(method: Any, layer: Any) -> WeightFormat:
    if method.num_bits != 4 or not method.sym:
        raise NotServedError("their weights are not symmetric INT4")
    if method.actorder not in (None, "static", "weight"):
        raise NotServedError("their weights are in activation order")
    if method.group_size not in INT4_BY_GROUP:
        raise NotServedError(f"their INT4 groups are {method.group_size}, not 32, 64 or 128")
    return INT4_BY_GROUP[method.group_size]


def _quark_mxfp4(method: Any, layer: Any) -> WeightFormat:
    if not _read(method, "is_checkpoint_mxfp4_serialized"):
        raise NotServedError("SGLang quantises them to MXFP4 as it loads them")
    return MXFP4


_FP8_CLASSES = "Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoE", "QuarkW8A8FP8MoE"
_FP8_METHODS = "fp8", "compressed-tensors", "quark"
TABLE = (
    Row(
        formats=BLOCK_FP8_BY_SIZE.values(),
        quant_methods=_FP8_METHODS,
        readers=dict.fromkeys(_FP8_CLASSES, _block_fp8),
        aiter_methods=("fp8",),
        tuning_dtype="fp8_w8a8",
    ),
    Row(
        formats=[CHANNEL_FP8],
        quant_methods=_FP8_METHODS,
        readers=dict.fromkeys(_FP8_CLASSES, _channel_fp8),
        aiter_methods=_FP8_METHODS,
        tuning_dtype="fp8_w8a8",
    ),
    Row(
        formats=INT4_BY_GROUP.values(),
        quant_methods=("compressed-tensors",),
        readers={"CompressedTensorsWNA16TritonMoE": _int4},
        tuning_dtype="int4_w4a16",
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
    ),
)
ROWS = {spec: row for row in TABLE for spec in row.formats}


def from_method(method: Any, layer: Any) -> WeightFormat:
    """Return the format of a layer's experts, or raise `NotServedError`."""
    if (name := type(method).__name__) == "UnquantizedFusedMoEMethod":
        raise NotServedError("their weights are not quantised")
    for row in TABLE:
        if name in row.readers and (spec := row.readers[name](method, layer)):
            return spec
    raise NotServedError(f"SGLang holds them in {name}, which the plugin does not read")


def as_loaded(problem: ExpertsProblem, quant_method: str, *, aiter: bool) -> ExpertsProblem:
    """Return the experts with the padding, or the finer scale blocks, that SGLang gives them."""
    spec, step = problem.format, 1
    if spec.quantizes_inputs and aiter and quant_method != "quark":
        step = BLOCK
    elif spec == BLOCK_FP8:
        spec = BLOCK_FP8_BY_SIZE.get(math.gcd(problem.width, BLOCK), spec)
    elif spec == MXFP4 and quant_method in ("mxfp4", "compressed-tensors"):
        step = 64
    return replace(problem, format=spec, width=math.ceil(problem.width / step) * step)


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
