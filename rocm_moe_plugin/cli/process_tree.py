"""A process and all that it started. It needs psutil, so import it late.

Run as a script, this file is the watchdog, so it imports nothing of the package.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

KILL_SECONDS = 15.0  # a killed process may take this long to hand back a GPU's memory


class ProcessTree:
    """A process, its session if it leads one, and their descendants.

    The session has the orphans. One that has left the session too is known if it was seen before.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._members: set[psutil.Process] = set()
        with suppress(psutil.Error):
            self._members.add(psutil.Process(pid))

    def members(self) -> set[psutil.Process]:
        """Return the living processes. A container may never reap the dead ones."""
        found: set[psutil.Process] = set()
        for process in (*self._members, *filter(self._in_session, psutil.process_iter())):
            with suppress(psutil.Error):
                if process not in found:
                    found |= {process, *process.children(recursive=True)}
        self._members = set(filter(_is_alive, found))
        return self._members

    def open_files(self) -> list[Path]:
        """Return the files that the first process has open."""
        with suppress(psutil.Error):
            return [Path(file.path) for file in psutil.Process(self._pid).open_files()]
        return []

    def send(self, number: signal.Signals) -> None:
        for process in self.members():
            with suppress(psutil.Error):
                process.send_signal(number)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.members() and time.monotonic() < deadline:
            time.sleep(0.05)

    def kill(self) -> None:
        """Kill every process, and any that is started meanwhile, and wait until they are gone."""
        deadline = time.monotonic() + KILL_SECONDS
        while self.members() and time.monotonic() < deadline:
            self.send(signal.SIGKILL)
            time.sleep(0.01)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Have a watchdog kill the tree when the block ends, or when this process is killed."""
        command = [sys.executable, __file__, str(self._pid)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
            yield

    def _in_session(self, process: psutil.Process) -> bool:
        with suppress(OSError):
            return os.getsid(process.pid) == self._pid
        return False


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _watch(tree: ProcessTree) -> None:
    """Note the tree's members each second until standard input closes, and then kill them."""
    while tree.members() and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    tree.kill()


if __name__ == "__main__":
    _watch(ProcessTree(int(sys.argv[1])))
