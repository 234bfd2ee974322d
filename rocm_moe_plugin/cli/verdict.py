"""The first line of `explain`: what the plugin changes for this model, GPU and engine."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence

from ..formats.spec import PLAIN
from ..models.shard import Shard
from ..selection import ENGINE, Host, Plan
from ..settings import plugin_switch
from .deployment import Deployment, Work
from .output import counted


def changes_kernel(plan: Plan | None, deployment: Deployment, host: Host) -> bool:
    """Whether a plan runs anything but the engine's kernel, or the aiter call that it makes."""
    if plan is None:
        return False
    same = plan.layout == PLAIN and deployment.situation(host).runs_aiter
    return not plan.backends <= ({ENGINE, "aiter"} if same else {ENGINE})


def verdict(
    shard: Shard,
    deployment: Deployment,
    host: Host,
    plans: Sequence[tuple[Work, Plan | None]],
    tune_command: str,
) -> str:
    """Return one line: how many kernels change, which, and what to do next."""
    changed = [(work, plan) for work, plan in plans if changes_kernel(plan, deployment, host)]
    kinds = Counter((work.operator_name, plan.backend) for work, plan in changed if plan)
    which = ", ".join(
        f"{_some(count, name)} to {backend}" for (name, backend), count in kinds.items()
    )
    line = f"the plugin changes {len(changed)} of {counted(len(plans), 'kernel')} here"
    line += f" ({which})" if which else ""
    if plugin_switch(os.environ) is False:
        line = f"ROCM_MOE_PLUGIN=0 keeps the plugin off; without it, {line}"
    if shard.config.stands_in:
        line = f"for the built-in {shard.name}, {line}"
    if not (shard.linears or shard.experts):
        return f"{line}; it serves none of this checkpoint's weight formats"
    if any(plan and not plan.tuned for _, plan in plans):
        return f"{line}; to measure what is fastest on this GPU, run: {tune_command}"
    if any(plan for _, plan in plans):
        return f"{line}, as measured on this GPU"
    return f"{line}; the reasons are below"


def _some(count: int, operator: str) -> str:
    return counted(count, operator) if operator == "linear" else f"the {operator}"
