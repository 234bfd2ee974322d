"""The op that stands in for vLLM's MoE op where a fused block also scales and adds the results.

In a compile range that is vLLM's, the graph has vLLM's op instead, with the scale and the
add after it. Like vLLM's, ours finds its layer by name, so one graph serves all layers alike.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling
from vllm.model_executor.layers.fused_moe.runner import moe_runner

from ..patches import require
from . import compile_ranges
from .custom_ops import define_op

if TYPE_CHECKING:
    LayerName = Any
else:
    LayerName = require(moe_runner, "_layer_name_type")  # a string, or an opaque object with one
_layer_named = require(moe_runner, "get_layer_from_name")


def entry(runner: Any, scale: float, ours: list[int] | None, gate: Any = None) -> Any:
    """Return a runner's `_forward_entry`. With `ours`, other batches' ranges may be vLLM's.

    `gate` returns the logits, if it reads another tensor than the experts. That tensor then comes
    in their place.
    """
    has_shared = runner._shared_experts is not None
    return functools.partial(_entry, scale, ours, gate, has_shared)


def _entry(
    scale: float,
    ours: list[int] | None,
    gate: Any,
    has_shared: bool,
    x: torch.Tensor,
    logits: torch.Tensor,
    shared_input: torch.Tensor | None,
    input_ids: torch.Tensor | None,
    name: LayerName,
    unpadded_columns: int,  # 0, but for kernels whose weights we do not read
) -> torch.Tensor:
    rest = x if gate is None else logits, shared_input if has_shared else None, input_ids, name
    if ours is not None and is_dynamo_compiling():
        logits = logits if gate is None else gate(logits)
        return torch.ops.rocm_moe.vllm_block_by_range(x, logits, *rest, scale, ours)
    run = torch.ops.rocm_moe.vllm_block if is_dynamo_compiling() else block
    return run(x, *rest)


def block(
    x: torch.Tensor,
    gate_input: torch.Tensor,
    shared_input: torch.Tensor | None,
    input_ids: torch.Tensor | None,
    name: LayerName,
) -> torch.Tensor:
    """Return the scaled sum of the routed experts, plus the shared expert's result."""
    runner = _layer_named(name if type(name) is str else name.value)
    return runner.rocm_moe_block(x, gate_input, shared_input, input_ids)


def vllms_op(*, has_shared: bool) -> Any:
    """Return vLLM's MoE op, which returns the shared expert's result too if there is one."""
    return (torch.ops.vllm.moe_forward_shared if has_shared else torch.ops.vllm.moe_forward).default


def _by_range(
    x: torch.Tensor,
    logits: torch.Tensor,
    gate_input: torch.Tensor,
    shared_input: torch.Tensor | None,
    input_ids: torch.Tensor | None,
    name: LayerName,
    scale: float,
    ours: list[int],
) -> torch.Tensor:
    """Trace vLLM's op or ours. Ours does not read the logits, so Inductor drops a traced gate."""
    if not compile_ranges.is_vllms(ours):
        return torch.ops.rocm_moe.vllm_block(x, gate_input, shared_input, input_ids, name)
    op = vllms_op(has_shared=shared_input is not None)
    result = op(x, logits, shared_input, input_ids, name, 0)
    shared, routed = (None, result) if shared_input is None else result
    routed = routed if scale == 1 else routed * scale
    return routed if shared is None else shared + routed


def entry_to_vllms_op(ours: list[int]) -> Any:
    """Return the `_forward_entry` for a block inside vLLM's op, whose model calls the gate."""
    return functools.partial(_entry_to_vllms_op, ours)


def _entry_to_vllms_op(ours: list[int], *arguments: Any) -> Any:
    return torch.ops.rocm_moe.vllm_gate_by_range(*arguments, ours)


def _gate_by_range(
    x: torch.Tensor,
    logits: torch.Tensor,
    shared_input: torch.Tensor,
    input_ids: torch.Tensor | None,
    name: LayerName,
    unpadded_columns: int,
    ours: list[int],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Trace vLLM's op. In a range of ours it gets a vector for logits, so the gate is dropped."""
    logits = logits if compile_ranges.is_vllms(ours) else x[:, 0]
    return vllms_op(has_shared=True)(x, logits, shared_input, input_ids, name, unpadded_columns)


def _fake(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


define_op("vllm_block", block, _fake, tags=(torch.Tag.needs_exact_strides,))
define_op("vllm_block_by_range", _by_range, None)
define_op("vllm_gate_by_range", _gate_by_range, None)
