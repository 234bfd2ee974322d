"""A compiler pass that gives our kernel a norm and the quantising of its result.

It runs after vLLM's fusions, and after `QuantizePass`, which has the linears behind an unfused norm
read it directly. vLLM lowers its IR ops later. Of the fused norms it takes only vLLM's generic one,
which makes three passes over a row, and never aiter's. An op whose signature is not the known one
is left alone.
"""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from vllm.compilation.passes.inductor_pass import InductorPass

from ...formats.spec import BLOCK
from ...norm_quant.dispatch import Outputs, operands_refusal
from ...norm_quant.problem import NormQuantProblem
from ...runtime.tensors import dtype_name
from . import norm_quant_op
from .release import NORM_OPS
from .signatures import unknown_signature

_NORM, _ADD_NORM = "vllm_ir.rms_norm.default", "vllm_ir.fused_add_rms_norm.default"
_GENERIC = "_C.rms_norm_per_block_quant.default"
_LINEAR, _LINEARS_PLAN = "rocm_moe.vllm_linear.default", 5


class Feed(NamedTuple):
    """How a linear gets its input. No outcome of a self-check or a race has a say in it."""

    plan: str
    problem: NormQuantProblem
    column_major: bool
    takes_generic: bool = True  # False if a guest has not tried vLLM's generic fused norm


feeds: dict[str, Feed] = {}  # by the key of the linear's plan


class NormQuantPass(InductorPass):
    matched_count = 0  # in the last graph, as vLLM's own passes keep it

    def __call__(self, graph: fx.Graph) -> None:
        norms = [node for node in graph.nodes if _is_one_of(node.target, _NORM, _ADD_NORM)]
        in_place = graph.find_nodes(op="call_function", target=auto_functionalized)
        generic = [node for node in in_place if _is_one_of(node.args[0], _GENERIC)]
        self.matched_count = sum(map(_fuse, norms)) + sum(map(_replace, generic))

    def uuid(self) -> str:
        sources = map(inspect.getsource, (sys.modules[__name__], norm_quant_op))
        return self.hash_source(*sources, repr(sorted(feeds.items())))


def _is_one_of(op: object, *names: str) -> bool:
    return str(op) in names and not unknown_signature(op, NORM_OPS)


def _fuse(norm: fx.Node) -> bool:
    """Replace a norm by our op, if a linear that has a `Feed` reads it."""
    if norm.kwargs:
        return False
    adds = str(norm.target) == _ADD_NORM
    arguments: Any = norm.args if adds else (norm.args[0], None, *norm.args[1:])
    x, residual, weight, epsilon, *variance_size = arguments
    if weight is None or any(variance_size) or not isinstance(epsilon, float):
        return False
    results, totals = (_items(norm, 0), _items(norm, 1)) if adds else ([norm], [])
    readers = [user for result in results for user in result.users]
    linears = [node for node in readers if _feed(node, results)]
    if not linears or not all(node.meta["val"].is_contiguous() for node in (*results, *totals)):
        return False  # ours are contiguous, and other readers were traced on these strides
    inputs, keep_normed = (x, residual, weight), len(readers) > len(linears)
    if not (ours := _insert(norm, _feed(linears[0], results), inputs, epsilon, keep_normed)):
        return False
    q, scale, total, normed = ours
    for linear in linears:
        linear.args = (q, scale, *linear.args[2:])
    _hand_over(results, normed)
    _hand_over(totals, total)
    if adds:
        norm.graph.erase_node(norm)
    return True


def _replace(fused: fx.Node) -> bool:
    """Replace vLLM's generic fused norm by our op, if only linears that have a `Feed` read it."""
    given: Any = fused.kwargs
    values, scales, totals = (_items(fused, index) for index in (1, 2, 3))
    readers = [user for node in (*values, *scales) for user in node.users]
    found = [_feed(node, values, scales) for node in readers]
    if not (found and all(feed and feed.takes_generic for feed in found)):
        return False
    if given["group_size"] != BLOCK or given["scale_ub"] is not None:
        return False
    if not all(node.meta["val"].is_contiguous() for node in totals):
        return False
    inputs = given["input"], given["residual"], given["weight"]
    if not (ours := _insert(fused, found[0], inputs, given["epsilon"], keep_normed=False)):
        return False
    for nodes, replacement in zip((values, scales, totals), ours, strict=False):
        _hand_over(nodes, replacement)
    fused.graph.erase_node(fused)
    return True


def _insert(
    before: fx.Node, feed: Feed | None, inputs: tuple[Any, ...], epsilon: float, keep_normed: bool
) -> list[fx.Node] | None:
    """Add our op and return its `Outputs`, unless the self-check does not cover these inputs."""
    operands = fx.map_arg(inputs, lambda node: node.meta["val"])
    if not (feed and _was_checked(feed.problem, *operands)):
        return None
    options = epsilon, getattr(torch, feed.problem.fp8), feed.column_major, keep_normed, feed.plan
    op = torch.ops.rocm_moe.vllm_norm_quant.default
    with before.graph.inserting_before(before), operands[0].fake_mode:
        fused = before.graph.call_function(op, (*inputs, *options))
        fused.meta["val"] = op(*operands, *options)
        return [_new_item(fused, index) for index in range(len(Outputs._fields))]


def _hand_over(nodes: list[fx.Node], replacement: fx.Node) -> None:
    for node in nodes:
        node.replace_all_uses_with(replacement)
        node.graph.erase_node(node)


def _feed(node: fx.Node, values: list[fx.Node], scales: Sequence[Any] = (None,)) -> Feed | None:
    """Return the `Feed` of a node that is our linear, and reads one of `values` and of `scales`."""
    if str(node.target) != _LINEAR or node.args[0] not in values or node.args[1] not in scales:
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
