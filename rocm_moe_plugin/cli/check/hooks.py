"""Whether an engine would load the plugin, and whether its hooks install. Runs in a child."""

from __future__ import annotations

import os
from dataclasses import replace
from importlib import import_module, metadata

from ...forecast.policy import Policy
from ...settings import Settings
from ..child import announce
from ..engines import ENGINES


def faults(package: str, settings: Settings) -> list[str]:
    engine = ENGINES[package]
    announce(f"importing and hooking {engine.name}")
    install = import_module(f"...engines.{package}.install", __package__)
    return loading_faults(engine) + install.faults(replace(settings, strict=False, tuning=None))


def loading_faults(engine: Policy) -> list[str]:
    """Return why the engine would not call the plugin's entry point, if it would not."""
    points = metadata.entry_points(group=engine.entry_points)
    ours = [point.name for point in points if point.value.startswith("rocm_moe_plugin.")]
    if not ours:
        return [f"it has no {engine.entry_points} entry point for us; pip install the plugin"]
    if (allowed := engine.allowed_plugins(os.environ)) is not None and ours[0] not in allowed:
        return [f"{engine.plugin_filter}={os.environ[engine.plugin_filter]} leaves out {ours[0]}"]
    return []
