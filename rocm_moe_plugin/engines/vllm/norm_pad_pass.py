"""A compiler pass that keeps vLLM's fusion of a norm with the padding of the experts' input.

vLLM's own pattern also has the gate, which a fused block takes out of the graph.
"""

from __future__ import annotations

import inspect
import operator
import sys
from typing import Any

import torch
from torch import fx
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager

from ..mx_sharing import rounded_up
from ..patches import Patch, wrap

_VLLMS_PASS = "RocmAiterTritonAddRMSNormPadFusionPass"
_ADD_NORM = "vllm_ir.fused_add_rms_norm.default"
_MULTIPLES = 128, 256  # to which vLLM has aiter's kernel pad

sizes: set[tuple[int, int]] = set()  # of fused blocks' inputs, before and after their padding


def patch() -> Patch:
    """Return the patch that runs our pass wherever vLLM runs its own, and right after it."""

    def configure(stock: Any, manager: Any, *args: Any, **kwargs: Any) -> None:
        stock(manager, *args, **kwargs)
        names = [type(each).__name__ for each in manager.passes] if sizes else []
        if _VLLMS_PASS in names:  # its fused all-reduce comes next, and would take the norm
            manager.passes.insert(names.index(_VLLMS_PASS) + 1, NormPadPass())

    sizes.clear()
    return wrap(PostGradPassManager, "configure", configure)


class NormPadPass(InductorPass):
    matched_count = 0  # in the last graph, as vLLM's own passes keep it

    def __call__(self, graph: fx.Graph) -> None:
        pads = graph.find_nodes(op="call_function", target=torch.ops.aten.constant_pad_nd.default)
        self.matched_count = sum(map(_fuse, pads))

    def uuid(self) -> str:
        return self.hash_source(inspect.getsource(sys.modules[__name__]), repr(sorted(sizes)))


def _fuse(pad: Any) -> bool:
    """Have aiter's kernel do a norm and this padding, if nothing else reads the norm's result."""
    normed, (before, after, *more), *value = pad.args
    if normed.target is not operator.getitem or normed.args[1] or len(normed.users) > 1:
        return False
    norm = normed.args[0]
    if str(norm.target) != _ADD_NORM or norm.kwargs or pad.kwargs or before or more or any(value):
        return False
    x, residual, weight, epsilon, *variance_size = norm.args
    hidden = int(normed.meta["val"].shape[-1])
    multiples = [step for step in _MULTIPLES if rounded_up(hidden, step) == hidden + after]
    is_plain = weight is not None and not any(variance_size)
    if not (is_plain and multiples and (hidden, hidden + after) in sizes):
        return False
    norm.target = torch.ops.vllm.rocm_aiter_triton_add_rmsnorm_pad.default
    norm.args = x, weight, epsilon, residual, multiples[0]
    norm.meta.pop("eager_input_vals", None)  # the old op's. This one takes any strides
    normed.meta["val"] = pad.meta["val"]
    norm.meta["val"] = pad.meta["val"], norm.meta["val"][1]
    pad.replace_all_uses_with(normed)
    pad.graph.erase_node(pad)
    return True
