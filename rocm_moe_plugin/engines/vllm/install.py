"""Applying the plugin's hooks to vLLM, and taking them off again."""

from __future__ import annotations

import logging
import os
from importlib import import_module

import vllm

from ...operators import OPERATORS
from ...settings import Settings
from ..patches import MissingSeamError, Patch
from ..planner import Planner, warn_or_raise
from .policy import POLICY

logger = logging.getLogger(__name__)

applied: list[Patch] = []  # every change to vLLM that is in force
planner: Planner | None = None
# The modules that a guest has in place of those that take part in building a model.
_AS_GUEST = {"linear": "guest_linear", "experts": "guest_experts"}


def install(settings: Settings) -> list[str]:
    """Hook vLLM, once in a process. Return a message for each hook that stands aside."""
    global planner
    if planner is not None:
        return _faults(planner)
    logging.getLogger("rocm_moe_plugin").parent = logging.getLogger("vllm")  # its level and format
    aiter_off = (
        None if POLICY.flag(os.environ, POLICY.aiter_flag) else f"{POLICY.aiter_flag} is not 1"
    )
    guest = POLICY.releases.guest_note(vllm.__version__, os.environ)
    own = planner = Planner(settings, f"vLLM {vllm.__version__}", aiter_off, "vllm", guest)
    # Without the first two, stale graphs could load and ranks could disagree.
    if _apply("cache_key", planner) and _apply("worker", planner):
        for operator in OPERATORS:
            planner.aiter_off_for[operator] = POLICY.aiter_off_for(operator, settings, os.environ)
            if not POLICY.switched_off(operator, settings, os.environ):
                _apply(operator, planner)
        return _faults(planner)
    uninstall()
    return _faults(own)


def faults(settings: Settings) -> list[str]:
    """Return each hook that does not take, for `rocm-moe check`."""
    return install(settings)


def _faults(planner: Planner) -> list[str]:
    return [f"the {hook} hook stands aside: {why}" for hook, why in planner.missing_hooks.items()]


def uninstall() -> None:
    """Undo every patch. Layers that are built already keep their kernels."""
    global planner
    while applied:
        applied.pop().undo()
    planner = None


def _apply(hook: str, planner: Planner) -> bool:
    """Apply all of a module's patches, or none of them and say why."""
    module = _AS_GUEST.get(hook, hook) if planner.is_guest else hook
    try:
        patches = import_module(f".{module}", __package__).patches(planner)
    except Exception as error:
        source = (error.name or "") if isinstance(error, ImportError) else ""
        if isinstance(error, MissingSeamError) or source.partition(".")[0] == "vllm":
            reason = f"this vLLM lacks a seam that it needs: {error}"
        else:
            logger.error("rocm-moe-plugin's %s hook raised", hook, exc_info=True)
            reason = f"it raised {error!r}, which is a bug in the plugin"
        planner.missing_hooks[hook] = reason
        warn_or_raise(planner.settings, f"rocm-moe-plugin's {hook} hook stands aside: {reason}")
        return False
    for patch in patches:
        logger.debug("patching %s", patch.target)
        patch.apply()
        applied.append(patch)
    return True
