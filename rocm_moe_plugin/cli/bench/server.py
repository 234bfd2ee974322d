"""An engine's server on a loopback port. Its processes end with the block, or with this command."""

from __future__ import annotations

import http.client
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..output import progress

HOST = "127.0.0.1"
PATIENCE = 30.0  # seconds between two progress lines while a server starts
GRACE = 15.0  # seconds for a server to shut down, and for an aiter build to remove its lock
# Kills a process group when its own input closes, which happens even if this command is killed.
_WATCHDOG = 'read -r _; kill -s KILL -- "-$0"'


class ServerError(Exception):
    """The server died, hung, or answered with an error."""


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    port: int
    log: Path

    def connect(self, timeout: float) -> closing[http.client.HTTPConnection]:
        """Return a direct connection: proxy variables do not apply."""
        return closing(http.client.HTTPConnection(HOST, self.port, timeout=timeout))

    def wait_until_ready(self, timeout: float) -> float:
        """Return the seconds until the health check passed."""
        start, next_line = time.monotonic(), PATIENCE
        while not self._is_healthy():
            waited = time.monotonic() - start
            if (code := self.process.poll()) is not None:
                fate = f"exited with status {code}" if code >= 0 else f"died of signal {-code}"
                raise ServerError(f"the server {fate} before it was ready")
            if waited > timeout:
                raise ServerError(f"the server was not ready after {timeout:g} s (see --timeout)")
            if waited > next_line:
                progress(f"  still starting after {waited:.0f} s: {''.join(log_tail(self.log, 1))}")
                next_line += PATIENCE
            time.sleep(min(0.5, 0.02 + waited / 10))
        return time.monotonic() - start

    def _is_healthy(self) -> bool:
        with suppress(OSError, http.client.HTTPException), self.connect(PATIENCE) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False


@contextmanager
def serving(arguments: Sequence[str], environ: Mapping[str, str], log: Path) -> Iterator[Server]:
    """Run Python with `arguments`, and with a host and a port that override any among them."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    with log.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, *arguments, f"--host={HOST}", f"--port={port}"],
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG, str(process.pid)],
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        try:
            yield Server(process, port, log)
        finally:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End the server's session, and wait for it: the next server needs the GPU's memory."""
    try:
        _signal_and_wait(process.pid, signal.SIGINT)
    finally:  # a second Ctrl-C only cuts the grace short
        _signal_and_wait(process.pid, signal.SIGKILL)
        process.poll()


def _signal_and_wait(session: int, number: signal.Signals) -> None:
    for pid in _members(session):
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    deadline = time.monotonic() + GRACE
    while _members(session) and time.monotonic() < deadline:
        time.sleep(0.05)


def _members(session: int) -> list[int]:
    """Return the living processes of a session. A container may never reap the dead ones."""
    members = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError):
            if os.getsid(pid) == session:
                state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2]
                members += [] if state.startswith(b"Z") else [pid]
    return members


def log_tail(log: Path, count: int) -> list[str]:
    """Return a log's last lines that are not blank, cut to a readable width."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - (1 << 16)))
        lines = file.read().decode(errors="replace").splitlines()
    return [line.rstrip()[:200] for line in lines if line.strip()][-count:]
