"""The first line of `explain`: what the plugin changes for this model, GPU and engine."""

from __future__ import annotations

import argparse
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ..forecast.deployment import Deployment, Work
from ..formats.spec import PLAIN
from ..models import hub
from ..models.builtin import BUILTIN_MODELS
from ..models.shard import Shard
from ..planning.report import counted
from ..planning.selection import ENGINE, Host, Plan
from ..runtime.files import shell_command
from ..settings import plugin_switch
from .bench.launch import without_access_options
from .bench.redaction import Secrets, is_secret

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
) -> tuple[str, str | None]:
    """Return how many kernels change and how many a race decides, and the next step, if any."""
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
    step = None
    if changed or raced:
        step = f"to see the gain, run: {_bench_command(arguments, deployment, host)}"
    elif any(not plan.tuned for plan in planned.values()) and (shard.linears or shard.experts):
        step = f"to search for faster ones, run: {_tune_command(arguments)}"
    if plugin_switch(os.environ) is False:
        line = f"ROCM_MOE_PLUGIN=0 keeps the plugin off; without it, {line}"
    return f"for the built-in {shard.name}, {line}" if shard.config.stands_in else line, step


def _bench_command(arguments: argparse.Namespace, deployment: Deployment, host: Host) -> str:
    model, policy = arguments.model, deployment.policy
    path = os.path.expanduser(model)
    is_sketch = os.path.isfile(path) or model.lower() in BUILTIN_MODELS
    if is_sketch or os.path.isdir(path) or hub.is_id(model):
        words: list[object] = ["rocm-moe", "bench", model, *["--dummy"] * is_sketch]
    else:  # a built-in model by another name
        words = ["rocm-moe", "bench", arguments.config.name, "--dummy"]
    words += _options(arguments, "tp", "engine")
    flags, given = [], arguments.options
    if deployment.ep > 1 and not (
        {"ep", "moe_a2a_backend"} & given.keys() or _line_deals(arguments)
    ):
        vllm = policy.package == "vllm"
        flags.append("--enable-expert-parallel" if vllm else f"--ep-size={deployment.ep}")
    if deployment.ep > deployment.tp and "dp" not in given:
        flags.append(f"--data-parallel-size={deployment.ep // deployment.tp}")
    aiter = {policy.aiter_flag: "1"} if deployment.server(host).runs_aiter else {}
    return _command(arguments, words, flags, aiter)


def _line_deals(arguments: argparse.Namespace) -> bool:
    return arguments.options.get("enable_expert_parallel") and not arguments.enable_expert_parallel


def _tune_command(arguments: argparse.Namespace) -> str:
    names = "tp", "ep", "max_tokens", "engine", "no_aiter", "disable_shared_experts_fusion"
    options = _options(arguments, *names)
    return _command(arguments, ["rocm-moe", "tune", arguments.model, *options, "-o", "tuning.json"])


def _command(
    arguments: argparse.Namespace,
    words: Sequence[object],
    flags: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
) -> str:
    """Return a command with the server's flags and variables that this one got, but for secrets."""
    line = arguments.line
    hide = Secrets(line.flags, line.variables).hide
    flags = [*map(hide, without_access_options(line.flags)[0]), *flags]
    variables = {**(variables or {}), **line.variables}
    before = (f"{k}={shell_command(hide(v))} " for k, v in variables.items() if not is_secret(k))
    return "".join(before) + shell_command(*words, *(["--", *flags] if flags else []))


def _options(arguments: argparse.Namespace, *names: str) -> Iterator[object]:
    """Yield the words of those options that are set, and were given before `--`."""
    for name in names:
        if name in arguments.options or (name == "ep" and _line_deals(arguments)):
            continue
        value = getattr(arguments, name)
        if value and not (name in ("tp", "ep") and value == 1):
            yield f"--{name.replace('_', '-')}"
            if value is not True:
                yield value
