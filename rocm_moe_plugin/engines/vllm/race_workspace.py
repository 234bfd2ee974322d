"""A workspace for a race alone: vLLM measures what its own grows to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vllm.v1.worker import workspace


@contextmanager
def race_workspace() -> Iterator[Callable[[], None]]:
    """Put an empty workspace in the place of vLLM's, and yield a function that empties it again."""
    own = workspace._manager

    def renew() -> None:
        workspace._manager = own and workspace.WorkspaceManager(own._device)

    try:
        renew()
        yield renew
    finally:
        workspace._manager = own
