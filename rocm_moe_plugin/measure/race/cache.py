"""Remembered races, in a folder that many ranks and servers may share. Needs no torch.

No fault of the folder stops a start. Each costs one warning.
"""

from __future__ import annotations

import functools
import logging
import os
from pathlib import Path

from ...planning.selection import Host
from ...planning.tuning import Measurement, Tuning
from ...runtime.files import InputError, UnreadableError
from ..tuning_file import read_tuning, record
from . import fingerprint

logger = logging.getLogger(__name__)

LOCK_SECONDS = 2.0  # a sound holder of the lock keeps it for milliseconds


def cache_name(package: str, is_guest: bool) -> str:
    """Return an engine's name in the cache. A guest makes other calls, and so has other times."""
    return f"{package}-guest" if is_guest else package


class RaceCache:
    """One tuning file for each GPU, engine and `fingerprint.setup`."""

    def __init__(self, folder: Path, host: Host, engine: str) -> None:
        self.device = gpu = host.device
        name = f"{engine}-{gpu.arch}-{gpu.compute_units}cu-{fingerprint.setup(host)}.json"
        self.path = Path(os.path.expanduser(folder), name)
        self._warn = functools.cache(functools.partial(logger.warning, "ROCM_MOE_CACHE: %s"))
        self._patience = LOCK_SECONDS

    def read(self) -> Tuning:
        """Return what is remembered. A file that cannot be read counts as empty."""
        try:
            return read_tuning(self.path) if os.path.lexists(self.path) else Tuning()
        except InputError as error:
            self._warn(f"{error}; racing afresh")
            return Tuning()

    def remember(self, measurement: Measurement) -> None:
        try:
            self._record(measurement)
        except (OSError, InputError) as error:
            if isinstance(error, TimeoutError):
                self._patience = 0.0
            reason = getattr(error, "strerror", None) or error
            self._warn(f"cannot write {self.path} ({reason}), so the next start races again")

    def _record(self, measurement: Measurement) -> None:
        try:
            record(self.path, measurement, self._patience)
        except UnreadableError:  # it may be sound, and another user's
            raise
        except InputError:  # it is corrupt, and `read` has said so
            self.path.unlink(missing_ok=True)
            record(self.path, measurement, self._patience)
