"""A compiler pass that makes one launch of an unfused norm and the quantising of its result.

It runs after vLLM's fusions, which leave no norm where they match, and after `QuantizePass`, which
has the linears behind the other norms read them directly. vLLM lowers its IR ops later.
"""

from __future__ import annotations

import inspect
import operator
import sys
from typing import Any, NamedTuple

import torch
from torch import fx
from vllm.compilation.passes.inductor_pass import InductorPass

from ...norm.dispatch import operands_refusal
from ...norm.outputs import Outputs
from ...norm.problem import NormQuantProblem
from ...tensors import dtype_name
from . import norm_quant_op

_NORM, _ADD_NORM = "vllm_ir.rms_norm.default", "vllm_ir.fused_add_rms_norm.default"
_LINEAR, _LINEARS_PLAN = "rocm_moe.vllm_linear.default", 5


class Feed(NamedTuple):
    """How a linear gets its input. No outcome of a self-check or a race has a say in it."""

    plan: str
    problem: NormQuantProblem
    column_major: bool


feeds: dict[str, Feed] = {}  # by the key of the linear's plan


class NormQuantPass(InductorPass):
    matched_count = 0  # in the last graph, as vLLM's own passes keep it

    def __call__(self, graph: fx.Graph) -> None:
        norms = [node for node in graph.nodes if str(node.target) in (_NORM, _ADD_NORM)]
        self.matched_count = sum(map(_fuse, norms))

    def uuid(self) -> str:
        sources = map(inspect.getsource, (sys.modules[__name__], norm_quant_op))
        return self.hash_source(*sources, repr(sorted(feeds.items())))


def _fuse(norm: fx.Node) -> bool:
    """Replace a norm by our op, if a linear that has a `Feed` reads it."""
    adds = str(norm.target) == _ADD_NORM
    arguments: Any = norm.args if adds else (norm.args[0], None, *norm.args[1:])
    x, residual, weight, epsilon, *variance_size = arguments
    if norm.kwargs or weight is None or any(variance_size) or not isinstance(epsilon, float):
        return False
    results, totals = (_items(norm, 0), _items(norm, 1)) if adds else ([norm], [])
    readers = [user for result in results for user in result.users]
    linears = [node for node in readers if _feed(node, results)]
    if not linears or not all(node.meta["val"].is_contiguous() for node in (*results, *totals)):
        return False  # ours are contiguous, and other readers were traced on these strides
    feed = _feed(linears[0], results)
    operands = fx.map_arg((x, residual, weight), lambda node: node.meta["val"])
    if not (feed and _was_checked(feed.problem, *operands)):
        return False

    keep_normed = len(readers) > len(linears)
    options = epsilon, getattr(torch, feed.problem.fp8), feed.column_major, keep_normed, feed.plan
    op = torch.ops.rocm_moe.vllm_norm_quant.default
    with norm.graph.inserting_before(norm), operands[0].fake_mode:
        fused = norm.graph.call_function(op, (x, residual, weight, *options))
        fused.meta["val"] = op(*operands, *options)
        q, scale, total, normed = (_new_item(fused, at) for at in range(len(Outputs._fields)))
    for linear in linears:
        linear.args = (q, scale, *linear.args[2:])
    for nodes, replacement in (results, normed), (totals, total):
        for node in nodes:
            node.replace_all_uses_with(replacement)
            norm.graph.erase_node(node)
    if adds:
        norm.graph.erase_node(norm)
    return True


def _feed(node: fx.Node, results: list[fx.Node]) -> Feed | None:
    """Return the `Feed` of a node that is our linear, and quantises one of `results` itself."""
    if str(node.target) != _LINEAR or node.args[0] not in results or node.args[1] is not None:
        return None
    return feeds.get(str(node.args[_LINEARS_PLAN]))


def _was_checked(
    problem: NormQuantProblem, x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor
) -> bool:
    """Return whether the problem's self-check covers a norm of these operands."""
    if operands_refusal(x, residual, weight) or dtype_name(x.dtype) != problem.dtype:
        return False
    return problem.has_residual or residual is None


def _items(node: fx.Node, index: int) -> list[fx.Node]:
    return [user for user in node.users if user.args[1] == index]


def _new_item(node: fx.Node, index: int) -> fx.Node:
    item = node.graph.call_function(operator.getitem, (node, index))
    item.meta["val"] = node.meta["val"][index]
    return item
