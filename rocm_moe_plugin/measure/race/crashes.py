"""Markers that tell a later start which kernel was running when a process died. Needs no torch.

A process that is killed once says nothing about the kernel: pods are evicted, and hosts run out of
memory. A fatal signal does, and so does a second kill in the same place, which a hang would cause.
Such a kernel sits out for a day, and for longer each time that it happens again.
"""

from __future__ import annotations

import faulthandler
import functools
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from .fingerprint import digest

DAY = 24 * 3600
STRIKES = 2  # bar a kernel. A kill counts one, and a fatal signal two


class _Death(NamedTuple):
    strikes: int  # with those of all earlier deaths
    when: float
    marker: Path


class Crashes:
    """The markers in a folder that many ranks and servers may share. No fault of it matters."""

    def __init__(self, folder: Path, software: str) -> None:
        self._folder, self._software = Path(os.path.expanduser(folder)), software
        # Read once for each kernel, so that ranks which die together count as one death.
        self._last_death = functools.cache(self._read)

    def bar(self, kernel: str) -> str | None:
        """Return why a kernel must not run at this start, or None."""
        death = self._last_death(kernel)
        if death is None or death.strikes < STRIKES:
            return None
        until = death.when + DAY * 4 ** min(death.strikes - STRIKES, 4)
        if time.time() > until:
            return None
        return (
            f"an earlier start died while it ran, so it sits out until {time.ctime(until)} "
            f"(delete {self._stem(kernel)}.* to retry)"
        )

    @contextmanager
    def running(self, kernel: str) -> Iterator[None]:
        """Hold a locked marker while a kernel runs. Only a process that dies leaves it behind."""
        import fcntl  # late, since the commands that need no GPU need no Unix

        strikes = 1 + (death.strikes if (death := self._last_death(kernel)) else 0)
        path = Path(f"{self._stem(kernel)}.{os.urandom(4).hex()}.{strikes}")
        with ExitStack() as stack:
            with suppress(OSError):
                marker = stack.enter_context(path.open("xb", buffering=0))
                stack.callback(_remove, path)
                fcntl.flock(marker, fcntl.LOCK_EX)
                marker.write(f"{kernel}\n".encode())
                stack.enter_context(_fatal_signals_to(marker))
            yield

    def _read(self, kernel: str) -> _Death | None:
        import fcntl

        deaths = []
        with suppress(OSError):
            for path in self._folder.glob(f"{self._stem(kernel).name}.*"):
                with suppress(OSError, ValueError), path.open("rb") as marker:
                    fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    if marker.readline():  # an empty one is not locked yet
                        strikes = int(path.suffix[1:]) + bool(marker.read(1))
                        deaths.append(_Death(strikes, path.stat().st_mtime, path))
        return max(deaths, default=None)

    def _stem(self, kernel: str) -> Path:
        return self._folder / f"running-{digest(self._software, kernel)}"


@contextmanager
def _fatal_signals_to(file: IO[bytes]) -> Iterator[None]:
    """Have an abort or a segmentation fault write its traceback to a file."""
    was_enabled = faulthandler.is_enabled()
    faulthandler.enable(file)
    try:
        yield
    finally:
        faulthandler.disable()
        if was_enabled and sys.__stderr__:
            faulthandler.enable(sys.__stderr__)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
