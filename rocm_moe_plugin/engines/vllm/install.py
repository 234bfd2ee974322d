"""Applying the plugin's hooks to vLLM, and taking them off again."""

from __future__ import annotations

import logging
from importlib import import_module

import vllm

from ...settings import Settings
from ..patches import MissingSeamError, Patch
from ..planner import Planner, complain
from . import aiter_flag
from .release import release_refusal
from .stand_aside import switched_off

logger = logging.getLogger(__name__)

applied: list[Patch] = []  # every change to vLLM that is in force
planner: Planner | None = None


def install(settings: Settings) -> Planner | None:
    """Hook vLLM, once in a process, and return the planner. None: the plugin stands aside."""
    global planner
    if planner is not None:
        return planner
    logging.getLogger("rocm_moe_plugin").parent = logging.getLogger("vllm")  # its level and format
    if reason := release_refusal(settings):
        complain(settings, f"rocm-moe-plugin stands aside: {reason}")
        return None

    aiter_off = None if aiter_flag("VLLM_ROCM_USE_AITER") else "VLLM_ROCM_USE_AITER is not 1"
    planner = Planner(settings, f"vLLM {vllm.__version__}", aiter_off)
    # Without the first two, stale graphs could load and ranks could disagree.
    if _apply("cache_key", planner) and _apply("worker", planner):
        for operator in ("router", "linear", "experts"):
            if not switched_off(operator, settings):
                _apply(operator, planner)
    else:
        uninstall()
    return planner


def uninstall() -> None:
    """Undo every patch. Layers that are built already keep their kernels."""
    global planner
    while applied:
        applied.pop().undo()
    planner = None


def _apply(hook: str, planner: Planner) -> bool:
    """Apply all of a module's patches, or none of them and say why."""
    try:
        patches = import_module(f".{hook}", __package__).patches(planner)
    except Exception as error:
        source = (error.name or "") if isinstance(error, ImportError) else ""
        if isinstance(error, MissingSeamError) or source.partition(".")[0] == "vllm":
            reason = f"this vLLM lacks a seam that it needs: {error}"
        else:
            logger.error("rocm-moe-plugin's %s hook raised", hook, exc_info=True)
            reason = f"it raised {error!r}, which is a bug in the plugin"
        planner.missing_hooks[hook] = reason
        complain(planner.settings, f"rocm-moe-plugin's {hook} hook stands aside: {reason}")
        return False
    for patch in patches:
        logger.debug("patching %s", patch.target)
        patch.apply()
        applied.append(patch)
    return True
