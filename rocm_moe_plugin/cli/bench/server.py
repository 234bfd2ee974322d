"""An engine's server on a loopback port. Its processes end with the block, or with this command."""

from __future__ import annotations

import http.client
import io
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ..output import progress
from .redaction import Secrets

HOST = "127.0.0.1"
PATIENCE = 30.0  # seconds between two progress lines while a server starts
GRACE = 15.0  # seconds for a server to shut down, and for an aiter build to remove its lock
LOG_SECONDS = 15.0  # for the last of a dead server's output to be saved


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

    def wait_until_ready(self, timeout: float, show: Callable[[], None] | None = None) -> float:
        """Return the seconds until the health check passed. `show` is to show the progress."""
        start, next_line = time.monotonic(), PATIENCE
        while not self._is_healthy():
            waited = time.monotonic() - start
            if (code := self.process.poll()) is not None:
                fate = f"exited with status {code}" if code >= 0 else f"died of signal {-code}"
                raise ServerError(f"the server {fate} before it was ready")
            if waited > timeout:
                raise ServerError(f"the server was not ready after {timeout:g} s (see --timeout)")
            if show:
                show()
            elif waited > next_line:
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
def serving(
    arguments: Sequence[str], environ: Mapping[str, str], log: Path, secrets: Secrets
) -> Iterator[Server]:
    """Run Python with `arguments`, and with a host and a port that override any among them."""
    from ..process_tree import ProcessTree

    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    file = log.open("wb", buffering=0)
    process = subprocess.Popen(
        [sys.executable, *arguments, f"--host={HOST}", f"--port={port}"],
        env=environ,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    tree = ProcessTree(process.pid)
    saver = threading.Thread(target=_save, args=(process.stdout, file, secrets), daemon=True)
    try:
        with tree.watched():
            saver.start()
            try:
                yield Server(process, port, log)
            finally:  # a second Ctrl-C only cuts the grace short
                tree.send(signal.SIGINT)
                tree.wait(GRACE)
    finally:
        tree.kill()  # and wait, since the next server needs the GPU's memory
        process.poll()
        if saver.is_alive():
            saver.join(LOG_SECONDS)


def _save(output: IO[bytes], file: IO[bytes], secrets: Secrets) -> None:
    """Copy a server's output to its log by whole lines, so that no secret is ever on the disk."""
    with file, io.TextIOWrapper(output, "utf-8", errors="replace", newline="") as lines:
        for line in lines:
            with suppress(OSError):  # a full disk must not block the server
                file.write(secrets.hide(line).encode())


def log_tail(log: Path, count: int) -> list[str]:
    """Return a log's last lines that are not blank, cut to a readable width."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - (1 << 16)))
        lines = file.read().decode(errors="replace").splitlines()
    return [line.rstrip()[:200] for line in lines if line.strip()][-count:]
