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
    fake: Callable[..., Any],
    *,
    schema: str | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> None:
    """Define `torch.ops.rocm_moe.<name>`, which writes to no argument, unless it exists."""
    if not hasattr(torch.ops.rocm_moe, name):
        qualified = f"rocm_moe::{name}"
        schema = schema or torch.library.infer_schema(function, mutates_args=())
        torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        torch.library.impl(qualified, "CompositeExplicitAutograd", function)
        torch.library.register_fake(qualified, fake)
