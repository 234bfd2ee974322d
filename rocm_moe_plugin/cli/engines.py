"""The engines that a command may take part for."""

from __future__ import annotations

import argparse

from ..engines.sglang.policy import POLICY as SGLANG
from ..engines.vllm.policy import POLICY as VLLM
from ..forecast.policy import Policy
from ..runtime.files import InputError

ENGINES = {policy.package: policy for policy in (VLLM, SGLANG)}


def installed_engines() -> list[Policy]:
    return [engine for engine in ENGINES.values() if engine.folder]


def forecast_engine(arguments: argparse.Namespace) -> Policy:
    """Return the engine that --engine names, or else an installed one, or else vLLM."""
    return ENGINES.get(arguments.engine) or next(iter(installed_engines()), VLLM)


def chosen_engines(arguments: argparse.Namespace) -> list[Policy]:
    """Return the installed engines that --engine selects."""
    if arguments.engine is None:
        return installed_engines()
    engine = ENGINES.get(arguments.engine)
    if engine and not engine.folder:
        raise InputError(f"--engine {arguments.engine}: {engine.name} is not installed here")
    return [engine] if engine else []
