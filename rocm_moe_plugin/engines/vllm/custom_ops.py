"""Defining the ops that vLLM's compiled graphs call.

A prefill replays no graph, so the host's time for each op counts. `torch.library.custom_op` adds
tens of microseconds of Python to a call, for autograd and alias checks that these do not need.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def define_op(
    name: str,
    function: Callable[..., Any],
    fake: Callable[..., Any] | None,
    *,
    schema: str | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> None:
    """Define `torch.ops.rocm_moe.<name>`, which writes to no argument, unless it exists.

    With no `fake`, each compilation traces through the function.
    """
    if hasattr(torch.ops.rocm_moe, name):
        return
    qualified = f"rocm_moe::{name}"
    schema = schema or torch.library.infer_schema(function, mutates_args=())
    torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    if fake is None:
        torch.library.impl(qualified, "CompositeImplicitAutograd", function)
        return
    torch.library.impl(qualified, "CompositeExplicitAutograd", function)
    torch.library.register_fake(qualified, fake)
    _skip_dispatcher(getattr(torch.ops.rocm_moe, name).default, function)


def _skip_dispatcher(op: Any, function: Callable[..., Any]) -> None:
    """Have an overload, which is what Inductor's code calls, go straight to its function.

    On real tensors the dispatcher would only convert each argument to C++ and back.
    """
    dispatch, modes, plain = op._op, torch._C._len_torch_dispatch_stack, torch.Tensor

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or type(args[0]) is not plain or args[0].is_meta or modes():
            return dispatch(*args, **kwargs)
        return function(*args)

    op._op = call
