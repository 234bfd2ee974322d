"""A compiler pass, run after vLLM's fusions, that settles who quantises each linear's input.

The traced graph has vLLM's own quantiser before each of our linears, so its fusions match just
as they would without us. Then, for each linear:

- a quantiser that no fusion absorbed is dropped, and the linear quantises for itself: inside our
  GEMM, or with transposed scales for aiter;
- a fused norm or SiLU that feeds aiter's shuffled GEMM becomes its transposed variant.

The pass only saves launches. A graph that it does not touch gives the same answer.
"""

from __future__ import annotations

import inspect
import operator
import sys
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager

from ..patches import Patch, require, wrap
from . import compile_ranges, transposed_producers

_FUNCTIONAL_QUANTIZERS = (
    "vllm.rocm_aiter_group_fp8_quant.default",
    "vllm.triton_per_token_group_quant_fp8.default",
)
_IN_PLACE_QUANTIZER = "_C.per_token_group_fp8_quant.default"


def patch() -> Patch:
    add = require(PostGradPassManager, "add")

    def configure(stock: Any, manager: Any, *args: Any, **kwargs: Any) -> None:
        stock(manager, *args, **kwargs)
        add(manager, QuantizePass())

    return wrap(PostGradPassManager, "configure", configure)


class QuantizePass(InductorPass):
    matched_count = 0  # in the last graph, as vLLM's own passes keep it

    def __call__(self, graph: fx.Graph) -> None:
        self.matched_count = 0
        linears = graph.find_nodes(
            op="call_function", target=torch.ops.rocm_moe.vllm_linear.default
        )
        for producer in dict.fromkeys(filter(None, map(_producer, linears))):
            readers = {user for output in producer.users for user in output.users}
            source = _unfused_input(producer)
            if source is not None and len(readers) == 1:  # keep a quantiser that linears share
                linear = readers.pop()
                linear.args = (source, None, *linear.args[2:])
                for node in (*producer.users, producer):  # so that `source` has one reader
                    graph.erase_node(node)
                self.matched_count += 1
            else:
                self.matched_count += _transpose(producer, linears)
        for node in linears:  # Inductor would restore the operands' traced strides from these
            node.meta.pop("eager_input_vals", None)

    def uuid(self) -> str:
        sources = map(inspect.getsource, (sys.modules[__name__], transposed_producers))
        # Inductor's cache has no other sign of how `vllm_linear_by_range` is traced.
        return self.hash_source(*sources, repr(sorted(compile_ranges.ours.items())))


def _producer(linear: fx.Node) -> fx.Node | None:
    """Return the node that makes both the linear's FP8 input and its scale."""
    outputs: Any = linear.args[:2]
    if any(node is None or node.target is not operator.getitem for node in outputs):
        return None
    return outputs[0].args[0] if outputs[0].args[0] is outputs[1].args[0] else None


def _unfused_input(producer: fx.Node) -> Any:
    """Return the input of an unfused quantiser, or None for any other node."""
    if str(producer.target) in _FUNCTIONAL_QUANTIZERS:
        return producer.args[0]
    if producer.target is auto_functionalized and str(producer.args[0]) == _IN_PLACE_QUANTIZER:
        return None if producer.kwargs["scale_ue8m0"] else producer.kwargs["input"]
    return None


def _transpose(producer: fx.Node, linears: list[fx.Node]) -> bool:
    """Swap in the transposed variant, if there is one and only our linears read its scale."""
    variant = transposed_producers.VARIANTS.get(str(producer.target))
    if variant is None:
        return False
    scales = [node for node in producer.users if node.args[1] == variant.scale_index]
    readers = [user for node in scales for user in node.users]
    if not all(node in linears for node in readers) or not any(node.args[-1] for node in readers):
        return False
    values = list(producer.meta["val"])
    values[variant.scale_index] = transposed_producers.by_column(values[variant.scale_index])
    producer.target, producer.meta["val"] = variant.op, tuple(values)
    for node in scales:
        node.meta["val"] = values[variant.scale_index]
    return True
