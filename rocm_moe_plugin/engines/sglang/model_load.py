"""The load of a model that is in progress, for the hooks that SGLang calls during it."""

from __future__ import annotations

import functools
import os
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..planner import Planner
from . import policy
from .server_facts import option


@dataclass
class ModelLoad:
    planner: Planner
    runner: Any  # SGLang's ModelRunner

    @functools.cached_property
    def off(self) -> dict[str, str | None]:
        """By operator, why no layer gets it. Lazy, as the runner picks its loader while loading."""
        settings, options = self.planner.settings, functools.partial(option, self.runner)
        return {
            name: policy.POLICY.switched_off(name, settings, os.environ)
            or policy.option_refusal(name, settings, options)
            or self.planner.missing_hooks.get(name)
            for name in policy.HARMLESS_OPTIONS
        }


current: ContextVar[ModelLoad | None] = ContextVar("model_load", default=None)


def serving(operator: str) -> ModelLoad | None:
    """Return the load in progress, unless there is none or the operator is off for it."""
    load = current.get()
    return load if load and not load.off[operator] else None
