"""The first line of `explain`: what the plugin changes for this model, GPU and engine."""

from __future__ import annotations

import argparse
import os
from collections import Counter
from collections.abc import Iterator, Mapping

from ..forecast.deployment import Deployment, Work
from ..formats.spec import PLAIN
from ..models import hub
from ..models.shard import Shard
from ..planning.report import counted
from ..planning.selection import ENGINE, Host, Plan
from ..runtime.files import shell_command
from ..settings import plugin_switch
from .bench.launch import SERVABLE_MODELS

_NOUNS = {"linear": "linear", "norm_quant": "norm"}  # of which a model has several shapes


def changes_kernel(plan: Plan | None, deployment: Deployment, host: Host) -> bool:
    """Whether a plan runs anything but the engine's kernel, or the aiter call that it makes."""
    if plan is None:
        return False
    same = (plan.engine_layout or plan.layout == PLAIN) and deployment.server(host).runs_aiter
    return not plan.backends <= ({ENGINE, "aiter"} if same else {ENGINE})


def verdict(
    arguments: argparse.Namespace,
    shard: Shard,
    deployment: Deployment,
    host: Host,
    plans: Mapping[Work, Plan | None],
) -> str:
    """Return one line: how many kernels change, how many a race decides, and the next step."""
    planned = {work: plan for work, plan in plans.items() if plan}
    changed = Counter(
        (work.operator_name, plan.backend)
        for work, plan in planned.items()
        if changes_kernel(plan, deployment, host)
    )
    line = f"the plugin changes {changed.total()} of {counted(len(plans), 'kernel')} here"
    if changed:
        moves = (
            f"{counted(count, _NOUNS[name]) if name in _NOUNS else f'the {name}'} to {backend}"
            for (name, backend), count in changed.items()
        )
        line += f" ({', '.join(moves)})"
    if raced := sum(bool(plan.contenders) for plan in planned.values()):
        line += f" so far; the next start times {raced} on the GPU and keeps the faster kernels"
    if not (shard.linears or shard.experts):
        line += "; it serves none of this checkpoint's weight formats"
    if changed or raced:
        line += f"; to see the gain, run: {_bench_command(arguments, deployment, host)}"
    elif any(not plan.tuned for plan in planned.values()) and (shard.linears or shard.experts):
        line += f"; to search for faster ones, run: {_tune_command(arguments)}"
    if plugin_switch(os.environ) is False:
        line = f"ROCM_MOE_PLUGIN=0 keeps the plugin off; without it, {line}"
    return f"for the built-in {shard.name}, {line}" if shard.config.stands_in else line


def _bench_command(arguments: argparse.Namespace, deployment: Deployment, host: Host) -> str:
    model, policy = arguments.model, deployment.policy
    path = os.path.expanduser(model)
    if os.path.isfile(path) or model in SERVABLE_MODELS:
        words = ["rocm-moe", "bench", model, "--dummy"]
    else:  # most built-in models have their shapes alone, and cannot be served
        named = os.path.isdir(path) or hub.is_id(model)
        words = ["rocm-moe", "bench", model if named else "CHECKPOINT"]
    words += _options(arguments, "tp", "engine")
    if deployment.ep > 1:
        vllm = policy.package == "vllm"
        words += ["--", "--enable-expert-parallel" if vllm else f"--ep-size={deployment.ep}"]
    if deployment.ep > deployment.tp:
        words.append(f"--data-parallel-size={deployment.ep // deployment.tp}")
    aiter = f"{policy.aiter_flag}=1 " if deployment.server(host).runs_aiter else ""
    return aiter + shell_command(*words)


def _tune_command(arguments: argparse.Namespace) -> str:
    names = "tp", "ep", "max_tokens", "engine", "no_aiter", "disable_shared_experts_fusion"
    options = _options(arguments, *names)
    return shell_command("rocm-moe", "tune", arguments.model, *options, "-o", "tuning.json")


def _options(arguments: argparse.Namespace, *names: str) -> Iterator[object]:
    """Yield the words of those options that differ from their defaults."""
    for name in names:
        value = getattr(arguments, name)
        if value and not (name in ("tp", "ep") and value == 1):
            yield f"--{name.replace('_', '-')}"
            if value is not True:
                yield value
