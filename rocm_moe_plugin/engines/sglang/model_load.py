"""The load of a model that is in progress, for the hooks that SGLang calls during it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import distributed

from ..discovery import attempt
from ..planner import Gather, Planner, alone
from . import compat, policy
from .protocols import Runner
from .server_facts import option


class ModelLoad:
    """Its properties are lazy, as the runner picks its loader while loading."""

    def __init__(self, planner: Planner, runner: Runner) -> None:
        self.planner, self.runner = planner, runner  # SGLang's ModelRunner
        self.built_otherwise = False  # SGLang alone would not have created the same parameters
        found = attempt(planner, "every layer", lambda _: _gather_for(runner))
        self._no_ranks = found if isinstance(found, str) else None
        # Over the ranks that may route the same tokens.
        self.gather: Gather = alone if isinstance(found, str) else found

    @functools.cached_property
    def off(self) -> dict[str, str | None]:
        """By operator, why no layer gets it."""
        settings = self.planner.settings
        return {
            name: policy.POLICY.switched_off(name, settings, os.environ)
            or self._ask(f"the {name}", functools.partial(policy.option_refusal, name))
            or self.planner.missing_hooks.get(name)
            or self._no_ranks
            for name in policy.HARMLESS_OPTIONS
        }

    @functools.cached_property
    def layout_refusal(self) -> str | None:
        """Why experts must be stored exactly as SGLang stores them, or None."""
        return self._ask("the experts' layout", policy.layout_refusal)

    def _ask(self, what: str, refusal: Callable[[policy.Option], str | None]) -> str | None:
        options = functools.partial(option, self.runner)
        return attempt(self.planner, what, lambda _: refusal(options))


current: ContextVar[ModelLoad | None] = ContextVar("model_load", default=None)


def serving(operator: str) -> ModelLoad | None:
    """Return the load in progress, unless there is none or the operator is off for it."""
    load = current.get()
    return load if load and not load.off[operator] else None


def _gather_for(runner: Runner) -> Gather:
    """A rank that joins an elastic deployment loads alone, and would wait for ever to gather."""
    if option(runner, "elastic_ep_backend") or (group := compat.tp_group()).world_size == 1:
        return alone
    return functools.partial(_all_gather, group.cpu_group, group.world_size)


def _all_gather(group: Any, ranks: int, own: Any) -> list[Any]:
    heard = [own] * ranks
    distributed.all_gather_object(heard, own, group=group)
    return heard
