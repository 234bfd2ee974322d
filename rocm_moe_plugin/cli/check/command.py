"""`rocm-moe check`: runs the checks in child processes, and prints what a bug report needs."""

from __future__ import annotations

import argparse
import os
import platform
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ...aiter_tables.families import FAMILIES
from ...aiter_tables.gather import gather
from ...aiter_tables.installed import installed_tables
from ...aiter_tables.lint import lint
from ...forecast.deployment import Deployment, Work
from ...forecast.fusions import fusions_of
from ...forecast.loading import as_loaded
from ...forecast.policy import Policy
from ...models.builtin import BUILTIN_MODELS, SMALL_MODEL
from ...models.config import Config
from ...models.shard import Shard, shard_of
from ...planning.report import counted
from ...planning.selection import Host
from ...runtime.device import Device
from ...runtime.libraries import installed_versions
from ...settings import plugin_switch
from .. import machine, workload
from ..arguments import add_command, add_process_options
from ..child import Child, ChildFailedError
from ..engines import ENGINES, chosen_engines
from ..output import FINDING, INTERRUPTED, OK, Outcome, columns, progress
from . import hooks
from .case import Case, Verdict

_KERNELS = f"{__package__}.kernels"  # imported in the child alone, since it needs torch
_SWITCHES = (
    *("ROCM_MOE_", "VLLM_ROCM_", "VLLM_PLUGINS", "VLLM_BATCH_INVARIANT", "VLLM_DISABLED_KERNELS"),
    *("SGLANG_USE_AITER", "SGLANG_PLUGINS", "AITER_", "CU_NUM", "GPU_ARCHS", "HSA_OVERRIDE_GFX"),
    *("TRITON_INTERPRET", "TRITON_CACHE_DIR", "HIP_VISIBLE_", "ROCR_VISIBLE_", "CUDA_VISIBLE_"),
)


def add_to(commands: Any) -> None:
    parser = add_command(
        commands,
        "check",
        _check,
        "check the engine's hooks, and every usable kernel against the reference",
        "Kernels run in a child process, on the model's shapes at decode and prefill sizes, or "
        "on small ones without a MODEL. That fills Triton's and aiter's caches for serving. "
        "Attach the output to a bug report.",
    )
    workload.add_model_arguments(parser)
    parser.add_argument(
        "--engine",
        choices=[*ENGINES, "none"],
        help="whose hooks to try (default: each that is installed)",
    )
    add_process_options(parser)


@dataclass
class _Checkup:
    device: Device | None = None
    engines: dict[str, dict[str, Any]] = field(default_factory=dict)
    verdicts: dict[Case, Verdict] = field(default_factory=dict)
    unusable: dict[Case, str] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _check(arguments: argparse.Namespace) -> Outcome:
    checkup = _Checkup()
    if arguments.model:
        shard = workload.read_shard(arguments)
    else:
        shard = shard_of(Config("small shapes", SMALL_MODEL))
        checkup.notes.append(f"name a MODEL, like {next(iter(BUILTIN_MODELS))}, for real shapes")
    checkup.notes += workload.remarks(shard)
    engines, timeout = chosen_engines(arguments), arguments.timeout
    deployment = workload.read_deployment(arguments, shard, next(iter(engines), None))
    machine.require_torch("check")
    try:
        with ExitStack() as stack:
            importers = [stack.enter_context(Child(timeout, machine.OFFLINE)) for _ in engines]
            for engine, importer in zip(engines, importers, strict=True):  # slow: in parallel
                importer.begin(hooks.faults, engine.package, deployment.settings)
            _check_machine(arguments, shard, deployment, checkup)
            for engine, importer in zip(engines, importers, strict=True):
                _check_hooks(engine, importer, checkup)
    except KeyboardInterrupt:
        checkup.findings.append("interrupted, so not everything was checked")
        return replace(_outcome(shard.name, arguments, checkup), status=INTERRUPTED)
    if not engines and arguments.engine is None:
        checkup.notes.append("neither vLLM nor SGLang is installed, so no hook was tried")
    return _outcome(shard.name, arguments, checkup)


def _check_machine(
    arguments: argparse.Namespace, shard: Shard, deployment: Deployment, checkup: _Checkup
) -> None:
    with Child(arguments.timeout, machine.environment(deployment.aiter_off)) as child:
        try:
            checkup.device = device = child.call(machine.find_device)
            progress(f"checking {shard.name} on {device}")
            host = Host.assumed(device, deployment.aiter_off)
            checkup.notes += deployment.tuning_notes(host)
            if not host.aiter_refusal() and (faults := _table_faults()):
                checkup.findings += faults
                reason = "loading its tables would stop it, and may rewrite them"
                deployment = replace(deployment, aiter_off=reason)
            loaded = as_loaded(shard, deployment, host)
            works = workload.works_of(arguments, loaded, deployment, host)
            works += fusions_of(works, loaded, deployment, host, installed_tables()).works
            _check_kernels(child, works, deployment, arguments.jobs, checkup)
        except ChildFailedError as error:
            checkup.findings.append(str(error))


def _table_faults() -> list[str]:
    """Return the faults that would stop aiter as it loads its GEMM or MoE tables."""
    faults = []
    for family in FAMILIES.values():
        paths = [path for path in installed_tables().family_files(family) if path.exists()]
        try:
            tables = gather([paths], family)[0].get(family, [])
        except ValueError as error:
            faults.append(f"aiter's {family.name} tables: {error}")
            continue
        found = [finding for finding in lint(tables) if finding.kind in ("format", "collision")]
        by_hand = [finding for table in tables for finding in table.unusable]
        for findings, remedy in (found, "merge` mends"), (by_hand, "lint` lists"):
            if findings:
                faults.append(
                    f"aiter's {family.name} tables have {counted(len(findings), 'fault')} that "
                    f"`rocm-moe tables {remedy}, the first at {findings[0]}"
                )
    return faults


def _check_kernels(
    child: Child, works: list[Work], deployment: Deployment, jobs: int, checkup: _Checkup
) -> None:
    try:
        reasons = child.call(f"{_KERNELS}:cases", works, deployment)
    except ChildFailedError as error:  # the other backends may still be sound
        checkup.findings.append(str(error))
        deployment = replace(deployment, aiter_off="importing it crashed the process")
        reasons = child.call(f"{_KERNELS}:cases", works, deployment)
    checkup.unusable = {case: reason for case, reason in reasons.items() if reason}
    usable = [case for case, reason in reasons.items() if not reason]
    progress("compiling our Triton kernels")
    with suppress(ChildFailedError):  # then each compiles, or fails, in its own case
        child.call(f"{_KERNELS}:compile_in_parallel", usable, jobs)
    for index, case in enumerate(usable, 1):
        progress(f"[{index}/{len(usable)}] {case.work}: {case.runs}")
        try:
            verdict = child.call(f"{_KERNELS}:run", case, deployment)
            faults = child.call(f"{_KERNELS}:library_faults")  # the child may not outlive the next
            checkup.findings += [fault for fault in faults if fault not in checkup.findings]
        except ChildFailedError as error:
            verdict = Verdict(fault=str(error))
        checkup.verdicts[case] = verdict
        if verdict.fault:
            checkup.findings.append(f"{case.work}: {case.runs}: {verdict.fault}")
    if not usable:
        remedy = "run it on the GPU that will serve, or rehearse with TRITON_INTERPRET=1"
        checkup.findings.append(f"no kernel could be checked on this {checkup.device}; {remedy}")
        checkup.findings += child.call(f"{_KERNELS}:library_faults")


def _check_hooks(engine: Policy, child: Child, checkup: _Checkup) -> None:
    progress(f"trying {engine.name}'s hooks")
    try:
        faults = child.result()
    except ChildFailedError as error:
        faults = [str(error)]
    checkup.findings += [f"{engine.name}: {fault}" for fault in faults]
    switch, on_rocm = plugin_switch(os.environ), bool(checkup.device and checkup.device.is_amd)
    flagged = engine.flag(os.environ, engine.aiter_flag)
    on = switch or (switch is None and flagged and on_rocm)
    checkup.engines[engine.package] = {"hooks_take": not faults, "plugin_on": bool(on)}
    if not on:
        flag = engine.aiter_flag if on_rocm and switch is None else "ROCM_MOE_PLUGIN"
        checkup.notes.append(
            f"in this environment the plugin is off in {engine.name}; set {flag}=1"
        )


def _outcome(model: str, arguments: argparse.Namespace, checkup: _Checkup) -> Outcome:
    versions = {"python": platform.python_version(), **installed_versions()}
    switches = {name: os.environ[name] for name in sorted(os.environ) if name.startswith(_SWITCHES)}
    data = {
        "versions": versions,
        "device": checkup.device and asdict(checkup.device),
        "switches": switches,
        "model": model,
        "tp": arguments.tp,
        "ep": arguments.ep,
        "engines": checkup.engines,
        "kernels": [_case(case) | asdict(verdict) for case, verdict in checkup.verdicts.items()],
        "unusable": [_case(case) | {"reason": why} for case, why in checkup.unusable.items()],
        "findings": checkup.findings,
        "notes": checkup.notes,
    }
    about = [
        ("versions", ", ".join(f"{name} {version}" for name, version in versions.items())),
        ("device", checkup.device or "unknown"),
        ("switches", " ".join(f"{name}={value}" for name, value in switches.items()) or "none"),
        ("model", f"{model}, TP {arguments.tp}, EP {arguments.ep}"),
        *(
            (name, "every hook installs" if state["hooks_take"] else "FAILED, see below")
            for name, state in checkup.engines.items()
        ),
    ]
    rows = [_row(case, verdict) for case, verdict in checkup.verdicts.items()]
    skipped = defaultdict(list)
    for case, reason in checkup.unusable.items():
        skipped[case.work.operator_name, case.backend, reason].append(case)
    failures = counted(len(checkup.findings), "finding") if checkup.findings else "all is well"
    lines = [
        *columns(about, ""),
        "",
        *columns([("shape", "backend", "M", "worst row", ""), *rows] if rows else [], ""),
        *(f"no {operator} on {backend}: {reason}" for operator, backend, reason in skipped),
        "",
        *(f"note: {note}" for note in checkup.notes),
        *(f"FAULT: {finding}" for finding in checkup.findings),
        f"{counted(len(rows), 'case')} checked: {failures}",
    ]
    return Outcome(FINDING if checkup.findings else OK, data, lines)


def _case(case: Case) -> dict[str, Any]:
    work = case.work
    shape = {"operator": work.operator_name, "shape": str(work.problem)}
    return shape | {"backend": case.backend_name, "layout": case.shown_layout}


def _row(case: Case, verdict: Verdict) -> tuple[object, ...]:
    tokens, error = verdict.tokens, verdict.worst_error
    sizes = (
        f"{tokens[0]}-{tokens[-1]} ({len(tokens)} sizes)"
        if tokens[1:]
        else "".join(map(str, tokens))
    )
    status = "FAILED" if verdict.fault else "ok"
    return case.work, case.runs, sizes, "-" if error is None else f"{error:.1e}", status
