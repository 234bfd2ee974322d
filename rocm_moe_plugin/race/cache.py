"""Remembered races, in a folder that many ranks and servers may share. Needs no torch.

No fault of the folder stops a start. Each costs one warning.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..files import InputError
from ..selection import Host
from ..tuning.measured import Measurement, Tuning
from ..tuning.tuning_file import read_tuning, record
from ..versions import installed_versions

logger = logging.getLogger(__name__)


class RaceCache:
    """One tuning file for each GPU, engine, set of library versions and state of our source."""

    def __init__(self, folder: Path, host: Host, engine: str) -> None:
        self.device = gpu = host.device
        name = f"{engine}-{gpu.arch}-{gpu.compute_units}cu-{_stack(host)}.json"
        self.path = Path(os.path.expanduser(folder), name)
        self._warn = functools.cache(functools.partial(logger.warning, "ROCM_MOE_CACHE: %s"))

    def read(self) -> Tuning:
        """Return what is remembered. A file that cannot be read counts as empty."""
        try:
            return read_tuning(self.path) if os.path.lexists(self.path) else Tuning()
        except InputError as error:
            self._warn(f"{error}; racing afresh")
            return Tuning()

    def remember(self, measurement: Measurement) -> None:
        try:
            try:
                record(self.path, measurement)
            except InputError:  # it is corrupt, and `read` has said so
                self.path.unlink(missing_ok=True)
                record(self.path, measurement)
        except (OSError, InputError) as error:
            reason = getattr(error, "strerror", error)
            self._warn(f"cannot write {self.path} ({reason}), so the next start races again")

    @contextmanager
    def running(self, contender: str) -> Iterator[None]:
        """Hold a locked marker while a contender runs. Only a process that dies leaves it."""
        import fcntl  # late, since `explain` reads the cache, and needs no Unix

        path = Path(f"{self._marker(contender)}.{os.urandom(4).hex()}.running")
        with ExitStack() as stack:
            with suppress(OSError):  # `remember` warns about this folder
                path.parent.mkdir(parents=True, exist_ok=True)
                marker = stack.enter_context(path.open("xb", buffering=0))
                stack.callback(_remove, path)
                fcntl.flock(marker, fcntl.LOCK_EX)
                marker.write(f"{contender}\n".encode())
            yield

    def died_running(self, contender: str) -> Path | None:
        """Return the marker that a dead process left for this contender, if there is one."""
        import fcntl

        stem = self._marker(contender)
        with suppress(OSError):
            for path in stem.parent.glob(f"{stem.name}.*.running"):
                with suppress(OSError), path.open("rb") as marker:
                    fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    # An empty one is not locked yet, and a deleted one was just released.
                    if marker.read(1) and path.exists():
                        return path
        return None

    def _marker(self, contender: str) -> Path:
        return self.path.with_suffix(f".{_digest(contender.encode())}")


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _stack(host: Host) -> str:
    """Return a digest of all that decides the kernels' speed, but for the GPU's model."""
    tables = sorted(item for item in os.environ.items() if item[0].startswith("AITER_CONFIG"))
    facts = installed_versions(), host.device.rocm, bool(host.aiter_off), tables
    return _digest(repr(facts).encode() + _source())


@functools.cache
def _source() -> bytes:
    """Return our kernels, their launch rules and the calls of vendors' kernels."""
    package = Path(__file__).parents[1]
    paths = {*package.rglob("triton_*.py"), *package.rglob("*_backend.py")}
    return b"".join(path.read_bytes() for path in sorted(paths))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
